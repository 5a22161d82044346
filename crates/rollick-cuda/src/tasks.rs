//! Cuts a plan's attention into the tasks of kernels/attention.cu.

use std::collections::HashMap;
use std::ops::Range;

use rollick_core::{BLOCK_SIZE, BlockId};
use rollick_model::ModelConfig;

use crate::layout::{Row, Task};

/// The tokens of a segment.
pub(crate) const SEGMENT: usize = 256;
/// A chunk of so few rows would leave the GPU idle, so each of its segments gets a block.
const MAX_DECODE_ROWS: usize = 16;
const DECODE_QUERIES: usize = 64;

/// Consecutive rows of one sequence.
pub(crate) struct Run<'a> {
    pub rows: Range<usize>,
    pub position: usize,
    pub table: &'a [BlockId],
}

/// Each list of tasks starts with their count.
pub(crate) struct Tasks {
    pub decode: Vec<Task>,
    pub prefill: Vec<Task>,
    /// The first `decode_rows` are the rows whose segments need merging, each once.
    pub members: Vec<u32>,
    pub decode_rows: usize,
}

impl Tasks {
    /// For runs that go on for `steps` steps. It gives rows their places among the `partials`
    /// results of segments. A run that finds no room there is done as a prefill is. Rows past the
    /// runs are padding.
    pub fn new(
        runs: &[Run],
        rows: &mut [Row],
        steps: usize,
        partials: usize,
        model: &ModelConfig,
    ) -> Self {
        let header = vec![Task::default()];
        let mut tasks =
            Self { decode: header.clone(), prefill: header, members: Vec::new(), decode_rows: 0 };
        let group = model.num_heads / model.num_kv_heads;
        let mut by_position: Vec<_> = runs.iter().collect();
        by_position.sort_by_key(|run| run.position);

        let (mut short, mut long, mut used) = (Vec::new(), Vec::new(), 0);
        for run in by_position {
            let end = (run.position + run.rows.len() + steps - 1).min(run.table.len() * BLOCK_SIZE);
            let segments = end.div_ceil(SEGMENT);
            if run.rows.len() > MAX_DECODE_ROWS || used + run.rows.len() * segments > partials {
                long.push(run);
                continue;
            }
            for row in &mut rows[run.rows.clone()] {
                row.partials = used as u32;
                used += segments;
            }
            short.push((run, segments, tasks.enlist([run], group)));
        }
        tasks.members.extend(runs.last().map_or(0, |run| run.rows.end as u32)..rows.len() as u32);
        tasks.decode_rows = tasks.members.len();

        // A segment that lies wholly before a run is read once for all the runs that have its blocks.
        let (mut shared, mut places) = (Vec::new(), HashMap::new());
        for (run, _, _) in &short {
            let whole = run.table.chunks(SEGMENT / BLOCK_SIZE).take(run.position / SEGMENT);
            for key @ (segment, _) in whole.enumerate() {
                let place = *places.entry(key).or_insert_with(|| {
                    shared.push((segment, Vec::new()));
                    shared.len() - 1
                });
                shared[place].1.push(*run);
            }
        }
        for (segment, runs) in shared {
            let queries = tasks.enlist(runs, group);
            tasks.decode.extend(cut(queries, DECODE_QUERIES, segment));
        }
        for (run, segments, queries) in short {
            let own = run.position / SEGMENT..segments;
            tasks.decode.extend(own.flat_map(|index| cut(queries.clone(), DECODE_QUERIES, index)));
        }

        // The longest tasks start first.
        let size = if model.head_dim > 128 { 64 } else { 128 };
        for run in long.into_iter().rev() {
            let queries = tasks.enlist([run], group);
            tasks.prefill.extend(cut(queries, size, 0).rev());
        }
        for list in [&mut tasks.decode, &mut tasks.prefill] {
            list[0].count = list.len() as u32 - 1;
        }
        tasks
    }

    /// Adds the runs' rows to the members, and returns the numbers of their queries.
    fn enlist<'a>(
        &mut self,
        runs: impl IntoIterator<Item = &'a Run<'a>>,
        group: usize,
    ) -> Range<usize> {
        let start = self.members.len();
        let rows = runs.into_iter().flat_map(|run| run.rows.clone());
        self.members.extend(rows.map(|row| row as u32));
        start * group..self.members.len() * group
    }
}

fn cut(
    queries: Range<usize>,
    size: usize,
    segment: usize,
) -> impl DoubleEndedIterator<Item = Task> {
    queries.clone().step_by(size).map(move |first| Task {
        first: first as u32,
        count: (queries.end - first).min(size) as u32,
        segment: segment as u32,
    })
}
