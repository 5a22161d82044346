//! DLPack capsules that stay on the engine's GPU.

use std::sync::Arc;

use dlpark::TensorRef;
use dlpark::ffi::DLDeviceType;
use dlpark::python::from_dlpack;
use pyo3::prelude::*;

use crate::request::value_error;
use crate::tensor::dtype;

/// Keeps its stream alive, even if the engine is closed meanwhile.
#[pyclass(frozen, module = "rollick._native")]
pub struct Intake(pub rollick::Intake);

#[pymethods]
impl Intake {
    #[getter]
    fn gpu(&self) -> i32 {
        self.0.gpu
    }

    #[getter]
    fn stream(&self) -> usize {
        self.0.stream.handle()
    }

    #[getter]
    fn weight_bytes(&self) -> usize {
        self.0.weight_bytes
    }
}

/// Python holds it for as long as the engine does, as it holds a `Tensor`.
#[pyclass(frozen, module = "rollick._native")]
pub struct DeviceTensor(pub rollick::DeviceTensor);

#[pymethods]
impl DeviceTensor {
    /// Shares the capsule's memory. `None` if its layout is not row-major.
    #[staticmethod]
    fn share(name: String, capsule: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let imported = from_dlpack(capsule.as_borrowed(), None, None)?;
        let view = imported.validate().map_err(value_error)?;
        if view.device().device_type != DLDeviceType::CUDA {
            return Err(value_error("its producer did not give it in a GPU's memory"));
        }
        let (dtype, gpu) = (dtype(view.dtype())?, view.device().device_id);
        if !is_row_major(&view)? {
            return Ok(None);
        }
        let shape = view.shape().iter().map(|&size| size as usize).collect();
        // SAFETY: the producer vouches for the memory that its descriptor names, and keeps it until
        // the import is dropped.
        Ok(Some(Self(unsafe {
            let address = view.offset_bytes_ptr().map_err(value_error)? as u64;
            rollick::DeviceTensor::new(name, dtype, shape, gpu, address, Arc::new(imported))
        })))
    }
}

/// An axis of size one may have any stride.
fn is_row_major(view: &TensorRef<'_>) -> PyResult<bool> {
    let strides = view.strides_or_compact().map_err(value_error)?;
    let mut axes = view.shape().iter().zip(strides.iter()).rev();
    let dense = axes.try_fold(1i64, |run, (&size, &stride)| {
        run.checked_mul(size).filter(|_| size == 1 || stride == run)
    });
    Ok(dense.is_some())
}
