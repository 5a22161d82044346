//! The decoder's ops for one plan.

mod attention;
mod delta_net;
mod experts;
mod linears;
mod select;
mod workspace;

use rollick_core::{StepOutput, StepPlan};
use rollick_model::{Attention, Decoder, DeltaNet, Experts, LinearId, Mlp, Norms, Ops, VectorId};

use self::linears::{Input, Linears};
pub(crate) use self::workspace::{LOGIT_ROWS, Workspace};
use crate::matrix::Matrix;
use crate::pool::{Pool, share};
use crate::product::Epilogue;
use crate::rowwise::rms_norm;
use crate::simd::{Simd, vectorized};

/// Fewer rows are not worth a fork.
const ROWS_PER_TASK: usize = 16;

pub(crate) type Weights = Decoder<Matrix, Vec<f32>>;

/// The workspace has begun the plan, or another of the same samples. With `copy`, the products use that.
pub(crate) fn run<S: Simd>(
    space: &mut Workspace<S>,
    weights: &Weights,
    copy: Option<&Weights>,
    plan: &StepPlan,
) -> StepOutput {
    space.place_rows(plan);
    let routes = vec![0; plan.tokens.len() * space.routes_per_row];
    let output = StepOutput { routes, ..Default::default() };
    let mut step =
        Step { space, weights, linears: Linears::new(copy.unwrap_or(weights), plan), plan, output };
    weights.forward(&mut step);
    step.output
}

/// Calls `work` on each of `rows` rows, in tasks of about `together`.
fn each_row<S: Simd>(
    s: S,
    pool: &mut Pool,
    (rows, together): (usize, usize),
    work: impl Fn(usize) + Sync,
) {
    let tasks = rows.div_ceil(together);
    pool.run_in_order(tasks, |task, _| {
        for row in share(rows, tasks, task) {
            vectorized!(s, work(row));
        }
    });
}

struct Step<'a, S> {
    space: &'a mut Workspace<S>,
    weights: &'a Weights,
    linears: Linears<'a>,
    plan: &'a StepPlan,
    output: StepOutput,
}

impl<S: Simd> Step<'_, S> {
    fn rows(&self) -> usize {
        self.space.rows.len()
    }

    /// `normed[i] = norm(hidden[source(i)])` for the first `rows` rows.
    fn norm(
        &mut self,
        norm: Option<VectorId>,
        rows: usize,
        source: impl Fn(usize) -> usize + Sync,
    ) {
        let Workspace { s, config, pool, hidden, normed, .. } = &mut *self.space;
        let (s, normed, weight) = (*s, normed.split(), norm.map(|norm| &self.weights[norm]));
        each_row(
            s,
            pool,
            (rows, ROWS_PER_TASK),
            #[inline(always)]
            |row| {
                // SAFETY: each task has its own rows.
                let out = unsafe { normed.part(row, 0, config.hidden_size) };
                out.copy_from_slice(&hidden.row(source(row)).as_flattened()[..out.len()]);
                if let Some(weight) = weight {
                    rms_norm(s, out, weight, config.rms_norm_eps);
                }
            },
        );
    }

    /// Gives a half of a layer its input, in `normed`.
    fn enter(&mut self, norms: Norms) {
        self.norm(norms.input, self.rows(), |row| row);
    }

    /// Ends a half of a layer: adds `inner * matrix` to the residual stream.
    fn leave(&mut self, matrix: LinearId, norms: Norms) {
        let (rows, w) = (self.rows(), &mut *self.space);
        let output = match norms.output {
            None => (Epilogue::Add(w.config.scales.residual), &mut w.hidden),
            Some(_) => (Epilogue::Store, &mut w.normed),
        };
        self.linears.multiply(
            (w.s, &mut w.pool),
            &[(matrix, 0..rows)],
            Input::All(&w.inner),
            output,
        );
        if norms.output.is_some() {
            self.add_normed(norms);
        }
    }

    /// Adds what a half of a layer left in `normed` to the residual stream.
    fn add_normed(&mut self, norms: Norms) {
        let Workspace { s, config, pool, rows, hidden, normed, .. } = &mut *self.space;
        let (s, hidden, normed) = (*s, hidden.split::<f32>(), normed.split());
        let weight = norms.output.map(|norm| &self.weights[norm]);
        each_row(
            s,
            pool,
            (rows.len(), ROWS_PER_TASK),
            #[inline(always)]
            |row| {
                // SAFETY: each task has its own rows.
                let (hidden, term) =
                    unsafe { (hidden.row(row), normed.part(row, 0, config.hidden_size)) };
                if let Some(weight) = weight {
                    rms_norm(s, term, weight, config.rms_norm_eps);
                }
                hidden
                    .iter_mut()
                    .zip(term)
                    .for_each(|(x, term)| *x += *term * config.scales.residual);
            },
        );
    }
}

impl<S: Simd> Ops for Step<'_, S> {
    fn embed(&mut self, table: LinearId) {
        let scale = self.space.config.scales.embedding;
        for (row, token) in self.plan.tokens.iter().enumerate() {
            let token = token.expect("with one plan in flight, every token is known");
            let out = self.space.hidden.row_mut(row).as_flattened_mut();
            self.weights[table].read_output(token as usize, scale, out);
        }
    }

    fn attention(&mut self, layer: &Attention, norms: Norms) {
        self.enter(norms);
        let (rows, w) = (self.rows(), &mut *self.space);
        let (input, output) = (Input::All(&w.normed), (Epilogue::Store, &mut w.qkv));
        self.linears.multiply((w.s, &mut w.pool), &[(layer.qkv, 0..rows)], input, output);
        self.rotate_and_store(layer);
        // Recording needs the last router of every row.
        if layer.is_last && self.space.routes_per_row == 0 {
            self.keep_output_rows();
        }
        self.attend(layer);
        self.leave(layer.output, norms);
    }

    fn delta_net(&mut self, layer: &DeltaNet, norms: Norms) {
        self.enter(norms);
        let (rows, w) = (self.rows(), &mut *self.space);
        for (matrix, out) in [(layer.qkv, &mut w.qkv), (layer.gates, &mut w.gates)] {
            let (input, output) = (Input::All(&w.normed), (Epilogue::Store, out));
            self.linears.multiply((w.s, &mut w.pool), &[(matrix, 0..rows)], input, output);
        }
        self.convolve(layer);
        self.prepare_heads(layer);
        self.recur(layer);
        self.leave(layer.output, norms);
    }

    fn mlp(&mut self, layer: &Mlp, norms: Norms) {
        self.enter(norms);
        let (rows, w) = (self.rows(), &mut *self.space);
        let (input, output) =
            (Input::All(&w.normed), (Epilogue::Gate(layer.activation), &mut w.inner));
        self.linears.multiply((w.s, &mut w.pool), &[(layer.gate_up, 0..rows)], input, output);
        self.leave(layer.down, norms);
    }

    fn experts(&mut self, layer: &Experts, norms: Norms) {
        self.enter(norms);
        self.route(layer);
        self.run_experts(layer);
        self.sum_experts(layer);
        self.add_normed(norms);
    }

    fn select(&mut self, norm: VectorId, head: LinearId) {
        self.select_tokens(norm, head);
    }
}
