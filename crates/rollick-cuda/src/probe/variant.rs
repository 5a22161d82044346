//! Tells apart the paths through a kernel, by a call's arguments.

use serde::Serialize;

use crate::gpu::Call;
use crate::layout::{MatmulParams, TILE};
use crate::tiling::STAGE_INPUTS;

/// By `MatmulParams::mode`.
const EPILOGUES: [&str; 5] = ["store", "add", "rotate", "silu", "gelu"];

/// Calls with the same variant do the same work, in different layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Variant {
    pub kernel: &'static str,
    pub product: Option<Product>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Product {
    pub epilogue: &'static str,
    /// `whole` is one slice, `sliced` several in one block, `split` a block for each slice, and
    /// `routed` a matrix for each expert.
    pub cut: &'static str,
    pub has_adapters: bool,
    /// Both padded.
    pub inputs: usize,
    pub outputs: usize,
}

impl Variant {
    pub(super) fn of(call: &Call) -> Self {
        let kernel = call.launch.kernel;
        Self { kernel, product: kernel.starts_with("matmul").then(|| Product::of(call)) }
    }
}

impl Product {
    fn of(call: &Call) -> Self {
        let params: MatmulParams = bytemuck::pod_read_unaligned(&call.params);
        let inputs = params.operand.inputs as usize;
        let cut = match params.blocks_per_tile {
            _ if params.operand.groups != 0 => "routed",
            2.. => "split",
            _ if (params.slice_stages as usize) < inputs / STAGE_INPUTS => "sliced",
            _ => "whole",
        };
        Self {
            epilogue: EPILOGUES[params.mode as usize],
            cut,
            has_adapters: params.lora.adapters != 0,
            inputs,
            outputs: (call.launch.grid[1] / params.blocks_per_tile) as usize * TILE,
        }
    }
}
