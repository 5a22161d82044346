//! A plan as the kernels read it.

use std::sync::Arc;

use rollick_core::{Adapter, Report, Selection, StepPlan};
use rollick_model::ModelConfig;

use crate::CudaError;
use crate::buffers::PlanBuffers;
use crate::gpu::Gpu;
use crate::guides::Guides;
use crate::layout::{LogitRow, NONE, Row, Span};
use crate::records::record_words;
use crate::tasks::{Run, Tasks};

/// All of a plan that shapes its launches. A graph serves every plan with the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub rows: usize,
    pub chunks: usize,
    pub outputs: usize,
    pub decode_rows: usize,
    /// An upper bound will do.
    pub decode_tasks: usize,
    pub prefill_tasks: usize,
    pub has_adapters: bool,
}

impl Extent {
    /// Of a step in which every row picks a token, from a context of at most `segments`.
    pub fn decode(rows: usize, segments: usize, has_adapters: bool) -> Self {
        Self {
            rows,
            chunks: rows,
            outputs: rows,
            decode_rows: rows,
            decode_tasks: rows * segments,
            prefill_tasks: 0,
            has_adapters,
        }
    }
}

/// A plan, and the way in which it is to run.
pub(crate) struct Job<'a> {
    pub plan: &'a StepPlan,
    /// Empty, or for each chunk the drafts that follow its one row. The plan then takes one step.
    pub drafts: &'a [Vec<u32>],
    /// The rows, with the drafts and any padding.
    pub rows: usize,
    pub selections: &'a [Option<Arc<Selection>>],
    pub guides: &'a Guides,
}

pub(crate) struct Inputs {
    rows: Vec<Row>,
    chunks: Vec<Span>,
    pub tasks: Tasks,
    /// Picks, then scores.
    pub outputs: Vec<LogitRow>,
    /// Their masks and chosen ids.
    lists: Vec<u32>,
    /// The size of all their records.
    pub record_words: usize,
    /// Those that rows name.
    pub adapters: Vec<Adapter>,
    pub steps: usize,
}

impl Inputs {
    /// `partials` is how many segments of rows can have a result.
    pub fn new(job: &Job, partials: usize, model: &ModelConfig) -> Self {
        let Job { plan, drafts, .. } = *job;
        let steps = if drafts.is_empty() { plan.steps } else { 1 };
        let (mut rows, mut runs, mut adapters) = (Vec::new(), Vec::new(), Vec::new());
        for (index, chunk) in plan.chunks.iter().enumerate() {
            let adapter = chunk.adapter.as_ref().map_or(NONE, |own| {
                let place = adapters.iter().position(|other| other == own);
                place.unwrap_or_else(|| {
                    adapters.push(own.clone());
                    adapters.len() - 1
                }) as u32
            });
            let drafted = drafts.get(index).into_iter().flatten().copied().map(Some);
            let tokens = plan.tokens[chunk.rows.clone()].iter().copied().chain(drafted);
            let first = rows.len();
            rows.extend(tokens.zip(0..).map(|(token, earlier)| Row {
                slot: chunk.slot as i32,
                token: token.map_or(-1, |token| token as i32),
                position: chunk.position as u32 + earlier,
                table: chunk.blocks.start as u32,
                state: chunk.state.start as u32,
                earlier,
                adapter,
                ..Row::default()
            }));
            let table = &plan.blocks[chunk.blocks.clone()];
            runs.push(Run { rows: first..rows.len(), position: chunk.position, table });
        }

        let span = |first: usize, count: usize| Span { first: first as u32, count: count as u32 };
        let padding = rows.len()..job.rows;
        let chunks = runs.iter().map(|run| span(run.rows.start, run.rows.len()));
        // Only DeltaNet reads these, and a model with it has no drafts: a graph's rows are its chunks.
        let chunks = chunks.chain(padding.clone().map(|row| span(row, 1))).collect();
        rows.resize(job.rows, Row { slot: -1, ..Row::default() });
        let tasks = Tasks::new(&runs, &mut rows, steps, partials, model);
        let (outputs, lists) = Default::default();
        let mut inputs =
            Self { rows, chunks, tasks, outputs, lists, record_words: 0, adapters, steps };
        inputs.add_outputs(job, &runs, model.vocab_size);
        inputs.outputs.extend(padding.map(|_| LogitRow::default()));
        inputs
    }

