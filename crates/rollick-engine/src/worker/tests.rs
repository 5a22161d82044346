//! Every sequence of up to four control calls, on a real worker, against the manual's tables.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, mpsc};

use rollick_core::{
    BlockId, Capacity, Executor, ExecutorError, FinishReason, KvLayout, KvStore, Limits, Request,
    RequestId, SamplingParams, StepOutput, StepPlan, Token,
};
use rollick_model::testing::TinyModel;
use rollick_model::{DType, Decoder, Linear, Model, ModelExecutor, Vector, Weights};
use serde_json::json;

use super::Worker;
use crate::board::SharedBoard;
use crate::budget::Budget;
use crate::command::{Command, Operation};
use crate::results::{Delivery, Gather, Open};
use crate::{EngineError, Event, Handoff, PauseMode, PauseRules, Setup, SleepLevel, WakeTags};

const MANUAL: &str = include_str!("../../../../docs/training.md");
const LIMITS: Limits = Limits { vocab_size: 9, max_model_len: 32, eos_token_ids: Vec::new() };

thread_local!(static STEPS: Cell<usize> = const { Cell::new(0) });

/// Counts its steps, and has two in flight, as a GPU does.
struct Counter {
    picks: VecDeque<usize>,
    awake: bool,
    has_weights: bool,
}

impl Executor for Counter {
    fn capacity(&self) -> Capacity {
        Capacity { max_in_flight: 2, ..Capacity::plain(16) }
    }
    fn numerics(&self) -> String {
        String::new()
    }
    fn describe(&self) -> String {
        String::new()
    }
    fn submit(&mut self, plan: &StepPlan) -> Result<(), ExecutorError> {
        assert!(self.awake && self.has_weights);
        STEPS.set(STEPS.get() + 1);
        self.picks.push_back(plan.picks.len());
        Ok(())
    }
    fn collect(&mut self) -> Result<StepOutput, ExecutorError> {
        let picks = vec![vec![Ok(Token::default().into())]; self.picks.pop_front().unwrap()];
        Ok(StepOutput { picks, ..Default::default() })
    }
    fn kv_store(&self) -> Arc<dyn KvStore> {
        Arc::new(NoKv)
    }
}

impl ModelExecutor for Counter {
    fn write_weights(&mut self, _: &Decoder<Linear, Vector>) -> Result<(), ExecutorError> {
        assert!(self.picks.is_empty());
        self.has_weights = true;
        Ok(())
    }
    fn sleep(&mut self, keep_weights: bool) -> Result<(), ExecutorError> {
        assert!(self.picks.is_empty());
        (self.awake, self.has_weights) = (false, self.has_weights && keep_weights);
        Ok(())
    }
    fn wake(&mut self) -> Result<(), ExecutorError> {
        self.awake = true;
        Ok(())
    }
}

struct NoKv;

impl KvStore for NoKv {
    fn layout(&self) -> KvLayout {
        unreachable!("nothing is transferred")
    }
    unsafe fn read(
        &self,
        _: usize,
        _: &[BlockId],
        _: usize,
        _: &mut [u8],
    ) -> Result<(), ExecutorError> {
        unreachable!("nothing is transferred")
    }
    unsafe fn write(&self, _: usize, _: &[BlockId], _: &[u8]) -> Result<(), ExecutorError> {
        unreachable!("nothing is transferred")
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Pause(PauseMode),
    Resume,
    Sleep(SleepLevel, PauseMode),
    Wake(WakeTags),
    Update,
    ClearCache,
}

fn every_call() -> Vec<Call> {
    let mut calls =
        vec![Call::Resume, Call::Update, Call::ClearCache, Call::Wake(WakeTags::MEMORY)];
    for mode in [PauseMode::Abort, PauseMode::Wait, PauseMode::Keep] {
        calls.push(Call::Pause(mode));
        calls.extend(
            [SleepLevel::Offload, SleepLevel::Discard].map(|level| Call::Sleep(level, mode)),
        );
    }
    let none = WakeTags::default();
    calls.extend(
        [WakeTags { weights: true, ..none }, WakeTags { kv_cache: true, ..none }].map(Call::Wake),
    );
    calls.push(Call::Wake(WakeTags { scheduling: true, ..none }));
    calls
}

/// What the tables say of an engine.
#[derive(Default)]
struct Expected<'a> {
    rows: &'a [Vec<&'static str>],
    rules: PauseRules,
    pause: Option<&'static str>,
    sleep: Option<&'static str>,
    woken: [bool; 2],
    weights_missing: bool,
}

