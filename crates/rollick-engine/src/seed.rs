//! The engine's one use of the system's randomness.

use rollick_core::derive_seed;

/// A fresh seed, low enough that JSON keeps it and those of its samples.
pub fn random_seed() -> u64 {
    derive_seed(getrandom::u64().expect("the system gives random bytes"), 0)
}
