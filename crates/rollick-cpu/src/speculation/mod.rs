//! Exact speculation.
//!
//! A draw has no state, so the logits alone decide each token. A sample's drafts run as extra rows, the
//! selector draws at each, and drafts are kept while they equal its draws. So nothing here can change a
//! bit: it only decides how many tokens a pass gives.
//!
//! A draft is worth its row while the time that it is likely to save is more than the row costs.

mod costs;
mod odds;
mod pass;

use std::sync::Arc;
use std::time::Instant;

use rollick_core::{Guess, Lookup, MAX_DRAFTS, Selected, Selection, Slot, StepOutput, StepPlan};
use rollick_model::ModelConfig;

use self::costs::{Costs, Load};
use self::odds::{Kind, Odds};
use self::pass::Rows;
use crate::matrix::Matrix;
use crate::memory::{Arena, total_and_available};
use crate::simd::Simd;
use crate::step::{self, LOGIT_ROWS, Weights, Workspace};
use crate::{CpuConfig, Precision, Speculation};

/// Costs are taken as this much higher, so that a doubtful draft is left out.
const CAUTION: f64 = 1.1;
/// How far one step moves a running mean.
const PACE: f64 = 0.05;
/// Lookups that are likely to give this many tokens need no help from the copy.
const GOOD_LOOKUP: f64 = 2.5;
/// The most lookups that one pass of the copy checks.
const COPY_LOOKUPS: usize = 3;

#[derive(Clone, Copy)]
struct Draft {
    token: u32,
    kind: Kind,
    /// The chance that it and all the drafts before it are right.
    reach: f64,
}

/// One sample in one step.
struct Sample {
    slot: Slot,
    selection: Arc<Selection>,
    last: u32,
    /// The most drafts that it may have.
    room: usize,
    drafts: Vec<Draft>,
    /// How many of them are checked. The first of the rest still shows whether it was right.
    checked: usize,
    /// The lookup's first guess, if it is not among the drafts.
    unused: Option<Guess>,
}

impl Sample {
    fn reach(&self) -> f64 {
        self.drafts.last().map_or(1.0, |draft| draft.reach)
    }

    fn tokens(&self) -> Vec<u32> {
        self.drafts.iter().map(|draft| draft.token).collect()
    }

    fn push(&mut self, token: u32, kind: Kind, odds: &Odds) {
        // No row follows a token that ends the sample.
        if self.selection.stops_at(token) {
            self.room = self.room.min(self.drafts.len());
        }
        if self.drafts.len() == self.room {
            return;
        }
        self.drafts.push(Draft { token, kind, reach: self.reach() * odds.of(kind) });
    }
}

/// The 4-bit copy of the weights.
enum Drafter {
    /// It may not be made.
    Never,
    /// With the seconds that it would have saved so far. It is made once those pay for making it.
    Wanted(f64),
    Made(Weights),
}

pub(crate) struct Speculator {
    mode: Speculation,
    max_rows: usize,
    vocab_size: u32,
    lookup: Lookup,
    costs: Costs,
    odds: Odds,
    copy: Drafter,
    /// Running means: the odds that the copy would have had with each token, and tokens for the time of a
    /// plain step.
    copy_odds: f64,
    speedup: f64,
}

impl Speculator {
    /// `None` where nothing is drafted. The copy must fit in `spare` bytes.
    pub fn new(
        model: &ModelConfig,
        weights: &Weights,
        config: &CpuConfig,
        threads: usize,
        spare: usize,
    ) -> Option<Self> {
        let (mode, max_rows) = (config.speculation, config.max_rows.min(LOGIT_ROWS));
        // A recurrent state cannot take back a rejected draft.
        if mode == Speculation::Off || max_rows < 2 || model.delta_net_layers().next().is_some() {
            return None;
        }
        // Without a kernel for its products, the copy would be slower than the weights.
        let is_fast = config.isa.has_nibbles() || mode != Speculation::Auto;
        let fits = is_fast && copy_bytes(weights) <= spare;
        let kv_size = if config.precision == Precision::Fast { 2 } else { 4 };
        Some(Self {
            mode,
            max_rows,
            vocab_size: model.vocab_size as u32,
            lookup: Lookup::default(),
            costs: Costs::new(model, weights, threads, kv_size),
            odds: Odds::new(config.precision),
            copy: if fits && mode != Speculation::Lookup {
                Drafter::Wanted(0.0)
            } else {
                Drafter::Never
            },
            copy_odds: 0.5,
            speedup: 1.0,
        })
    }

