//! A DeltaNet layer, from its projections to the input of its last product.
//!
//! Prefill takes the same steps as decode, a token at a time: the chunked formula would round by
//! chunk. The columns of a state are independent, so a strip of sixteen stays in L1 while all of a
//! chunk's tokens pass.

use rollick_model::{DeltaNet, DeltaNetSpec};

use super::{Step, Workspace, each_row};
use crate::rowwise::{Gate, gate, l2_norm, rms_norm};
use crate::simd::math::{load_some, silu, store_some};
use crate::simd::{LANES, Lanes, Simd, vectorized};

const PREPARED_ROWS: usize = 4;
/// A sum over a strip's rows is this many chains, row `i` in chain `i % CHAINS`. That hides the
/// latency of a multiply-add.
const CHAINS: usize = 4;

impl<S: Simd> Step<'_, S> {
    /// Replaces q, k and v with the SiLU of their convolution, and keeps the last inputs.
    pub(super) fn convolve(&mut self, layer: &DeltaNet) {
        let Workspace { s, pool, cache, qkv, .. } = &mut *self.space;
        let (s, plan, layout) = (*s, self.plan, cache.layout.state.expect("the model has state"));
        let (qkv, weights) = (qkv.split::<Lanes>(), &self.weights[layer.conv]);
        let (channels, kept) = (layer.spec.channels(), layer.spec.taps - 1);
        pool.run_in_order(plan.chunks.len() * layout.conv_pages, |task, _| {
            let chunk = &plan.chunks[task / layout.conv_pages];
            let (page, groups) = layout.conv(layer.index, task % layout.conv_pages);
            // SAFETY: a chunk's state is its own, and each task has its own page.
            let page = unsafe { cache.page(&plan.blocks[chunk.state.clone()], page) };
            vectorized!(s, {
                for row in chunk.rows.clone() {
                    // SAFETY: each task has its own channels of its own rows.
                    let inputs = unsafe { qkv.part(row, groups.start, groups.len()) };
                    for (index, (input, group)) in inputs.iter_mut().zip(groups.clone()).enumerate()
                    {
                        let history = &mut page[index * kept..][..kept];
                        let (mut sum, mut later) = (s.splat(0.0), s.load(input));
                        for tap in (0..=kept).rev() {
                            let weight =
                                &weights[tap * channels + group * LANES..(tap + 1) * channels];
                            sum = s.mul_add(load_some(s, weight), later, sum);
                            if tap > 0 {
                                later = s.load(&std::mem::replace(
                                    &mut history[tap - 1],
                                    s.lanes(later),
                                ));
                            }
                        }
                        *input = s.lanes(silu(s, sum));
                    }
                }
            });
        });
    }

    /// Norms q and k, and turns each value head's two gates into its write strength and its decay.
    pub(super) fn prepare_heads(&mut self, layer: &DeltaNet) {
        let Workspace { s, pool, rows, qkv, gates, .. } = &mut *self.space;
        let (s, spec, qkv, gates) = (*s, layer.spec, qkv.split(), gates.split::<f32>());
        let (rates, biases) = (&self.weights[layer.decay_rate], &self.weights[layer.dt_bias]);
        each_row(
            s,
            pool,
            (rows.len(), PREPARED_ROWS),
            #[inline(always)]
            |row| {
                // SAFETY: each task has its own rows.
                let (qk, gates) = unsafe {
                    (
                        qkv.part(row, 0, 2 * spec.key_size()),
                        gates.part(row, spec.value_size(), 2 * spec.value_heads),
                    )
                };
                for (head, values) in qk.chunks_exact_mut(spec.key_dim).enumerate() {
                    let is_query = head < spec.key_heads;
                    l2_norm(
                        s,
                        values,
                        if is_query { (spec.key_dim as f32).sqrt().recip() } else { 1.0 },
                    );
                }
                let (strengths, decays) = gates.split_at_mut(spec.value_heads);
                for head in 0..spec.value_heads {
                    strengths[head] = (1.0 + libm::expf(-strengths[head])).recip();
                    decays[head] = libm::expf(rates[head] * softplus(decays[head] + biases[head]));
                }
            },
        );
    }

    /// Steps each value head's state through each chunk, and leaves the gated results in `inner`.
    pub(super) fn recur(&mut self, layer: &DeltaNet) {
        let Workspace { s, config, pool, cache, qkv, gates, inner, .. } = &mut *self.space;
        let (s, plan, layout) = (*s, self.plan, cache.layout.state.expect("the model has state"));
        let spec @ DeltaNetSpec { key_heads, value_heads, key_dim, value_dim, .. } = layer.spec;
        let (out, norm) = (inner.split::<f32>(), &self.weights[layer.norm]);
        // Head by head, so that a long chunk among short ones is spread over the threads.
        pool.run_in_order(value_heads * plan.chunks.len(), |task, _| {
            let (head, chunk) = (task / plan.chunks.len(), &plan.chunks[task % plan.chunks.len()]);
            let (blocks, query) =
                (&plan.blocks[chunk.state.clone()], head / (value_heads / key_heads) * key_dim);
            // SAFETY: each task has its own head of its own rows.
            let out = |row: usize| unsafe { out.part(row, head * value_dim, value_dim) };
            for strip in 0..layout.strips_per_head {
                // SAFETY: a chunk's state is its own, and each task has its own head.
                let state = unsafe { cache.page(blocks, layout.strip(layer.index, head, strip)) };
                vectorized!(s, {
                    for row in chunk.rows.clone() {
                        let (qkv, gates) =
                            (qkv.row(row).as_flattened(), gates.row(row).as_flattened());
                        let values = &qkv[2 * spec.key_size() + head * value_dim..][..value_dim];
                        let token = Token {
                            query: &qkv[query..][..key_dim],
                            key: &qkv[spec.key_size() + query..][..key_dim],
                            value: load_some(s, &values[strip * LANES..]),
                            strength: gates[spec.value_size() + head],
                            decay: gates[spec.value_size() + value_heads + head],
                        };
                        let result = delta_rule(s, &mut state[..key_dim], &token);
                        store_some(s, result, &mut out(row)[strip * LANES..]);
                    }
                });
            }
            vectorized!(s, {
                for row in chunk.rows.clone() {
                    let z = &gates.row(row).as_flattened()[head * value_dim..][..value_dim];
                    rms_norm(s, out(row), norm, config.rms_norm_eps);
                    gate(s, out(row), Gate::Silu, z);
                }
            });
        });
    }
}