    fn add_outputs(&mut self, job: &Job, runs: &[Run], vocab_size: usize) {
        let mut add = |output: LogitRow, report: &Report, bits: Option<&[u32]>, has_mask| {
            let Report { top_logprobs, entropy, ref token_ids } = *report;
            let words = record_words(top_logprobs, token_ids.len(), has_mask, vocab_size);
            self.outputs.push(LogitRow {
                top_logprobs,
                record: self.record_words as u32,
                record_words: words as u32,
                token_ids: self.lists.len() as u32,
                token_id_count: token_ids.len() as u32,
                allowed: bits.map_or(NONE, |_| (self.lists.len() + token_ids.len()) as u32),
                wants_entropy: entropy.into(),
                ..output
            });
            self.lists.extend(token_ids.iter().chain(bits.unwrap_or_default()));
            self.record_words += words * self.steps;
        };
        for (index, pick) in job.plan.picks.iter().enumerate() {
            let selection = job.selections[pick.slot].as_ref().expect("the slot was initialized");
            let rows = if job.drafts.is_empty() {
                pick.row..pick.row + 1
            } else {
                runs[index].rows.clone()
            };
            let output =
                LogitRow { kind: LogitRow::PICK, chain: rows.len() as u32, ..LogitRow::default() };
            for (row, depth) in rows.zip(0..) {
                let (output, bits) =
                    (LogitRow { row: row as u32, depth, ..output }, job.guides.bits(index, depth));
                add(output, &selection.report, bits, selection.return_mask);
            }
        }
        for score in &job.plan.scores {
            let (row, kind, target, scale) =
                (score.row as u32, LogitRow::SCORE, score.target, score.scale);
            add(
                LogitRow { row, kind, target, scale, ..LogitRow::default() },
                &score.report,
                None,
                false,
            );
        }
    }

    pub fn extent(&self) -> Extent {
        Extent {
            rows: self.rows.len(),
            chunks: self.chunks.len(),
            outputs: self.outputs.len(),
            decode_rows: self.tasks.decode_rows,
            decode_tasks: self.tasks.decode.len() - 1,
            prefill_tasks: self.tasks.prefill.len() - 1,
            has_adapters: !self.adapters.is_empty(),
        }
    }

    /// Where the device records the experts of each row of each of the plan's steps. A draft counts as
    /// a later step of its sample.
    pub fn routed_rows(&self, job: &Job) -> Vec<usize> {
        let row = |step: usize, row: usize| match job.drafts.get(row) {
            Some(drafts) => self.chunks[row].first as usize + step.min(drafts.len()),
            None => step * job.rows + row,
        };
        let rows = job.plan.tokens.len();
        (0..job.plan.steps * rows).map(|index| row(index / rows, index % rows)).collect()
    }

    pub fn upload(&self, gpu: &mut dyn Gpu, to: &PlanBuffers) -> Result<(), CudaError> {
        use bytemuck::cast_slice as bytes;
        let output_rows: Vec<_> = self.outputs.iter().map(|output| output.row).collect();
        let uploads = [
            (to.rows, bytes(&self.rows)),
            (to.chunks, bytes(&self.chunks)),
            (to.outputs, bytes(&self.outputs)),
            (to.output_rows, bytes(&output_rows)),
            (to.lists, bytes(&self.lists)),
            (to.decode_tasks, bytes(&self.tasks.decode)),
            (to.prefill_tasks, bytes(&self.tasks.prefill)),
            (to.members, bytes(&self.tasks.members)),
        ];
        uploads.into_iter().try_for_each(|(to, bytes)| gpu.upload(to, bytes))
    }
}
