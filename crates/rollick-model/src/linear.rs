//! The weights that a back end packs. An update may leave any of them out.

use std::ops::Range;

use crate::{DType, Tensor};

/// A weight that is used value by value, such as that of a norm.
#[derive(Clone, Copy)]
pub struct Vector<'a> {
    pub size: usize,
    pub(crate) stored: Option<Tensor<'a>>,
    pub(crate) form: Form,
}

/// How the values that an op uses follow from the stored ones.
#[derive(Clone, Copy, Debug)]
pub enum Form {
    Plain,
    OnePlus,
    NegativeExp,
    Transposed,
}

impl Form {
    /// The value that an op finds at this index.
    pub fn value(self, stored: &Tensor, index: usize) -> f32 {
        match self {
            Self::Plain => stored.get(index),
            Self::OnePlus => 1.0 + stored.get(index),
            Self::NegativeExp => -libm::expf(stored.get(index)),
            Self::Transposed => {
                stored.get(index % stored.rows * stored.columns + index / stored.rows)
            }
        }
    }
}

impl Vector<'_> {
    /// As the ops use them.
    pub fn values(&self) -> Option<Vec<f32>> {
        let stored = self.stored?;
        Some((0..self.size).map(|index| self.form.value(&stored, index)).collect())
    }
}

/// What a step does with a linear map.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Product,
    /// Its product chooses experts, so a small error there makes a large one.
    Router,
    /// It is only looked up: an embedding that is not also the head.
    Table,
}

/// One or more stored matrices that take the same input, to be fused into one product.
pub struct Linear<'a> {
    pub(crate) parts: Vec<Part<'a>>,
    pub inputs: usize,
    pub has_bias: bool,
    pub role: Role,
    /// The parts are a gate and the values that it gates.
    pub(crate) gated: bool,
}

/// A run of the rows of one stored matrix.
pub(crate) struct Part<'a> {
    pub rows: Range<usize>,
    pub weight: Option<Tensor<'a>>,
    pub bias: Option<Tensor<'a>>,
}

/// The weights and bias behind one output of a product. Padding has nothing.
#[derive(Clone, Copy, Default)]
pub struct Neuron<'a> {
    pub weights: Option<Tensor<'a>>,
    pub bias: Option<f32>,
}

impl<'a> Linear<'a> {
    /// Every part has its weights.
    pub fn is_whole(&self) -> bool {
        self.parts.iter().all(|part| part.weight.is_some())
    }

    /// An update has nothing for it.
    pub fn is_untouched(&self) -> bool {
        self.parts.iter().all(|part| part.weight.is_none() && part.bias.is_none())
    }

    /// The type that holds the given weights exactly. `None` if there are none.
    pub fn dtype(&self) -> Option<DType> {
        self.weights().map(|weight| weight.dtype).reduce(DType::holding)
    }

    pub fn stored_bytes(&self) -> usize {
        let bytes =
            |part: &Part| part.weight.map(|weight| part.rows.len() * weight.row(0).bytes.len());
        self.parts.iter().filter_map(bytes).sum()
    }

    /// In the order of [`arrange`].
    pub fn outputs(&self, run: usize) -> Vec<Neuron<'a>> {
        let output = |(part, row): (usize, usize)| Neuron {
            weights: self.parts[part].weight.map(|weight| weight.row(row)),
            bias: self.parts[part].bias.map(|bias| bias.get(row)),
        };
        let rows: Vec<_> = self.parts.iter().map(|part| part.rows.clone()).collect();
        let places = arrange(&rows, self.gated, run).into_iter();
        places.map(|place| place.map(output).unwrap_or_default()).collect()
    }

    fn weights(&self) -> impl Iterator<Item = Tensor<'a>> {
        self.parts.iter().filter_map(|part| part.weight)
    }
}

/// The part and row of each output, or `None` for padding.
///
/// Parts come end to end. Gate and value instead alternate in runs of `run` outputs, so that one tile
/// of a product holds both halves of an activation.
pub(crate) fn arrange(
    parts: &[Range<usize>],
    gated: bool,
    run: usize,
) -> Vec<Option<(usize, usize)>> {
    let places = |part: usize, rows: Range<usize>| {
        rows.map(move |row| parts[part].contains(&row).then_some((part, row)))
    };
    let each_part = 0..parts.len();
    if !gated {
        return each_part.flat_map(|part| places(part, parts[part].clone())).collect();
    }
    let runs = |start| each_part.clone().flat_map(move |part| places(part, start..start + run));
    parts[0].clone().step_by(run).flat_map(runs).collect()
}
