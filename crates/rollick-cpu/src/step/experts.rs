//! A layer of routed experts.
//!
//! A step's rows are sorted by expert, so that each expert's weights are read once. A row's results
//! do not depend on its company there, and are summed in the order of the experts' ids.

use std::ops::Range;

use rollick_model::{Experts, ExpertsSpec, LinearId, Mlp};

use super::{Input, ROWS_PER_TASK, Step, Workspace, each_row};
use crate::memory::Split;
use crate::product::Epilogue;
use crate::simd::math::{exp, sigmoid};
use crate::simd::{LANES, Lanes, Simd};

/// One of a token's experts.
#[derive(Clone, Copy, Default)]
struct Choice {
    expert: usize,
    weight: f32,
    /// Its row among those sorted by expert.
    row: usize,
}

/// Where the rows of a step go in one layer.
#[derive(Default)]
pub(super) struct Routing {
    /// Token by token.
    choices: Vec<Choice>,
    /// The sorted rows of each expert.
    rows: Vec<Range<usize>>,
    /// The token of each sorted row.
    sources: Vec<usize>,
}

impl Routing {
    /// A counting sort. It leaves each token's choices in the order of their ids.
    fn sort(&mut self, spec: &ExpertsSpec) {
        self.rows.clear();
        self.rows.resize(spec.router_size(), 0..0);
        self.choices.iter().for_each(|choice| self.rows[choice.expert].end += 1);
        let mut start = 0;
        for rows in &mut self.rows {
            (*rows, start) = (start..start, start + rows.end);
        }
        self.sources.resize(start, 0);
        for (token, choices) in self.choices.chunks_mut(spec.active()).enumerate() {
            choices.sort_unstable_by_key(|choice| choice.expert);
            for choice in choices {
                let end = &mut self.rows[choice.expert].end;
                (choice.row, self.sources[*end]) = (*end, token);
                *end += 1;
            }
        }
    }
}

/// Fills in a token's experts, the best first, and overwrites its router's `logits`.
#[inline(always)]
fn choose<S: Simd>(s: S, spec: &ExpertsSpec, logits: &mut [Lanes], choices: &mut [Choice]) {
    let (floats, (routed, shared)) = (logits.as_flattened(), choices.split_at_mut(spec.top_k));
    if let [shared] = shared {
        let weight = s.lanes(sigmoid(s, s.splat(floats[spec.count])))[0];
        *shared = Choice { expert: spec.count, weight, row: 0 };
    }
    // An insertion sort, in which a later expert passes only a strictly worse one.
    for (expert, &logit) in floats[..spec.count].iter().enumerate() {
        let mut place = expert.min(spec.top_k);
        while place > 0 && logit > routed[place - 1].weight {
            place -= 1;
        }
        if place < spec.top_k {
            routed[place..].rotate_right(1);
            routed[place] = Choice { expert, weight: logit, row: 0 };
        }
    }
    let best = s.splat(routed[0].weight);
    for vector in &mut logits[..spec.count.div_ceil(LANES)] {
        *vector = s.lanes(exp(s, s.sub(s.load(vector), best)));
    }
    let mass = &logits.as_flattened()[..spec.count];
    let mut total: f32 = mass.iter().sum();
    // A NaN must reach the logits even if its expert was passed over.
    if spec.normalize && !total.is_nan() {
        total = routed.iter().map(|choice| mass[choice.expert]).sum();
    }
    routed.iter_mut().for_each(|choice| choice.weight = mass[choice.expert] / total);
}

impl<S: Simd> Step<'_, S> {
    pub(super) fn route(&mut self, layer: &Experts) {
        let Workspace { s, pool, rows, normed, gates, routing, routes_per_row, .. } =
            &mut *self.space;
        let (s, spec, rows) = (*s, &layer.spec, rows.len());
        let (input, output) = (Input::All(normed), (Epilogue::Store, &mut *gates));
        self.linears.multiply((s, pool), &[(layer.router, 0..rows)], input, output);
        routing.choices.resize(rows * spec.active(), Choice::default());
        let (logits, choices) =
            (gates.split(), Split::rows_of(&mut routing.choices, spec.active()));
        each_row(
            s,
            pool,
            (rows, ROWS_PER_TASK),
            #[inline(always)]
            |row| {
                // SAFETY: each task has its own rows.
                unsafe { choose(s, spec, logits.row(row), choices.row(row)) };
            },
        );
        let recorded = self.output.routes.chunks_mut((*routes_per_row).max(1));
        for (ids, choices) in recorded.zip(routing.choices.chunks(spec.active())) {
            let ids = &mut ids[layer.layer * spec.top_k..][..spec.top_k];
            ids.iter_mut().zip(choices).for_each(|(id, choice)| *id = choice.expert as u16);
        }
        routing.sort(spec);
    }

    pub(super) fn run_experts(&mut self, layer: &Experts) {
        let Workspace { s, pool, normed, expert_inner, expert_out, routing, .. } = &mut *self.space;
        let groups = |matrix: fn(&Mlp) -> LinearId| -> Vec<_> {
            let used = layer.experts.iter().zip(&routing.rows).filter(|(_, rows)| !rows.is_empty());
            used.map(|(mlp, rows)| (matrix(mlp), rows.clone())).collect()
        };
        let input = Input::Gathered(normed, &routing.sources);
        let output = (Epilogue::Gate(layer.spec.expert.activation), &mut *expert_inner);
        self.linears.multiply((*s, pool), &groups(|mlp| mlp.gate_up), input, output);
        let (input, output) =
            (Input::For(expert_inner, &routing.sources), (Epilogue::Store, expert_out));
        self.linears.multiply((*s, pool), &groups(|mlp| mlp.down), input, output);
    }

    /// Leaves each token's weighted sum in `normed`.
    pub(super) fn sum_experts(&mut self, layer: &Experts) {
        let Workspace { s, config, pool, rows, normed, expert_out, routing, .. } = &mut *self.space;
        let (s, active, sums) = (*s, layer.spec.active(), normed.split::<Lanes>());
        each_row(
            s,
            pool,
            (rows.len(), ROWS_PER_TASK),
            #[inline(always)]
            |row| {
                // SAFETY: each task has its own rows.
                let sums = unsafe { sums.part(row, 0, config.hidden_size.div_ceil(LANES)) };
                sums.fill([0.0; LANES]);
                for choice in &routing.choices[row * active..][..active] {
                    for (sum, term) in sums.iter_mut().zip(expert_out.row(choice.row)) {
                        *sum =
                            s.lanes(s.mul_add(s.splat(choice.weight), s.load(term), s.load(sum)));
                    }
                }
            },
        );
    }
}
