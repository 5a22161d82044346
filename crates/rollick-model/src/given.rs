//! A tensor as it is given, in either kind of memory.

use std::sync::Arc;

use crate::tensor::Slice;
use crate::weights::refuse;
use crate::{DeviceTensor, NamedTensor, WeightError};

pub(crate) enum Given {
    Host(NamedTensor),
    Device(DeviceTensor),
}

impl Given {
    pub fn name(&self) -> &str {
        match self {
            Self::Host(NamedTensor { name, .. }) | Self::Device(DeviceTensor { name, .. }) => name,
        }
    }

    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Host(NamedTensor { shape, .. }) | Self::Device(DeviceTensor { shape, .. }) => {
                shape
            }
        }
    }

    pub fn renamed(mut self, new: String) -> Self {
        let (Self::Host(NamedTensor { name, .. }) | Self::Device(DeviceTensor { name, .. })) =
            &mut self;
        *name = new;
        self
    }

    /// Its shape is one that the model has.
    pub fn check_memory(&self) -> Result<(), WeightError> {
        match self {
            Self::Host(tensor) => {
                let needed = tensor.shape.iter().product::<usize>() * tensor.dtype.size();
                let bytes = tensor.bytes().len();
                if bytes != needed {
                    let problem = format!("has {bytes} bytes, but its shape needs {needed}");
                    return refuse(&tensor.name, problem);
                }
            }
            Self::Device(DeviceTensor { name, dtype, address, .. }) => {
                if *address == 0 || !address.is_multiple_of(dtype.size() as u64) {
                    let problem = format!("is at {address:#x}, where no {} can be", dtype.name());
                    return refuse(name, problem);
                }
            }
        }
        Ok(())
    }

    /// The tensor of this shape that comes after `index` others like it. It shares the memory.
    pub fn part(&self, name: String, shape: Vec<usize>, index: usize) -> Self {
        match self {
            Self::Host(NamedTensor { dtype, data, .. }) => {
                let size = shape.iter().product::<usize>() * dtype.size();
                let data = Arc::new(Slice(data.clone(), index * size..(index + 1) * size));
                Self::Host(NamedTensor { name, dtype: *dtype, shape, data })
            }
            Self::Device(tensor) => Self::Device(tensor.part(name, shape, index)),
        }
    }
}
