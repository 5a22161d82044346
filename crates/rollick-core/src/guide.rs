//! Masks that depend on a sample's tokens so far: grammars, bad words and thinking budgets.

use std::fmt::Debug;

use crate::SampleError;

/// Follows one sample, and says which tokens may come next.
///
/// The answer depends on the tokens alone, so a guide that is given them again masks alike.
pub trait Guide: Debug + Send + Sync {
    fn allowed(&mut self) -> Result<Allowed, SampleError>;

    /// Takes a token that was allowed.
    fn advance(&mut self, id: u32);

    /// A copy for a new sample.
    fn start(&self) -> Box<dyn Guide>;

    /// A cheaper copy, to try drafts on.
    fn fork(&self) -> Box<dyn Guide>;
}

impl Clone for Box<dyn Guide> {
    fn clone(&self) -> Self {
        self.fork()
    }
}

/// The tokens that may come next. At least one of them survives the request's other masks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allowed {
    /// A bit for each id of the vocabulary, the lowest id in the lowest bit. `None` allows all.
    pub bits: Option<Vec<u32>>,
    /// A budget left one token.
    pub forced: bool,
}

impl Allowed {
    pub fn has(&self, id: u32) -> bool {
        self.bits.as_ref().is_none_or(|bits| bits[id as usize / 32] >> (id % 32) & 1 == 1)
    }
}