impl Expected<'_> {
    fn row(&self, name: &str) -> &[&'static str] {
        self.rows.iter().find(|row| row[0] == name).expect(name)
    }

    fn state(&self) -> &[&'static str] {
        self.row(match (self.pause, self.sleep) {
            (_, Some("refusing")) => "a refusing sleep",
            (Some("refusing"), _) => "a refusing pause",
            (Some(_), _) | (_, Some(_)) => "a keeping pause or sleep",
            _ if self.weights_missing => "weights are missing",
            _ => "none of these",
        })
    }

    fn steps_run(&self) -> bool {
        self.state()[1] == "yes"
    }

    fn new_request(&self) -> &'static str {
        self.state()[2 + usize::from(self.rules != PauseRules::Refuse)]
    }

    /// Returns what becomes of the requests in progress.
    fn follow(&mut self, call: Call) -> &'static str {
        let lifts = call == Call::Pause(PauseMode::Wait) && self.pause == Some("keeping");
        self.pause = self.pause.filter(|_| !lifts);
        let steps_run = self.steps_run();
        let name = match call {
            Call::Pause(mode) => format!("pause `{mode:?}`"),
            Call::Sleep(level, mode) => {
                self.woken = [false; 2];
                self.weights_missing |= level == SleepLevel::Discard;
                format!("sleep `{mode:?}`")
            }
            Call::Wake(tags) => {
                self.woken = [self.woken[0] || tags.weights, self.woken[1] || tags.kv_cache];
                if self.sleep.is_some() && self.woken != [true; 2] {
                    return "";
                }
                self.pause =
                    self.pause.filter(|_| !tags.scheduling && self.rules != PauseRules::Vllm);
                "wake".into()
            }
            Call::Update => {
                self.weights_missing = false;
                "update".into()
            }
            Call::Resume => "resume".into(),
            Call::ClearCache => "cache reset".into(),
        };
        let [_, requests, pause, sleep] = *self.row(&name.to_lowercase()) else { panic!() };
        for (value, cell) in [(&mut self.pause, pause), (&mut self.sleep, sleep)] {
            *value = if cell.is_empty() { *value } else { (cell != "none").then_some(cell) };
        }
        if requests == "finish" && !steps_run { "stop" } else { requests }
    }
}

type Answer<T> = flume::Receiver<Result<T, EngineError>>;

struct Rig {
    worker: Worker,
    weights: Arc<Mutex<Option<Weights>>>,
    arrivals: u64,
}

impl Rig {
    fn new(rules: PauseRules) -> Self {
        let dir = tempfile::tempdir().unwrap();
        TinyModel::create(dir.path(), DType::F32, 0, json!({"num_hidden_layers": 1}));
        let Model { schema, weights } = Model::open(dir.path()).unwrap();
        let setup = Setup {
            executor: Box::new(Counter { picks: VecDeque::new(), awake: true, has_weights: true }),
            tokenizer: None,
            adapters: None,
            model: String::new(),
            folder: dir.path().into(),
            schema: Arc::new(schema),
            digests: weights.digests.clone(),
            dtype: DType::F32,
            weight_version: String::new(),
            limits: LIMITS,
            max_num_seqs: 8,
            max_num_batched_tokens: 8,
            max_idle_blocks: 0,
        };
        let mut worker = Worker::new(setup, mpsc::channel().0, SharedBoard::default());
        worker.take(Command::Follow(rules));
        Self { worker, weights: Arc::new(Mutex::new(Some(weights))), arrivals: 0 }
    }

    /// It outlasts the turns that a test gives between its calls.
    fn submit(&mut self) -> Answer<Event> {
        let params = SamplingParams { max_tokens: Some(16), ..Default::default() };
        let request = Arc::new(Request::new(vec![1], params).validate(&LIMITS, 0).unwrap());
        let (reply, answer) = flume::bounded(1);
        let gather =
            Gather::new(request.clone(), None, Delivery::Whole, Budget::unlimited().open(0));
        let open = Box::new(Open::new(gather, Handoff::default(), reply));
        self.arrivals += 1;
        let id = RequestId { priority: 0, arrival: self.arrivals };
        self.worker.take(Command::Submit { id, request, open });
        answer
    }

    fn call(&mut self, call: Call) -> Answer<()> {
        let operation = match call {
            Call::Pause(mode) => Operation::Pause { mode, clear_cache: true },
            Call::Resume => Operation::Resume,
            Call::ClearCache => Operation::ClearCache,
            Call::Sleep(level, mode) => Operation::Sleep { level, mode },
            Call::Wake(tags) => Operation::Wake(tags),
            Call::Update => Operation::Update { weights: self.weights.clone(), version: None },
        };
        let (done, answer) = flume::bounded(1);
        self.worker.take(Command::Operate(operation, done));
        answer
    }