/// As torch's, which takes the line above 20.
fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { libm::log1pf(libm::expf(x)) }
}

/// What one token brings to one strip.
struct Token<'a, V> {
    query: &'a [f32],
    key: &'a [f32],
    value: V,
    strength: f32,
    decay: f32,
}

/// Updates a strip, and returns what the query reads from it.
#[inline(always)]
fn delta_rule<S: Simd>(s: S, strip: &mut [Lanes], token: &Token<S::V>) -> S::V {
    let (decay, next) = (s.splat(token.decay), strip.as_ptr_range().end);
    let (query, key) = (&token.query[..strip.len()], &token.key[..strip.len()]);
    let recalled = sum_rows(
        s,
        strip.len(),
        #[inline(always)]
        |row, sum| s.mul_add(s.splat(key[row]), s.load(&strip[row]), sum),
    );
    let change = s.mul(s.sub(token.value, s.mul(recalled, decay)), s.splat(token.strength));
    sum_rows(
        s,
        strip.len(),
        #[inline(always)]
        |row, sum| {
            // The next strip nearly always follows this one.
            s.prefetch(next.wrapping_add(row).cast());
            let state = s.mul_add(s.splat(key[row]), change, s.mul(s.load(&strip[row]), decay));
            strip[row] = s.lanes(state);
            s.mul_add(s.splat(query[row]), state, sum)
        },
    )
}

/// Folds `add(row, sum)` over the rows, in [`CHAINS`] chains.
#[inline(always)]
fn sum_rows<S: Simd>(s: S, rows: usize, mut add: impl FnMut(usize, S::V) -> S::V) -> S::V {
    let mut sums = [s.splat(0.0); CHAINS];
    for run in 0..rows / CHAINS {
        for (chain, sum) in sums.iter_mut().enumerate() {
            *sum = add(run * CHAINS + chain, *sum);
        }
    }
    for (chain, sum) in sums.iter_mut().enumerate() {
        if chain < rows % CHAINS {
            *sum = add(rows - rows % CHAINS + chain, *sum);
        }
    }
    s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3]))
}
