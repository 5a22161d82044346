//! Times each kernel of a step. Its calls in all layers replay as one graph, so that no call finds
//! its weights in the L2 cache.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use rollick_core::{
    Executor, ExecutorError, Finish, Hold, Limits, Request, RequestId, SampleError, SampleId,
    SamplingParams, Scheduler, SchedulerConfig, Selected, Sink, StepPlan,
};
use rollick_model::{Decoder, Linear, ModelConfig, Vector};
use serde::Serialize;

use super::Variant;
use super::watched::Watched;
use crate::executor::CudaExecutor;
use crate::gpu::{Call, DevicePtr, Gpu};
use crate::{Cuda, CudaConfig, CudaError, KvSize};

const MAX_ROWS: usize = 4096;
/// So that the first samples still run when the last prompt is done.
const NEW_TOKENS: usize = 64;
/// Long enough for the host's clock.
const LEAST_SECONDS: f64 = 0.005;
/// Each replay of the selector writes the next record, and the buffer has room for far more.
const MAX_REPLAYS: u32 = 64;
const READINGS: usize = 3;
/// It moves the rows on to their next position, so no other kernel may run after it.
const SELECTOR: &str = "select_tokens";

/// A step of `prompts` requests for `n` samples each.
#[derive(Clone, Copy, Debug, serde::Deserialize, Serialize)]
pub struct TimedStep {
    pub prompts: usize,
    pub prompt_tokens: usize,
    pub n: usize,
    /// The first step. Otherwise it is the first in which all samples decode.
    pub prefill: bool,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct KernelTime {
    #[serde(flatten)]
    pub variant: Variant,
    /// In one step, as are the seconds.
    pub launches: usize,
    pub seconds: f64,
    /// Of one launch.
    pub blocks: u32,
}

/// While this is `Some`, calls go here and do not run.
type Recorded = Rc<RefCell<Option<Vec<Call>>>>;

impl Cuda {
    /// For each step, its kernels in the order of their first launch.
    pub fn time_kernels(
        self,
        model: &ModelConfig,
        weights: &Decoder<Linear, Vector>,
        steps: &[TimedStep],
    ) -> Result<Vec<Vec<KernelTime>>, ExecutorError> {
        let most = |size: fn(&TimedStep) -> usize| steps.iter().map(size).fold(1, usize::max);
        let config = CudaConfig {
            max_num_seqs: most(|step| step.prompts * step.n),
            max_model_len: most(|step| step.prompt_tokens) + NEW_TOKENS,
            max_rows: MAX_ROWS,
            kv_size: KvSize::Default,
            decode_steps: 1,
            graphs: true,
            threads: std::thread::available_parallelism().map_or(1, usize::from),
            record_routes: false,
            max_lora_rank: None,
            min_draft_match: None,
        };
        let recorded = Recorded::default();
        let shared = recorded.clone();
        let mut gpu = Watched::new(self.gpu, move |calls: &[Call]| {
            Ok(shared
                .borrow_mut()
                .as_mut()
                .map(|recorded| recorded.extend_from_slice(calls))
                .is_none())
        });
        let word = gpu.alloc(4)?;
        let mut executor = CudaExecutor::new(Box::new(gpu), model, weights, &config)?;
        let limits = Limits {
            vocab_size: model.vocab_size,
            max_model_len: config.max_model_len,
            eos_token_ids: Vec::new(),
        };
        let time_step = |step: &TimedStep| {
            let plan = run_up_to(*step, &mut executor, &limits)?;
            recorded.replace(Some(Vec::new()));
            executor.submit(&plan)?;
            executor.collect()?;
            let calls = recorded.take().expect("it was just set");
            Ok(time_calls(&mut *executor.gpu, &calls, word)?)
        };
        steps.iter().map(time_step).collect()
    }
}

/// Runs the plans before `step`, so that its KV and routing are real, and returns its own.
fn run_up_to(
    step: TimedStep,
    executor: &mut CudaExecutor,
    limits: &Limits,
) -> Result<StepPlan, ExecutorError> {
    let samples = step.prompts * step.n;
    let mut scheduler = Scheduler::new(SchedulerConfig {
        max_num_seqs: samples.max(1),
        max_num_batched_tokens: MAX_ROWS,
        max_idle_blocks: 0,
        capacity: executor.capacity(),
    });
    for arrival in 0..step.prompts as u64 {
        let token = |_| fastrand::u32(..limits.vocab_size as u32);
        let (n, max_tokens) = (step.n as u32, Some(NEW_TOKENS as u32));
        let params = SamplingParams { n, max_tokens, top_p: 0.95, ..SamplingParams::default() };
        let request = Request::new((0..step.prompt_tokens).map(token).collect(), params);
        let request = Arc::new(request.validate(limits, arrival)?);
        scheduler.add(RequestId { priority: 0, arrival }, &request);
    }
    while let Some(plan) = scheduler.schedule(&mut Discard) {
        let is_there = match step.prefill {
            // A hybrid stops for a snapshot before each prompt's last token.
            true => plan.tokens.len() + step.prompts >= step.prompts * step.prompt_tokens,
            false => plan.tokens.len() == samples && plan.picks.len() == samples,
        };
        if is_there {
            return Ok(plan);
        }
        executor.submit(&plan)?;
        scheduler.update(executor.collect()?, &mut Discard);
    }
    Err(format!("{step:?} does not fit in one step").into())
}

fn time_calls(
    gpu: &mut dyn Gpu,
    calls: &[Call],
    word: DevicePtr,
) -> Result<Vec<KernelTime>, CudaError> {
    let mut groups: Vec<(Variant, Vec<Call>)> = Vec::new();
    for call in calls {
        // Each kernel then has its inputs.
        if call.launch.kernel != SELECTOR {
            gpu.launch(&call.launch, &call.params)?;
        }
        let variant = Variant::of(call);
        match groups.iter_mut().find(|(other, _)| *other == variant) {
            Some((_, group)) => group.push(call.clone()),
            None => groups.push((variant, vec![call.clone()])),
        }
    }
    groups.sort_by_key(|(variant, _)| variant.kernel == SELECTOR);
    let time = |(variant, calls): (Variant, Vec<Call>)| {
        let (launches, blocks) = (calls.len(), calls[0].launch.grid.iter().product());
        Ok(KernelTime { variant, launches, blocks, seconds: least_seconds(gpu, &calls, word)? })
    };
    groups.into_iter().map(time).collect()
}

/// Reading `word` waits for the GPU.
fn least_seconds(gpu: &mut dyn Gpu, calls: &[Call], word: DevicePtr) -> Result<f64, CudaError> {
    let graph = gpu.graph(calls)?;
    gpu.read(word, 4)?;
    let (mut least, mut replays, mut readings) = (f64::INFINITY, 1, 0);
    while readings < READINGS {
        let start = Instant::now();
        (0..replays).try_for_each(|_| gpu.replay(graph))?;
        gpu.read(word, 4)?;
        let seconds = start.elapsed().as_secs_f64();
        least = least.min(seconds / f64::from(replays));
        if seconds < LEAST_SECONDS && replays < MAX_REPLAYS { replays *= 2 } else { readings += 1 }
    }
    Ok(least)
}

struct Discard;

impl Sink for Discard {
    fn prompt_token(&mut self, _: RequestId, _: Selected) {}
    fn unscore(&mut self, _: RequestId) {}
    fn import(&mut self, _: RequestId, _: Option<Hold>) {}
    fn export(&mut self, _: RequestId, _: Hold) {}
    fn token(&mut self, _: SampleId, _: Selected) -> Option<Finish> {
        None
    }
    fn finish(&mut self, _: SampleId, _: Result<Finish, SampleError>, _: usize) {}
}