    /// More would leave no room for a draft each.
    pub fn max_samples(&self) -> usize {
        self.max_rows / 2
    }

    /// The weights are about to change or go. An update stays quick, and the copy is made again if it pays.
    pub fn drop_copy(&mut self) {
        if !matches!(self.copy, Drafter::Never) {
            self.copy = Drafter::Wanted(0.0);
        }
    }

    pub fn run<S: Simd>(
        &mut self,
        space: &mut Workspace<S>,
        weights: &Weights,
        plan: &StepPlan,
    ) -> StepOutput {
        plan.slot_inits.iter().for_each(|init| self.lookup.begin(init));
        let (start, load) = (Instant::now(), Load::of(plan));
        let output = if plan.steps > 1 {
            self.draft_and_check(space, weights, plan, load)
        } else {
            let output = step::run(space, weights, None, plan);
            self.costs.learn(load, start.elapsed().as_secs_f64());
            output
        };
        for (pick, tokens) in plan.picks.iter().zip(&output.picks) {
            tokens.iter().flatten().for_each(|own| self.lookup.push(pick.slot, own.token.id));
        }
        output
    }

    fn is_forced(&self) -> bool {
        matches!(self.mode, Speculation::Always | Speculation::AlwaysWrong)
    }

    /// The seconds that one more token is worth.
    fn token_seconds(&self, load: Load) -> f64 {
        if self.is_forced() {
            return f64::MAX;
        }
        self.costs.pass(load) / load.samples as f64 / self.speedup / CAUTION
    }

    /// The seconds that one more row costs, in a pass that has this many.
    fn row_seconds(&self, load: Load, rows: usize) -> f64 {
        self.costs.pass(load.with_rows(rows + 1)) - self.costs.pass(load.with_rows(rows))
    }

    fn draft_and_check<S: Simd>(
        &mut self,
        space: &mut Workspace<S>,
        weights: &Weights,
        plan: &StepPlan,
        load: Load,
    ) -> StepOutput {
        let most = (plan.steps - 1).min(self.max_rows / load.samples - 1);
        let has_room = self.row_seconds(load, load.rows) < self.token_seconds(load);
        let mut samples: Vec<_> = (plan.chunks.iter().zip(&plan.tokens))
            .map(|(chunk, last)| Sample {
                slot: chunk.slot,
                selection: space.cursor(chunk.slot).selection.clone(),
                last: last.expect("with one plan in flight, every token is known"),
                room: if has_room { most.min(space.cursor(chunk.slot).room() - 1) } else { 0 },
                drafts: Vec::new(),
                checked: 0,
                unused: None,
            })
            .collect();
        let start = Instant::now();
        let wanting = self.draft(space, weights, plan, load, &mut samples);
        self.choose_rows(load, &mut samples);

        let rows = |(chunk, sample): (usize, &Sample)| Rows {
            chunk,
            ahead: 0,
            tokens: [&[sample.last], &sample.tokens()[..sample.checked]].concat(),
        };
        let rows: Vec<_> = samples.iter().enumerate().map(rows).collect();
        let (mut output, checked, seconds) = pass::run(space, (weights, None), plan, &rows);
        output.routes = pass::routes_by_step(&output.routes, space.routes_per_row, &rows);
        output.drafts = samples.iter().map(|sample| sample.checked).collect();
        self.costs.learn(checked, seconds);
        self.learn(&samples, &output, start.elapsed().as_secs_f64() / self.costs.pass(load));
        self.consider_copy(space, weights, load, wanting);
        output
    }

