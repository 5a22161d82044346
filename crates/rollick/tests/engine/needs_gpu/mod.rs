//! What only the CUDA back end does.

mod device_weights;
mod graphs;
mod refusals;
