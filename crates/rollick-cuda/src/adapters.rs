//! LoRA adapters in the form of kernels/lora.cu, and their copies on the device.

use std::any::Any;
use std::sync::{Arc, Weak};

use half::bf16;
use rollick_core::Adapter;
use rollick_core::setting::{GPU_MEMORY_UTILIZATION, MAX_LORAS};
use rollick_model::LowRanks;

use crate::CudaError;
use crate::gpu::{DevicePtr, Gpu};
use crate::layout::{LowRank, fragment_index, padded};

/// A linear map fuses at most this many matrices, each with its own A.
const MAX_FUSED: usize = 3;
/// bf16 values in a vector, which is what offsets count.
const VECTOR: usize = 8;

type Packed = Vec<u16>;

/// The most values to which an adapter reduces a row.
pub(crate) fn reduced_width(max_rank: usize) -> usize {
    (MAX_FUSED * max_rank).next_multiple_of(16)
}

/// The form of an adapter that this back end takes. Its factors are rounded to bf16.
pub fn pack_adapter(maps: &LowRanks) -> Box<dyn Any + Send + Sync> {
    let directory_len = maps.linears().count() * size_of::<LowRank>() / 2;
    let mut packed: Packed = vec![0; directory_len];
    let mut pack = |map: &rollick_model::LowRank| {
        let rank = map.reducers.len().next_multiple_of(16);
        let reducers = map.reducers.iter().map(|&row| Some((0, row)));
        let a = append(&mut packed, [rank, padded(map.inputs)], reducers);
        let outputs = map.outputs(8);
        let b = append(&mut packed, [padded(outputs.len()), rank], outputs.into_iter());
        LowRank { a, b, fragments: (rank / 16) as u32, unused: 0 }
    };
    let directory: Vec<_> =
        maps.linears().map(|map| map.as_ref().map(&mut pack).unwrap_or_default()).collect();
    packed[..directory_len].copy_from_slice(bytemuck::cast_slice(&directory));
    Box::new(Arc::new(packed))
}

/// Adds a matrix in fragments, and returns its offset. Each row is its values from some input on.
fn append<'a>(
    packed: &mut Packed,
    [outputs, inputs]: [usize; 2],
    rows: impl Iterator<Item = Option<(usize, &'a [f32])>>,
) -> u32 {
    let start = packed.len();
    packed.resize(start + outputs * inputs, 0);
    for (output, row) in rows.enumerate() {
        let (first, values) = row.unwrap_or_default();
        let fragments = &mut packed[start + output / 16 * 16 * inputs..];
        for (input, &value) in (first..).zip(values) {
            fragments[input / 16 * 256 + fragment_index(output % 16, input % 16)] =
                bf16::from_f32(value).to_bits();
        }
    }
    (start / VECTOR) as u32
}

/// The adapters that are on the device. One goes there with the first plan that names it.
#[derive(Default)]
pub(crate) struct Resident(Vec<(Weak<Packed>, DevicePtr)>);

impl Resident {
    pub fn addresses(
        &mut self,
        gpu: &mut dyn Gpu,
        adapters: &[Adapter],
    ) -> Result<Vec<DevicePtr>, CudaError> {
        let needed: Vec<&Arc<Packed>> = adapters.iter().map(Adapter::packed).collect();
        needed.iter().map(|packed| self.address(gpu, packed, &needed)).collect()
    }

    fn address(
        &mut self,
        gpu: &mut dyn Gpu,
        packed: &Arc<Packed>,
        needed: &[&Arc<Packed>],
    ) -> Result<DevicePtr, CudaError> {
        let is = |resident: &Weak<Packed>, packed: &Arc<Packed>| {
            resident.as_ptr() == Arc::as_ptr(packed)
        };
        if let Some(&(_, start)) = self.0.iter().find(|(resident, _)| is(resident, packed)) {
            return Ok(start);
        }
        self.evict(gpu, |resident| resident.strong_count() == 0)?;
        let bytes: &[u8] = bytemuck::cast_slice(packed);
        let start = match gpu.alloc(bytes.len()) {
            Err(CudaError::Memory(_)) => {
                self.evict(gpu, |resident| !needed.iter().any(|packed| is(resident, packed)))?;
                gpu.alloc(bytes.len()).map_err(|error| match error {
                    CudaError::Memory(_) => CudaError::Memory(format!(
                        "no room for an adapter of {} MB beside the {} others of its batch; lower \
                         {GPU_MEMORY_UTILIZATION} or {MAX_LORAS}",
                        bytes.len() / 1_000_000,
                        self.0.len()
                    )),
                    error => error,
                })?
            }
            result => result?,
        };
        gpu.upload(start, bytes)?;
        self.0.push((Arc::downgrade(packed), start));
        Ok(start)
    }

    fn evict(
        &mut self,
        gpu: &mut dyn Gpu,
        chosen: impl Fn(&Weak<Packed>) -> bool,
    ) -> Result<(), CudaError> {
        self.0
            .extract_if(.., |(resident, _)| chosen(resident))
            .try_for_each(|(_, start)| gpu.free(start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::{self, Target, ThreadOrder};

    const BYTES: usize = 1 << 20;

    #[test]
    fn adapters_stay_until_they_are_dropped_or_their_room_is_needed() {
        let gpu = &mut *gpu::open(Target::Emulator(ThreadOrder::Forward)).unwrap();
        gpu.alloc(gpu.memory().unwrap().free - 2 * BYTES).unwrap();
        let [a, b, c, d] = [1u16, 2, 3, 4].map(|value| {
            Adapter::new(value.to_string(), 0, Box::new(Arc::new(vec![value; BYTES / 2])))
        });
        let mut resident = Resident::default();
        // The first value at each adapter's address, and how many adapters have been uploaded.
        let mut step = |adapters: &[&Adapter]| {
            let adapters: Vec<_> = adapters.iter().copied().cloned().collect();
            let starts = resident.addresses(gpu, &adapters)?;
            let firsts: Vec<_> = starts.iter().map(|&at| gpu.read(at, 1).unwrap()[0]).collect();
            let resident = 2 - gpu.memory()?.free / BYTES;
            Ok::<_, CudaError>((firsts, gpu.traffic().unwrap().uploaded as usize / BYTES, resident))
        };
        assert_eq!(step(&[&d]).unwrap(), (vec![4], 1, 1));
        drop(d);
        assert_eq!(step(&[&a]).unwrap(), (vec![1], 2, 1));
        assert_eq!(step(&[&b, &a]).unwrap(), (vec![2, 1], 3, 2));
        assert_eq!(step(&[&c, &a]).unwrap(), (vec![3, 1], 4, 2));
        let error = step(&[&a, &b, &c]).unwrap_err().to_string();
        assert!(error.contains("no room for an adapter of 1 MB beside the 2 others"), "{error}");
    }
}