    /// The share of its time that the copy would save in such a step.
    fn copy_saving(&self, load: Load) -> f64 {
        let seconds_a_token = |depth: usize| {
            let drafting = depth as f64 * self.costs.copy_pass(load);
            let checking = self.costs.pass(load.with_rows((1 + depth) * load.samples));
            let tokens: f64 = (0..=depth as i32).map(|place| self.copy_odds.powi(place)).sum();
            CAUTION * (drafting + checking) / tokens
        };
        1.0 - (1..=MAX_DRAFTS / 2).map(seconds_a_token).fold(f64::MAX, f64::min)
            / self.costs.pass(load)
    }

    /// `wanting` samples of the last step had no good lookup.
    fn consider_copy<S: Simd>(
        &mut self,
        space: &mut Workspace<S>,
        weights: &Weights,
        load: Load,
        wanting: usize,
    ) {
        let Drafter::Wanted(saved) = self.copy else { return };
        let share = wanting as f64 / load.samples as f64;
        let saved = (saved + share * self.copy_saving(load) * self.costs.pass(load)).max(0.0);
        self.copy = Drafter::Wanted(saved);
        if saved <= self.costs.making_copy() && self.mode != Speculation::Always {
            return;
        }
        // A trainer may have taken the memory that was spare at the start.
        let bytes = copy_bytes(weights);
        if !total_and_available().is_ok_and(|(_, available)| available / 2 > bytes) {
            self.copy = Drafter::Wanted(0.0);
            return;
        }
        tracing::debug!("making a 4-bit copy of {} MB, for drafts", bytes / 1_000_000);
        let (s, pool, arena) = (space.s, &mut space.pool, &mut Arena::default());
        let copy = weights.try_map(|matrix| matrix.coarse(s, pool, arena), |_| Ok(Vec::new()));
        self.copy = copy.map_or(Drafter::Never, Drafter::Made);
    }

    /// Returns how many samples had no good lookup.
    fn draft<S: Simd>(
        &mut self,
        space: &mut Workspace<S>,
        weights: &Weights,
        plan: &StepPlan,
        load: Load,
        samples: &mut [Sample],
    ) -> usize {
        let has_copy = matches!(self.copy, Drafter::Made(_)) && self.copy_saving(load) > 0.0;
        let uses_copy = has_copy || self.is_forced();
        let mut wanting = Vec::new();
        for (index, sample) in samples.iter_mut().enumerate().filter(|(_, sample)| sample.room > 0)
        {
            let room = sample.room;
            let first = self.look_up(sample);
            let likely: f64 = sample.drafts.iter().map(|draft| draft.reach).sum();
            if likely < GOOD_LOOKUP || self.mode == Speculation::AlwaysWrong {
                wanting.push(index);
                if uses_copy {
                    (sample.unused, sample.drafts, sample.room) = (first, Vec::new(), room);
                }
            }
        }
        if !uses_copy {
            return wanting.len();
        }
        let cursors: Vec<_> =
            wanting.iter().map(|&index| space.cursor(samples[index].slot).clone()).collect();
        self.run_copy(space, weights, plan, load, samples, wanting.clone());
        for (&index, cursor) in wanting.iter().zip(cursors) {
            let sample = &mut samples[index];
            *space.cursor(sample.slot) = cursor;
            if self.mode == Speculation::AlwaysWrong {
                sample
                    .drafts
                    .iter_mut()
                    .for_each(|draft| draft.token = (draft.token + 1) % self.vocab_size);
            } else if sample.drafts.len() < sample.room {
                self.look_up(sample);
            }
        }
        wanting.len()
    }

    /// Adds to the sample's drafts. Returns the first that it added.
    fn look_up(&self, sample: &mut Sample) -> Option<Guess> {
        let guesses =
            self.lookup.guess(sample.slot, &sample.tokens(), sample.room - sample.drafts.len());
        for &guess in &guesses {
            sample.push(guess.token, Kind::of_lookup(guess), &self.odds);
        }
        guesses.first().copied()
    }

