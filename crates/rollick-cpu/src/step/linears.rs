//! A step's products: the base's weights, and the adapter of each row.

use std::ops::Range;

use rollick_core::StepPlan;
use rollick_model::LinearId;

use super::Weights;
use super::workspace::Row;
use crate::lora::{Adapter, Terms};
use crate::memory::Grid;
use crate::pool::Pool;
use crate::product::{Epilogue, Room, RowGroup, multiply};
use crate::simd::Simd;

pub(super) struct Linears<'a> {
    weights: &'a Weights,
    /// For each of the workspace's rows, unless none has one.
    adapters: Vec<Option<&'a Adapter>>,
    room: Room,
}

/// Which rows of a grid a product takes.
#[derive(Clone, Copy)]
pub(super) enum Input<'g> {
    /// The workspace's rows, in order.
    All(&'g Grid),
    /// These of the workspace's rows.
    Gathered(&'g Grid, &'g [usize]),
    /// The grid's own rows, which stand for these of the workspace's.
    For(&'g Grid, &'g [usize]),
}

impl<'a> Linears<'a> {
    pub fn new(weights: &'a Weights, plan: &'a StepPlan) -> Self {
        let mut adapters = Vec::new();
        for chunk in &plan.chunks {
            if let Some(adapter) = &chunk.adapter {
                adapters.resize(plan.tokens.len(), None);
                adapters[chunk.rows.clone()].fill(Some(adapter.packed()));
            }
        }
        Self { weights, adapters, room: Room::default() }
    }

    /// The workspace has dropped all of the plan's rows but these.
    pub fn keep(&mut self, rows: &[Row]) {
        self.adapters =
            rows.iter().filter_map(|row| self.adapters.get(row.index).copied()).collect();
    }

    /// Each group is a matrix and the rows of the output that it gives. Together they start at row 0
    /// and leave no gap.
    pub fn multiply<S: Simd>(
        &mut self,
        (s, pool): (S, &mut Pool),
        groups: &[(LinearId, Range<usize>)],
        input: Input,
        output: (Epilogue, &mut Grid),
    ) {
        let (input, owners) = match input {
            Input::All(grid) => ((grid, None), None),
            Input::Gathered(grid, rows) => ((grid, Some(rows)), Some(rows)),
            Input::For(grid, rows) => ((grid, None), Some(rows)),
        };
        let mut factors = Vec::new();
        for (id, rows) in groups.iter().filter(|_| !self.adapters.is_empty()) {
            let adapter = |row: usize| self.adapters[owners.map_or(row, |owners| owners[row])];
            factors.extend(rows.clone().map(|row| adapter(row)?[*id].as_ref()));
        }
        let terms = Terms::reduce(s, pool, factors, input);
        let group = |(id, rows): &(LinearId, Range<usize>)| RowGroup {
            matrix: &self.weights[*id],
            rows: rows.clone(),
        };
        multiply(
            s,
            pool,
            &Vec::from_iter(groups.iter().map(group)),
            input,
            &mut self.room,
            terms.as_ref(),
            output,
        );
    }
}
