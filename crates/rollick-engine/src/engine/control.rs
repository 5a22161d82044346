//! What a training loop does to an engine between rollouts.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;

use rollick_core::RequestError;
use rollick_model::{
    DeviceTensor, Intake, Model, ModelError, NamedTensor, PatchedCheckpoint, WeightError, Weights,
};

use super::Engine;
use crate::command::{Command, Operation};
use crate::pending::receive_within;
use crate::{EngineError, PauseMode, PauseRules, SleepLevel, Status, WakeTags};

const MAX_VERSION_CHARS: usize = 256;

/// New values for some or all of the model's tensors.
///
/// Build it with `..Default::default()`: later releases may add fields.
#[derive(Clone, Default)]
pub struct WeightUpdate {
    pub tensors: Vec<NamedTensor>,
    /// Labels the tokens that these weights give. `None` is their fingerprint.
    pub version: Option<String>,
    /// Refuses the update if it lacks a tensor.
    pub complete: bool,
}

/// An operation that the engine has queued.
///
/// Dropping it withdraws an update that has not begun, and waits for one that has. Either way, the
/// engine is then done with the tensors. Other operations go ahead regardless.
#[must_use = "the operation may not have happened yet"]
pub struct Control {
    done: flume::Receiver<Result<(), EngineError>>,
    weights: Arc<Mutex<Option<Weights>>>,
    commands: mpsc::Sender<Command>,
}

impl Control {
    /// Blocks until the operation has taken effect.
    pub fn wait(self) -> Result<(), EngineError> {
        self.done.recv().unwrap_or(Err(EngineError::Stopped))
    }

    /// `None` if it is not done in time.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<(), EngineError>> {
        receive_within(&self.done, timeout)
    }

    /// [`Control::wait`] for any async runtime.
    pub async fn done(self) -> Result<(), EngineError> {
        self.done.recv_async().await.unwrap_or(Err(EngineError::Stopped))
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        let weights = self.weights.lock().unwrap_or_else(PoisonError::into_inner).take();
        if weights.is_some() {
            _ = self.commands.send(Command::Withdraw);
        }
    }
}

#[doc(hidden)]
pub fn check_weight_version(label: &str) -> Result<(), RequestError> {
    if (1..=MAX_VERSION_CHARS).contains(&label.chars().count()) {
        return Ok(());
    }
    let problem = format!("must have 1 to {MAX_VERSION_CHARS} characters");
    Err(RequestError { param: "weight_version", problem })
}

impl Engine {
    /// A pause or a sleep shows here as soon as it is queued.
    pub fn status(&self) -> Status {
        self.board.lock().status.clone()
    }

    /// Checks every name, shape and value on this thread, then queues the update: all or nothing.
    ///
    /// Without a pause, requests submitted before it finish on the old weights, and later ones wait
    /// for the new. It empties the prefix cache. The tensors must not change until it is done.
    pub fn update_weights(&self, update: WeightUpdate) -> Result<Control, EngineError> {
        self.update_device_weights(update, Vec::new())
    }

    /// Where [`Engine::update_device_weights`] takes tensors. `None` on the CPU.
    pub fn intake(&self) -> Option<&Intake> {
        self.intake.as_ref()
    }

    /// As [`Engine::update_weights`], with more tensors, which are on the engine's GPU.
    ///
    /// It first waits for the stream of [`Engine::intake`]. The GPU checks their values when the
    /// update's turn has come, so that refusal comes from the [`Control`]. An engine that sleeps
    /// takes back the memory of its weights, and no more.
    pub fn update_device_weights(
        &self,
        update: WeightUpdate,
        on_device: Vec<DeviceTensor>,
    ) -> Result<Control, EngineError> {
        let WeightUpdate { tensors, version, complete } = update;
        version.as_deref().map(check_weight_version).transpose()?;
        if tensors.is_empty() && on_device.is_empty() {
            let problem = "has no tensor of the model".into();
            return Err(RequestError { param: "the update", problem }.into());
        }
        on_device.iter().try_for_each(|tensor| tensor.check_gpu(self.intake()))?;
        let intake = self.intake().filter(|_| !on_device.is_empty());
        let weights = self.schema.check_update(tensors, on_device, complete)?;
        if let Some(intake) = intake {
            intake.stream.wait().map_err(EngineError::device_update)?;
        }
        let weights = Arc::new(Mutex::new(Some(weights)));
        Ok(self.operate(Operation::Update { weights: weights.clone(), version }, weights))
    }

    /// Checks a name and a shape before there are values. False is a tensor that an update skips.
    #[doc(hidden)]
    pub fn check_tensor(&self, name: &str, shape: &[usize]) -> Result<bool, WeightError> {
        self.schema.check_place(name, shape)
    }

    /// Reads a checkpoint's tensors for a [`WeightUpdate`]. Its config.json, if any, must agree.
    ///
    /// For a `complete` update, tensors outside the language model are left out with a warning.
    pub fn read_weights(&self, dir: &Path, complete: bool) -> Result<Vec<NamedTensor>, ModelError> {
        Model::read_update(&self.schema.config, dir, complete)
    }

    /// The checkpoint that the engine started from, read again, for deltas to be applied to.
    #[doc(hidden)]
    pub fn read_base(&self) -> Result<PatchedCheckpoint, ModelError> {
        PatchedCheckpoint::read(&self.schema.config, &self.info().folder)
    }

    /// Stops serving until [`Engine::resume`]. It is done once no step runs.
    ///
    /// `clear_cache` forgets all KV, which kept requests then compute again. Without it, they go on
    /// after an update with their old KV, and are outside the replay promise.
    pub fn pause(&self, mode: PauseMode, clear_cache: bool) -> Control {
        self.operate(Operation::Pause { mode, clear_cache }, Arc::default())
    }

    /// Ends a pause, and calls off one that still waits.
    pub fn resume(&self) -> Control {
        self.operate(Operation::Resume, Arc::default())
    }

    /// Frees memory until [`Engine::wake_up`]. Updates work meanwhile, and those from host memory
    /// take none of a GPU's.
    pub fn sleep(&self, level: SleepLevel, mode: PauseMode) -> Control {
        self.operate(Operation::Sleep { level, mode }, Arc::default())
    }

    /// Takes the memory back. If that fails, the engine sleeps on.
    pub fn wake_up(&self) -> Control {
        self.wake_up_tags(WakeTags::MEMORY)
    }

    /// [`Engine::wake_up`] in parts.
    pub fn wake_up_tags(&self, tags: WakeTags) -> Control {
        self.operate(Operation::Wake(tags), Arc::default())
    }

    /// Forgets all KV, so that requests in progress compute theirs again.
    pub fn clear_cache(&self) -> Control {
        self.operate(Operation::ClearCache, Arc::default())
    }

    /// Holds for the calls after it.
    pub fn set_pause_rules(&self, rules: PauseRules) {
        _ = self.commands.send(Command::Follow(rules));
    }

    fn operate(&self, operation: Operation, weights: Arc<Mutex<Option<Weights>>>) -> Control {
        let (reply, done) = flume::bounded(1);
        // A stopped engine drops the reply's sender, which is how the caller hears of it.
        _ = self.commands.send(Command::Operate(operation, reply));
        Control { done, weights, commands: self.commands.clone() }
    }
}