    /// Has the copy draw with each sample's own random bits, and so moves the samples' cursors. It reads
    /// the real KV, and the check writes over what it stores. Lookups draft for it in turn.
    fn run_copy<S: Simd>(
        &mut self,
        space: &mut Workspace<S>,
        weights: &Weights,
        plan: &StepPlan,
        load: Load,
        samples: &mut [Sample],
        mut going: Vec<usize>,
    ) {
        loop {
            let rows = samples.iter().map(|sample| 1 + sample.drafts.len()).sum();
            let share =
                self.costs.copy_pass(Load { samples: going.len(), ..load }.with_rows(going.len()))
                    / going.len() as f64;
            let least = (share + self.row_seconds(load, rows)) / self.token_seconds(load);
            going.retain(|&index| {
                let sample = &samples[index];
                // The first pass was judged with all that may follow it.
                let pays = sample.drafts.is_empty() || sample.reach() * self.copy_odds > least;
                pays && sample.drafts.len() < sample.room
            });
            if going.is_empty() {
                return;
            }
            let rows = |&chunk: &usize| {
                let (sample, drafts) = (&samples[chunk], samples[chunk].tokens());
                let guesses = self.lookup.guess(
                    sample.slot,
                    &drafts,
                    COPY_LOOKUPS.min(sample.room - drafts.len() - 1),
                );
                let mut reach = 1.0;
                let likely = guesses.into_iter().take_while(|&guess| {
                    reach *= self.odds.of(Kind::of_lookup(guess));
                    reach > 0.4 || self.is_forced()
                });
                let last = drafts.last().copied().unwrap_or(sample.last);
                Rows {
                    chunk,
                    ahead: drafts.len(),
                    tokens: [last].into_iter().chain(likely.map(|guess| guess.token)).collect(),
                }
            };
            let rows: Vec<_> = going.iter().map(rows).collect();
            // The real weights show what would be wrong.
            let copy = match &self.copy {
                Drafter::Made(copy) if self.mode != Speculation::AlwaysWrong => Some(copy),
                _ => None,
            };
            let (output, own, seconds) = pass::run(space, (weights, copy), plan, &rows);
            self.costs.learn_of_copy(own, seconds);
            for (&index, tokens) in going.iter().zip(output.picks) {
                for token in tokens {
                    let sample = &mut samples[index];
                    match token {
                        Ok(Selected { token, .. }) => {
                            sample.push(token.id, Kind::of_copy(token.logprob), &self.odds)
                        }
                        Err(_) => sample.room = sample.drafts.len(),
                    }
                }
            }
        }
    }

    /// Gives rows to the likeliest drafts, while they pay.
    fn choose_rows(&self, load: Load, samples: &mut [Sample]) {
        for rows in load.rows.. {
            let next = |sample: &Sample| {
                sample.drafts.get(sample.checked).map_or(0.0, |draft| draft.reach)
            };
            let best =
                samples.iter_mut().max_by(|a, b| next(a).total_cmp(&next(b))).expect("a sample");
            if next(best) == 0.0
                || next(best) * self.token_seconds(load) <= self.row_seconds(load, rows)
            {
                return;
            }
            best.checked += 1;
        }
    }

    /// `time` is that of the whole step, over that of a plain one.
    fn learn(&mut self, samples: &[Sample], output: &StepOutput, time: f64) {
        self.odds.age();
        let mut count = 0;
        for (sample, tokens) in samples.iter().zip(&output.picks) {
            for (place, Selected { token, .. }) in tokens.iter().flatten().enumerate() {
                if let Some(draft) = sample.drafts.get(place) {
                    self.odds.learn(draft.kind, draft.token == token.id);
                }
                if let Some(guess) = sample.unused.filter(|_| place == 0) {
                    self.odds.learn(Kind::of_lookup(guess), guess.token == token.id);
                }
                self.copy_odds +=
                    PACE * (self.odds.of(Kind::of_copy(token.logprob)) - self.copy_odds);
                count += 1;
            }
        }
        // A mean of tokens over a mean of times, not a mean of their ratios.
        self.speedup +=
            PACE * (f64::from(count) / samples.len() as f64 - self.speedup * time.min(4.0));
        self.speedup = self.speedup.max(1.0);
    }
}

fn copy_bytes(weights: &Weights) -> usize {
    weights.linears().map(Matrix::coarse_bytes).sum()
}
