//! The contract between the scheduler and a back end.

use std::ops::Range;
use std::sync::Arc;

use crate::{Adapter, BLOCK_SIZE, BlockId, Guide, KvStore, Noise, Report, Selected, Selection};

/// The most tokens that are drafted for a sample at a time.
pub const MAX_DRAFTS: usize = 8;

/// The place, below `max_num_seqs`, where an executor keeps a running sample's selector state.
pub type Slot = usize;

/// Runs plans, in the order of their submission.
pub trait Executor {
    fn capacity(&self) -> Capacity;

    /// Names the arithmetic. Executors with the same name give the same bits.
    fn numerics(&self) -> String;

    /// The hardware in use, in words.
    fn describe(&self) -> String;

    /// Starts a plan. At most [`Capacity::max_in_flight`] are uncollected at a time.
    fn submit(&mut self, plan: &StepPlan) -> Result<(), ExecutorError>;

    /// Waits for the oldest uncollected plan.
    fn collect(&mut self) -> Result<StepOutput, ExecutorError>;

    /// Serves until the executor sleeps or is dropped.
    fn kv_store(&self) -> Arc<dyn KvStore>;
}

/// A failure after which an executor cannot go on.
pub type ExecutorError = Box<dyn std::error::Error + Send + Sync>;

/// What an executor can hold and run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub kv_blocks: usize,
    /// Above 1, the next plan is made while one runs.
    pub max_in_flight: usize,
    /// The most [`StepPlan::steps`] may be.
    pub decode_steps: usize,
    /// Above zero, the executor speculates: it gives a plan of several steps as many as it can check in
    /// one pass, and such a plan has at most this many samples. It then has one plan in flight.
    pub drafted_samples: usize,
    /// The blocks that one sample's recurrent state takes. Zero if the model has none.
    pub state_blocks: usize,
    /// The expert ids that [`StepOutput::routes`] has for each row. Zero if they are not recorded.
    pub routes_per_row: usize,
}

impl Capacity {
    /// One plan of one step at a time, for a model with neither state nor routes.
    pub fn plain(kv_blocks: usize) -> Self {
        Self {
            kv_blocks,
            max_in_flight: 1,
            decode_steps: 1,
            drafted_samples: 0,
            state_blocks: 0,
            routes_per_row: 0,
        }
    }

    /// The blocks that a lone sample may need beside its own KV: its state, the snapshot that it
    /// starts from with that one's partial block, and the snapshot that it leaves.
    pub fn reserved_blocks(&self) -> usize {
        if self.state_blocks == 0 { 0 } else { 3 * self.state_blocks + 1 }
    }

    /// The most tokens of one sample.
    pub fn max_context(&self) -> usize {
        self.kv_blocks.saturating_sub(self.reserved_blocks()) * BLOCK_SIZE
    }
}

/// What a device can do at best.
#[derive(Clone, Copy, Debug)]
pub struct Ceilings {
    /// Operations a second, from registers. A multiply-add is two.
    pub flops: f64,
    /// Bytes read from memory a second.
    pub bandwidth: f64,
}

/// One launch of the model. A row is one token of one sequence.
///
/// Each layer must store the KV of all rows before any row attends: a chunk may read blocks that
/// another chunk of the same plan writes.
#[derive(Clone, Debug, Default)]
pub struct StepPlan {
    /// Done first. No block is both a source and a destination.
    pub copies: Vec<BlockCopy>,
    pub slot_inits: Vec<SlotInit>,
    pub chunks: Vec<Chunk>,
    /// Each row's token. `None` is the one last picked in the chunk's slot, not yet collected.
    pub tokens: Vec<Option<u32>>,
    /// The block tables and state blocks of all chunks, end to end.
    pub blocks: Vec<BlockId>,
    /// Ascending by row, like the scores.
    pub picks: Vec<Pick>,
    pub scores: Vec<Score>,
    /// Above 1, every chunk is one row with a pick, and each picked token is fed back this many
    /// times in all.
    ///
    /// A slot is over once it has picked a stop id, reached `max_tokens` or met non-finite logits.
    /// From then on, in this plan and later ones, its rows write no KV and return no token.
    ///
    /// A guide runs on the host. So a plan that picks for a guided slot has several steps only for
    /// drafts, and no plan follows it until it is collected.
    pub steps: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockCopy {
    pub from: BlockId,
    pub to: BlockId,
}

/// Gives a slot to a new or resumed sample.
#[derive(Clone, Debug)]
pub struct SlotInit {
    pub slot: Slot,
    pub selection: Arc<Selection>,
    pub seed: u64,
    /// Equal for samples of one prompt that may share its KV.
    pub group: u64,
    pub prompt: Arc<[u32]>,
    /// What the sample had generated when it was preempted.
    pub output: Vec<u32>,
}

impl SlotInit {
    pub fn noise(&self) -> Noise {
        Noise::new(self.seed, self.prompt.iter().chain(&self.output).copied())
    }

    /// The sample's own guide, if its request has one.
    pub fn guide(&self) -> Option<Box<dyn Guide>> {
        let mut guide = self.selection.guide.as_ref()?.start();
        self.output.iter().for_each(|&id| guide.advance(id));
        Some(guide)
    }
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug)]
pub struct Chunk {
    pub slot: Slot,
    /// The absolute position of the first row.
    pub position: usize,
    pub rows: Range<usize>,
    /// Its block table in [`StepPlan::blocks`].
    pub blocks: Range<usize>,
    /// The blocks of its recurrent state, also in [`StepPlan::blocks`]. They hold the state before
    /// `position`, and get the one after the last row. At position 0, the executor clears them.
    pub state: Range<usize>,
    pub adapter: Option<Adapter>,
}

/// A row whose logits give a slot its next token.
#[derive(Clone, Copy, Debug)]
pub struct Pick {
    pub row: usize,
    pub slot: Slot,
}

/// A row whose logits give the logprob of a known token.
#[derive(Clone, Debug)]
pub struct Score {
    pub row: usize,
    pub target: u32,
    /// What the logits are multiplied by.
    pub scale: f32,
    pub report: Report,
}

/// Why a row gave no token. It fails the row's request, and no other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SampleError {
    /// The logits held a NaN or an infinity.
    NonFinite,
    /// A guide could not go on, for this reason.
    DeadEnd(String),
}

/// The results of a plan, in the order of its picks and scores.
#[derive(Clone, Debug, Default)]
pub struct StepOutput {
    /// Zero to [`StepPlan::steps`] tokens for each pick.
    pub picks: Vec<Vec<Result<Selected, SampleError>>>,
    pub scores: Vec<Result<Selected, SampleError>>,
    /// If the executor speculates, how many tokens it drafted for each pick. All but the last of a
    /// pick's tokens were drafts.
    pub drafts: Vec<usize>,
    /// The experts of each row of each step, [`Capacity::routes_per_row`] at a time.
    pub routes: Vec<u16>,
    /// The steps were replays of a captured graph.
    pub graphed: bool,
}
