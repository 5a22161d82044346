//! A LoRA adapter, as requests and plans carry it.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

/// An adapter that an engine has loaded. It never changes, and lasts as long as any clone.
#[derive(Clone)]
pub struct Adapter(Arc<Loaded>);

struct Loaded {
    digest: String,
    engine: u64,
    packed: Box<dyn Any + Send + Sync>,
}

impl Adapter {
    #[doc(hidden)]
    pub fn new(digest: String, engine: u64, packed: Box<dyn Any + Send + Sync>) -> Self {
        Self(Arc::new(Loaded { digest, engine, packed }))
    }

    /// 32 hex digits that identify its values, whatever its name, folder or layout.
    pub fn digest(&self) -> &str {
        &self.0.digest
    }

    /// Identifies the engine that loaded it.
    #[doc(hidden)]
    pub fn engine(&self) -> u64 {
        self.0.engine
    }

    /// Its weights, in the form of that engine's back end.
    #[doc(hidden)]
    pub fn packed<T: Any>(&self) -> &T {
        self.0.packed.downcast_ref().expect("an engine runs only its own adapters")
    }
}

impl PartialEq for Adapter {
    fn eq(&self, other: &Self) -> bool {
        self.digest() == other.digest()
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Adapter").field(&self.digest()).finish()
    }
}
