//! The module `rollick._native`.
