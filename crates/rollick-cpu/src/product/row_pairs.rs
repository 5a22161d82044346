//! A product's items when they go through strassen.rs, which takes rows in pairs.

use std::array::from_fn;
use std::ops::Range;

use super::Product;
use super::strassen::{self, Products, Shape, Sums};
use crate::integer::{self, Pairs};
use crate::pool::share;
use crate::simd::{Simd, vectorized};

impl<S: Simd> Product<'_, S> {
    /// Does one block of rows of the two panels from `panel` on.
    pub(super) fn run_strassen(
        &self,
        (shape, sums): (Shape, &Sums),
        block: usize,
        panel: usize,
        thread: usize,
    ) {
        let (s, tiles) = (self.s, share(shape.tiles, self.blocks, block));
        if !self.matrix.sums_fit(s, panel) {
            let tiles = share(self.tiles, self.blocks, block);
            return self.run::<Pairs<false>>(panel..panel + 2, tiles);
        }
        let rows_of = |pairs: Range<usize>| 2 * pairs.start..self.rows.min(2 * pairs.end);
        let rows = rows_of(shape.pairs_of(tiles.clone()));
        let fetch_results = |pairs| {
            for row in rows_of(pairs) {
                (0..2).for_each(|p| s.prefetch(self.out.address(row, self.column(panel + p))));
            }
        };
        let weights = self.matrix.two_panels(panel);
        sums.multiply((s, thread), (shape, tiles), weights, fetch_results, |products| {
            vectorized!(s, {
                let whole = rows.len() / 4 * 4;
                for first in (0..whole).step_by(4) {
                    self.finish_products::<4>(rows.start + first, panel, &products[first / 2..]);
                }
                for first in whole..rows.len() {
                    self.finish_products::<1>(rows.start + first, panel, &products[first / 2..]);
                }
            })
        });
    }

    /// Writes two panels of `R` rows. `products` starts with the pair that `row` is in.
    #[inline(always)]
    fn finish_products<const R: usize>(&self, row: usize, panel: usize, products: &[Products]) {
        let (s, scale_place) = (self.s, integer::row_words(self.matrix.inputs) - 1);
        let mut results = self.starts::<R, 2>(row, panel);
        for (r, results) in results.iter_mut().enumerate() {
            let is_second = if R == 1 { row % 2 == 1 } else { r % 2 == 1 };
            let sums = strassen::combine(&products[r / 2], is_second);
            let scale = self.input[(row + r) * self.input_stride + scale_place];
            for p in 0..2 {
                let (sums, scales) = (s.load_words(&sums[p]), &self.matrix.scales[panel + p]);
                results[p] = integer::add_scaled(s, results[p], sums, scales, scale);
            }
        }
        self.finish::<R>(row, panel, from_fn(|r| results[r][0]));
        self.finish::<R>(row, panel + 1, from_fn(|r| results[r][1]));
    }
}
