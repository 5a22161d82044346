//! The weights that a back end packs. An update may leave any of them out.

use crate::{DType, Tensor};

/// The weight of an RMS norm.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub size: usize,
    pub values: Option<Tensor<'a>>,
}

/// One or more stored matrices that take the same input, to be fused into one product.
pub struct Linear<'a> {
    pub(crate) parts: Vec<Part<'a>>,
    pub inputs: usize,
    pub has_bias: bool,
    /// The parts are a gate and the values that it gates.
    pub(crate) gated: bool,
}

pub(crate) struct Part<'a> {
    pub outputs: usize,
    pub weight: Option<Tensor<'a>>,
    pub bias: Option<Tensor<'a>>,
}

/// What is to be written for one output. Padding has nothing.
#[derive(Clone, Copy, Default)]
pub struct Output<'a> {
    pub weights: Option<Tensor<'a>>,
    pub bias: Option<f32>,
}

impl<'a> Linear<'a> {
    /// Every part has its weights.
    pub fn is_whole(&self) -> bool {
        self.parts.iter().all(|part| part.weight.is_some())
    }

    /// The type that holds the given weights exactly. `None` if there are none.
    pub fn dtype(&self) -> Option<DType> {
        self.weights().map(|weight| weight.dtype).reduce(DType::holding)
    }

    pub fn stored_bytes(&self) -> usize {
        self.weights().map(|weight| weight.bytes.len()).sum()
    }

    /// Parts come end to end. Gate and value instead alternate in runs of `run` outputs, so that
    /// one tile of a product holds both halves of an activation.
    pub fn outputs(&self, run: usize) -> Vec<Output<'a>> {
        let output = |part: &Part<'a>, row: usize| match row < part.outputs {
            true => Output {
                weights: part.weight.map(|weight| weight.row(row)),
                bias: part.bias.map(|bias| bias.get(row)),
            },
            false => Output::default(),
        };
        let mut outputs = Vec::new();
        if self.gated {
            for start in (0..self.parts[0].outputs).step_by(run) {
                for part in &self.parts {
                    outputs.extend((start..start + run).map(|row| output(part, row)));
                }
            }
        } else {
            for part in &self.parts {
                outputs.extend((0..part.outputs).map(|row| output(part, row)));
            }
        }
        outputs
    }

    fn weights(&self) -> impl Iterator<Item = Tensor<'a>> {
        self.parts.iter().filter_map(|part| part.weight)
    }
}
