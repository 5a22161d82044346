//! Compares a trainer's weights with the engine's, and changes neither.

use rollick_model::{DType, Lora, LoraFiles, NamedTensor};

use super::Engine;
use crate::{AdapterError, EngineError};

impl Engine {
    /// The tensors whose bytes are not the engine's, by standard name, each with the type in which
    /// the engine was given it. If no tensor is missing, the fingerprint of `tensors` comes too.
    #[doc(hidden)]
    #[allow(clippy::type_complexity)]
    pub fn differences(
        &self,
        tensors: Vec<NamedTensor>,
        complete: bool,
    ) -> Result<(Vec<(String, DType)>, Option<String>), EngineError> {
        let given = self.schema.check_update(tensors, Vec::new(), complete)?.digests;
        let own = self.board.lock().digests.clone();
        let differing = (own.iter())
            .filter(|&(name, digest)| given.get(name).is_some_and(|given| given != digest))
            .map(|(name, digest)| (name.clone(), digest.dtype));
        Ok((differing.collect(), self.schema.fingerprint(&given).ok()))
    }

    /// What [`Engine::load_adapter`] would give as its digest.
    #[doc(hidden)]
    pub fn adapter_digest(&self, files: LoraFiles) -> Result<String, AdapterError> {
        let base = self.board.lock().digests.clone();
        let any_rank = u16::MAX.into();
        Ok(Lora::new(&self.schema, &base, &files.config, files.tensors, any_rank)?.digest())
    }
}
