//! DLPack capsules as the engine's tensors.

use std::sync::Arc;

use dlpark::TensorRef;
use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDeviceType};
use dlpark::python::{ImportedDlpack, from_dlpack};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use rollick::{DType, NamedTensor};

use crate::request::value_error;

/// A named tensor in host memory.
///
/// Python holds it for as long as the engine does, so that the producer's deleter, which may take
/// the GIL, never runs on the engine's thread.
#[pyclass(frozen, module = "rollick._native")]
pub struct Tensor(NamedTensor);

#[pymethods]
impl Tensor {
    /// Shares the capsule's memory, unless `copy` is set or its layout is not row-major.
    #[new]
    fn new(py: Python<'_>, name: String, capsule: &Bound<'_, PyAny>, copy: bool) -> PyResult<Self> {
        let imported = from_dlpack(capsule.as_borrowed(), None, None)?;
        let view = imported.validate().map_err(value_error)?;
        if view.device().device_type != DLDeviceType::CPU {
            return Err(value_error("its producer did not give it in host memory"));
        }
        let dtype = dtype(view.dtype())?;
        let shape = view.shape().iter().map(|&size| size as usize).collect();
        let data: Arc<dyn AsRef<[u8]> + Send + Sync> = if view.num_elements() == 0 {
            Arc::new([])
        } else if copy || !view.is_compact().map_err(value_error)? {
            Arc::new(py.detach(|| row_major(&imported.validate().map_err(value_error)?))?)
        } else {
            // SAFETY: the producer vouches for the memory that its descriptor names.
            unsafe { view.cpu_bytes() }.map_err(value_error)?;
            Arc::new(Shared(imported))
        };
        Ok(Self(NamedTensor { name, dtype, shape, data }))
    }
}

/// A tensor that owns its memory, so any thread may drop it.
pub fn copy(py: Python<'_>, name: String, capsule: &Bound<'_, PyAny>) -> PyResult<NamedTensor> {
    Ok(Tensor::new(py, name, capsule, true)?.0)
}

pub fn share(tensors: &[Bound<'_, Tensor>]) -> Vec<NamedTensor> {
    tensors.iter().map(|tensor| tensor.get().0.clone()).collect()
}

pub fn dtype(dtype: DLDataType) -> PyResult<DType> {
    match (dtype.code, dtype.bits, dtype.lanes) {
        (DLDataTypeCode::FLOAT, 32, 1) => Ok(DType::F32),
        (DLDataTypeCode::BFLOAT, 16, 1) => Ok(DType::Bf16),
        (DLDataTypeCode::FLOAT, 16, 1) => Ok(DType::F16),
        (code, bits, _) => {
            let kind = match code {
                DLDataTypeCode::INT | DLDataTypeCode::UINT => "integers",
                DLDataTypeCode::FLOAT => "floats",
                _ => "values",
            };
            Err(PyTypeError::new_err(format!(
                "it holds {bits}-bit {kind}; weights must be float32, bfloat16 or float16"
            )))
        }
    }
}

/// A producer's memory, checked to be row-major and on the host.
struct Shared(ImportedDlpack);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        let view = self.0.validate().expect("checked on import");
        // SAFETY: the producer keeps the memory until the import is dropped.
        unsafe { view.cpu_bytes() }.expect("checked on import")
    }
}

/// Copies a host tensor that is not empty, whatever its strides.
fn row_major(view: &TensorRef<'_>) -> PyResult<Vec<u8>> {
    let strides = view.strides_or_compact().map_err(value_error)?;
    let axes: Vec<_> = view.shape().iter().copied().zip(strides.iter().copied()).collect();
    // The inner axes that are dense already make one run.
    let (mut outer, mut run) = (&axes[..], 1);
    while let [rest @ .., (size, stride)] = outer
        && (*stride == run || *size == 1)
    {
        (outer, run) = (rest, run * size);
    }
    let element = view.dtype().element_size();
    // SAFETY: the producer vouches that the offset lies in its allocation.
    let start = unsafe { view.offset_bytes_ptr() }.map_err(value_error)?;
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(view.num_bytes()).map_err(value_error)?;
    for mut index in 0..view.num_elements() as i64 / run {
        let mut offset = 0;
        for (size, stride) in outer.iter().rev() {
            offset += index % size * stride;
            index /= size;
        }
        // SAFETY: these are elements that the shape and strides name, which the producer keeps.
        bytes.extend_from_slice(unsafe {
            let first = start.offset(offset as isize * element as isize);
            std::slice::from_raw_parts(first, run as usize * element)
        });
    }
    Ok(bytes)
}
