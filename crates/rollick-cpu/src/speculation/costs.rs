//! What a pass over the weights costs, learned from the passes so far.

use rollick_core::StepPlan;
use rollick_model::ModelConfig;

use crate::matrix::Matrix;
use crate::step::Weights;

/// Reading and arithmetic overlap in part, so their times add as this norm of the two.
const NORM: f64 = 2.5;
/// How far one pass moves an estimate towards itself.
const PACE: f64 = 0.15;
/// A pass that another program held up must not count for much.
const MAX_SURPRISE: f64 = 1.5;

/// A lone row has the registers to read four streams, so it takes this share of the time to read.
const LONE_ROW: f64 = 0.85;
/// The usual `copy_factor`: the copy unpacks its weights, and the rest of its pass is no quicker.
const COPY_FACTOR: f64 = 1.5;

/// The size of a pass.
#[derive(Clone, Copy)]
pub(super) struct Load {
    pub rows: usize,
    /// Those that need logits.
    pub picks: usize,
    /// The mean position of a row.
    pub context: usize,
    pub samples: usize,
}

impl Load {
    pub fn of(plan: &StepPlan) -> Self {
        let positions = plan
            .chunks
            .iter()
            .map(|chunk| (chunk.position + chunk.rows.len() / 2) * chunk.rows.len());
        let (rows, picks) = (plan.tokens.len(), plan.picks.len() + plan.scores.len());
        Self { rows, picks, context: positions.sum::<usize>() / rows, samples: plan.chunks.len() }
    }

    pub fn with_rows(self, rows: usize) -> Self {
        Self { rows, picks: rows, ..self }
    }
}

/// The bytes that every pass reads, and those of all the routed experts.
#[derive(Clone, Copy)]
struct Bytes(f64, f64);

impl Bytes {
    fn new(weights: &Weights, size: fn(&Matrix) -> usize) -> Self {
        let experts: usize = weights.routed_products().map(size).sum();
        Self((weights.products().map(size).sum::<usize>() - experts) as f64, experts as f64)
    }
}

pub(super) struct Costs {
    /// Of the weights, and of their 4-bit copy.
    bytes: [Bytes; 2],
    /// The share of the experts that one row uses.
    routed: f64,
    /// Multiply-adds: of a row, of its logits, and of each position that it sees.
    row: f64,
    head: f64,
    position: f64,
    position_bytes: f64,
    seconds_per_byte: f64,
    seconds_per_product: f64,
    /// How much longer a pass of the copy takes than its bytes and products say.
    copy_factor: f64,
}

impl Costs {
    pub fn new(model: &ModelConfig, weights: &Weights, threads: usize, kv_size: usize) -> Self {
        let layers = model.attention_layers().count();
        Self {
            bytes: [Matrix::bytes, Matrix::coarse_bytes].map(|size| Bytes::new(weights, size)),
            routed: model
                .routed_layers()
                .next()
                .map_or(0.0, |spec| spec.top_k as f64 / spec.count as f64),
            row: model.layer_parameters() as f64,
            head: (model.vocab_size * model.hidden_size) as f64,
            position: (2 * layers * model.q_size()) as f64,
            position_bytes: (2 * layers * model.kv_size() * kv_size) as f64,
            // A usual machine, until the first passes say more.
            seconds_per_byte: 1.0 / 30e9,
            seconds_per_product: 1.0 / (50e9 * threads as f64),
            copy_factor: COPY_FACTOR,
        }
    }

    /// Seconds of reading, and of arithmetic.
    fn parts(&self, Bytes(fixed, experts): Bytes, load: Load) -> [f64; 2] {
        let [rows, picks, context, samples] =
            [load.rows, load.picks, load.context, load.samples].map(|n| n as f64);
        let used = 1.0 - (1.0 - self.routed).powf(rows);
        let bytes = fixed + used * experts + samples * context * self.position_bytes;
        let products = rows * (self.row + context * self.position) + picks * self.head;
        let share = if load.rows == 1 { LONE_ROW } else { 1.0 };
        [share * bytes * self.seconds_per_byte, products * self.seconds_per_product]
    }

    /// Seconds.
    pub fn pass(&self, load: Load) -> f64 {
        overlapped(self.parts(self.bytes[0], load))
    }

    pub fn copy_pass(&self, load: Load) -> f64 {
        self.copy_factor * overlapped(self.parts(self.bytes[1], load))
    }

    /// Making the copy reads all of the weights and does some work for each.
    pub fn making_copy(&self) -> f64 {
        let Bytes(fixed, experts) = self.bytes[0];
        8.0 * (fixed + experts) * self.seconds_per_byte
    }

    /// Each rate takes the blame by its part in the estimate.
    pub fn learn(&mut self, load: Load, seconds: f64) {
        let (parts, expected) = (self.parts(self.bytes[0], load), self.pass(load));
        let rates = [&mut self.seconds_per_byte, &mut self.seconds_per_product];
        for (rate, part) in rates.into_iter().zip(parts) {
            *rate *= correction(seconds / expected).powf((part / expected).powf(NORM));
        }
        // So that a copy which seemed slow for a while is tried again.
        self.copy_factor += 0.001 * (COPY_FACTOR - self.copy_factor);
    }

    pub fn learn_of_copy(&mut self, load: Load, seconds: f64) {
        self.copy_factor *= correction(seconds / self.copy_pass(load));
    }
}

fn overlapped([a, b]: [f64; 2]) -> f64 {
    (a.powf(NORM) + b.powf(NORM)).powf(NORM.recip())
}

fn correction(ratio: f64) -> f64 {
    ratio.clamp(MAX_SURPRISE.recip(), MAX_SURPRISE).powf(PACE)
}
