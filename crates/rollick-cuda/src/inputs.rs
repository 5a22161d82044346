//! A plan as the kernels read it, and their records as the scheduler reads them.

use std::sync::Arc;

use rollick_core::{Logprob, NonFinite, Selection, StepOutput, StepPlan, Token};
use rollick_model::ModelConfig;

use crate::layout::{Output, QueryTile, Record, Row};

pub(crate) const QUERIES_PER_TILE: usize = 16;

pub(crate) fn record_words(top_logprobs: u32, mask: bool, vocab_size: usize) -> usize {
    Record::WORDS + 2 * top_logprobs as usize + if mask { vocab_size.div_ceil(32) } else { 0 }
}

/// All of a plan that shapes its launches. A graph serves every plan with the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub rows: usize,
    pub tiles: usize,
    pub outputs: usize,
}

impl Extent {
    pub fn decode(rows: usize, model: &ModelConfig) -> Self {
        let tiles = rows * (model.num_heads / model.num_kv_heads).div_ceil(QUERIES_PER_TILE);
        Self { rows, tiles, outputs: rows }
    }
}

#[derive(Default)]
pub(crate) struct Inputs {
    pub rows: Vec<Row>,
    pub tiles: Vec<QueryTile>,
    /// Picks, then scores.
    pub outputs: Vec<Output>,
    /// The size of all their records.
    pub record_words: usize,
}

impl Inputs {
    /// Adds padding rows up to `rows`, each with a padding output.
    pub fn new(
        plan: &StepPlan,
        rows: usize,
        model: &ModelConfig,
        selections: &[Option<Arc<Selection>>],
    ) -> Self {
        let mut inputs = Self::default();
        let group = model.num_heads / model.num_kv_heads;
        for chunk in &plan.chunks {
            inputs.add_tiles(chunk.rows.len(), group);
            inputs.rows.extend((chunk.position..).zip(chunk.rows.clone()).map(
                |(position, row)| Row {
                    slot: chunk.slot as i32,
                    token: plan.tokens[row].map_or(-1, |token| token as i32),
                    position: position as u32,
                    table: chunk.blocks.start as u32,
                    live: 0,
                },
            ));
        }
        for pick in &plan.picks {
            let selection = selections[pick.slot].as_ref().expect("the slot was initialized");
            let top_logprobs = selection.top_logprobs;
            let output = Output {
                row: pick.row as u32,
                kind: Output::PICK,
                top_logprobs,
                ..Output::default()
            };
            inputs.add_output(
                output,
                record_words(top_logprobs, selection.return_mask, model.vocab_size),
                plan.steps,
            );
        }
        for &rollick_core::Score { row, target, top_logprobs } in &plan.scores {
            let output = Output {
                row: row as u32,
                kind: Output::SCORE,
                target,
                top_logprobs,
                ..Output::default()
            };
            inputs.add_output(output, record_words(top_logprobs, false, model.vocab_size), 1);
        }
        while inputs.rows.len() < rows {
            inputs.add_tiles(1, group);
            inputs.rows.push(Row { slot: -1, ..Row::default() });
            inputs.outputs.push(Output::default());
        }
        inputs
    }

    pub fn extent(&self) -> Extent {
        Extent { rows: self.rows.len(), tiles: self.tiles.len(), outputs: self.outputs.len() }
    }

    /// Covers the queries of the next `rows` rows, which are of one sequence.
    fn add_tiles(&mut self, rows: usize, group: usize) {
        let (start, end) = (self.rows.len() * group, (self.rows.len() + rows) * group);
        self.tiles.extend((start..end).step_by(QUERIES_PER_TILE).map(|first| QueryTile {
            first: first as u32,
            count: (end - first).min(QUERIES_PER_TILE) as u32,
        }));
    }

    fn add_output(&mut self, output: Output, words: usize, steps: usize) {
        self.outputs.push(Output {
            record: self.record_words as u32,
            record_words: words as u32,
            ..output
        });
        self.record_words += words * steps;
    }
}

/// Reads what `steps` steps wrote for these outputs.
pub(crate) fn read_records(outputs: &[Output], steps: usize, bytes: &[u8]) -> StepOutput {
    let mut results = StepOutput::default();
    for output in outputs.iter().filter(|output| output.record_words > 0) {
        let records = bytes[4 * output.record as usize..].chunks(4 * output.record_words as usize);
        let mut tokens = records.map_while(|record| read_record(record, output.top_logprobs));
        match output.kind {
            Output::PICK => results.picks.push(tokens.take(steps).collect()),
            _ => results.scores.push(tokens.next().expect("a scored row is live")),
        }
    }
    results
}

fn read_record(bytes: &[u8], top_logprobs: u32) -> Option<Result<Token, NonFinite>> {
    let (head, lists) = bytes.split_at(size_of::<Record>());
    let Record { status, id, logprob, rank, listed } = bytemuck::pod_read_unaligned(head);
    match status {
        Record::DONE => {}
        Record::NOT_FINITE => return Some(Err(NonFinite)),
        _ => return None,
    }
    let (top, bits) = lists.as_chunks().0.split_at(2 * top_logprobs as usize);
    let entry = |&[id, logprob]: &[[u8; 4]; 2]| Logprob {
        id: u32::from_le_bytes(id),
        logprob: f32::from_le_bytes(logprob),
    };
    let top = top.as_chunks().0[..listed as usize].iter().map(entry).collect();
    let mut mask = Vec::new();
    for (first, word) in (0..).step_by(32).zip(bits.iter().copied().map(u32::from_le_bytes)) {
        mask.extend(
            (0..32 - word.leading_zeros())
                .filter(|bit| word >> bit & 1 == 1)
                .map(|bit| first + bit),
        );
    }
    Some(Ok(Token { id, logprob, rank, top, mask }))
}
