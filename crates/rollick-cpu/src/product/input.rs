//! Puts a product's input into the form that its matrices take.

use super::RowGroup;
use super::strassen::{self, Shape, Sums};
use crate::matrix::{Format, Matrix};
use crate::memory::{Grid, Split};
use crate::pool::{Pool, share};
use crate::simd::{Aligned, LANES, Simd, vectorized};
use crate::{integer, nibbles};

/// Fewer rows are not worth a fork to round them.
const ROUNDED_ROWS: usize = 8;
/// With fewer rows, summing the weights costs more than strassen.rs saves.
const STRASSEN_ROWS: usize = 32;

/// Memory for those forms.
#[derive(Default)]
pub(crate) struct Room {
    rounded: Vec<Aligned>,
    sums: Sums,
}

pub(super) struct Prepared<'a> {
    pub input: &'a [f32],
    pub input_stride: usize,
    pub strassen: Option<(Shape, &'a Sums)>,
}

impl Room {
    /// `None` if there are no rows.
    pub(super) fn prepare<'a, S: Simd>(
        &'a mut self,
        s: S,
        pool: &mut Pool,
        groups: &[RowGroup],
        (input, sources): (&'a Grid, Option<&[usize]>),
    ) -> Option<Prepared<'a>> {
        let Self { rounded, sums } = self;
        let RowGroup { matrix: first, .. } = groups.first()?;
        if let Format::Float(_) = first.format {
            let (input_stride, input) = (input.width() * LANES, input.all().as_flattened());
            return Some(Prepared { input, input_stride, strassen: None });
        }
        let rows = match sources {
            Some(sources) => sources.iter().max()? + 1,
            None => groups.last()?.rows.end,
        };
        // Odd, which keeps a column out of a single cache set.
        let width = groups.iter().map(|group| row_words(group.matrix)).max()?.div_ceil(LANES) | 1;
        if rounded.len() < rows * width {
            rounded.resize(rows * width, Aligned::default());
        }
        let out = Split::rows_of(rounded, width).cast::<f32>();
        let round = |row: usize| {
            // Gathered rows all have one length. Others have that of their own group.
            let group = sources
                .map_or_else(|| groups.partition_point(|group| group.rows.end <= row), |_| 0);
            let x = &input.row(row).as_flattened()[..groups[group].matrix.inputs];
            // SAFETY: each task has its own rows.
            let out = unsafe { out.row(row) };
            match first.format {
                Format::Pairs => vectorized!(s, integer::quantize(s, x, out)),
                _ => vectorized!(s, nibbles::quantize(s, x, out)),
            }
        };
        let shape = strassen_shape(s, groups, sources);
        if let Some(shape) = shape {
            let writer = sums.writer(shape, pool.threads());
            pool.run_in_order(shape.tiles, |tile, _| {
                let pairs = shape.pairs_of(tile..tile + 1);
                (2 * pairs.start..rows.min(2 * pairs.end)).for_each(round);
                // SAFETY: this task has written its rows. An odd one out pairs with itself.
                let row = |row: usize| unsafe { out.view(row.min(rows - 1), 0, width * LANES) };
                // SAFETY: each task has its own tile.
                vectorized!(s, unsafe { writer.write(tile, row) });
            });
        } else {
            let tasks = rows.div_ceil(ROUNDED_ROWS);
            pool.run_in_order(tasks, |task, _| share(rows, tasks, task).for_each(round));
        }
        let strassen = shape.map(|shape| (shape, &*sums));
        Some(Prepared {
            input: bytemuck::cast_slice(rounded),
            input_stride: width * LANES,
            strassen,
        })
    }
}

pub(super) fn row_words(matrix: &Matrix) -> usize {
    match matrix.format {
        Format::Float(_) => matrix.inputs,
        Format::Pairs => integer::row_words(matrix.inputs),
        Format::Nibbles => nibbles::row_words(matrix.inputs),
    }
}

/// `None` unless the product goes through strassen.rs.
pub(super) fn strassen_shape<S: Simd>(
    s: S,
    groups: &[RowGroup],
    sources: Option<&[usize]>,
) -> Option<Shape> {
    let ([RowGroup { matrix, rows }], None) = (groups, sources) else { return None };
    let pays = S::STRASSEN && !s.has_vnni() && rows.len() >= STRASSEN_ROWS;
    let can =
        matrix.format == Format::Pairs && rows.start == 0 && strassen::can_halve(matrix.inputs);
    (pays && can).then(|| Shape::new(rows.len(), matrix.inputs))
}