    /// Whether a turn starts a step.
    fn steps(&mut self) -> bool {
        let before = STEPS.get();
        self.worker.turn().unwrap();
        STEPS.get() > before
    }

    fn settle(&mut self) {
        while self.worker.turn().unwrap() {}
    }

    /// From any state these calls lead back to serving, and no request is lost.
    fn recover(&mut self, requests: Vec<Answer<Event>>) {
        for call in [Call::Update, Call::Wake(WakeTags::MEMORY), Call::Resume] {
            let answer = self.call(call);
            self.settle();
            assert_eq!(answer.try_recv(), Ok(Ok(())));
        }
        assert!(requests.iter().all(|request| !request.is_empty()));
        assert_eq!(self.worker.scheduler.stats().kv_blocks_held, 0);
    }
}

fn ending(request: &Answer<Event>) -> Option<FinishReason> {
    let Event::Done(output) = request.try_recv().ok()?.unwrap() else { panic!("it is no stream") };
    Some(output.completions[0].finish_reason)
}

/// A shorter sequence is the start of one of these.
fn for_every_sequence(mut check: impl FnMut(&mut Rig, PauseRules, [Call; 4])) {
    let calls = every_call();
    let count = calls.len();
    for rules in [PauseRules::Refuse, PauseRules::Vllm, PauseRules::Sglang] {
        let mut rig = Rig::new(rules);
        for number in 0..count.pow(4) {
            let sequence = [0, 1, 2, 3].map(|place| calls[number / count.pow(place) % count]);
            check(&mut rig, rules, sequence);
        }
    }
}

#[test]
fn calls_in_turn_do_what_the_tables_say() {
    let cells = |line: &'static str| line.trim_matches('|').split('|').map(str::trim).collect();
    let rows: Vec<_> = MANUAL.lines().filter(|line| line.starts_with('|')).map(cells).collect();
    for_every_sequence(|rig, rules, calls| {
        let (mut expected, mut open) =
            (Expected { rows: &rows, rules, ..Default::default() }, vec![]);
        for call in calls.map(Some).into_iter().chain([None]) {
            let place = || format!("before {call:?} of {calls:?}, {rules:?}");
            let request = rig.submit();
            let refused = matches!(request.try_recv(), Ok(Err(_)));
            assert_eq!(refused, expected.new_request() == "is refused", "{}", place());
            open.extend((!refused).then_some(request));
            assert_eq!(rig.steps(), expected.steps_run(), "{}", place());
            let status = rig.worker.board.lock().status.clone();
            assert_eq!(
                [status.paused, status.sleeping, status.halted],
                [expected.pause.is_some(), expected.sleep.is_some(), !expected.steps_run()],
                "{}",
                place()
            );
            let Some(call) = call else { break };

            let (answer, fate, before) = (rig.call(call), expected.follow(call), STEPS.get());
            while answer.is_empty() {
                assert!(rig.worker.turn().unwrap() || !answer.is_empty(), "it hangs {}", place());
            }
            assert_eq!(answer.recv(), Ok(Ok(())), "{}", place());
            let reason = match fate {
                "end" => Some(FinishReason::Abort),
                "finish" => Some(FinishReason::Length),
                _ => None,
            };
            assert!(open.iter().all(|request| ending(request) == reason), "{}", place());
            open.retain(|_| reason.is_none());
            assert!(
                fate == "finish" || expected.steps_run() || STEPS.get() == before,
                "{}",
                place()
            );
        }
        rig.recover(open);
    });
}

#[test]
fn calls_that_overlap_are_all_answered_and_no_step_follows_a_pause() {
    for_every_sequence(|rig, rules, calls| {
        let mut requests = vec![rig.submit()];
        assert!(rig.steps());
        let answers = calls.map(|call| {
            let answer = rig.call(call);
            requests.push(rig.submit());
            answer
        });
        while answers.iter().any(Answer::is_empty) {
            let busy = rig.worker.turn().unwrap();
            assert!(busy || !answers.iter().any(Answer::is_empty), "{calls:?} hang, {rules:?}");
        }
        let status = rig.worker.board.lock().status.clone();
        requests.push(rig.submit());
        let stopped = status.paused || status.sleeping || status.fingerprint.is_empty();
        assert_eq!(rig.steps(), !stopped, "{calls:?}, {rules:?}");
        rig.recover(requests);
    });
}
