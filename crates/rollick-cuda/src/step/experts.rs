//! A layer's router and its routed experts. The host never learns which they were, so their
//! launches are the same for any routing.

use rollick_model::Experts;

use super::{Epilogue, Step, WARPS};
use crate::buffers::ExpertBuffers;
use crate::gpu::Launch;
use crate::layout::{AddParams, Operand, RouteParams, WARP, padded};
use crate::tiling::Tiling;

impl Step<'_> {
    /// Returns where the experts' results and their weights are.
    pub(super) fn run_routed(&mut self, layer: &Experts, input: Operand) -> AddParams {
        let (buffers, spec, rows) = (self.buffers, layer.spec, self.extent.rows);
        let ExpertBuffers { weights, counts, entries, groups, gated, results, routes, .. } =
            buffers.experts;
        let (tiling, top_k) = (Tiling::routed(rows * spec.top_k, spec.count), spec.top_k as u32);
        self.multiply(layer.router, input, Epilogue::Store(buffers.gates));
        let params = RouteParams {
            rows: buffers.plan.rows,
            logits: buffers.gates,
            weights,
            counts,
            entries,
            groups,
            arrival_count: buffers.arrival_counts,
            routes: if routes == 0 { 0 } else { routes + (2 * layer.layer * spec.top_k) as u64 },
            row_count: rows as u32,
            stride: padded(spec.router_size()) as u32,
            experts: spec.count as u32,
            top_k,
            normalize: spec.normalize.into(),
            routes_stride: buffers.experts.routes_per_row as u32,
            tile_rows: tiling.tile.rows as u32,
            group_count: tiling.groups as u32,
        };
        self.run(Launch::new("route", [rows.div_ceil(WARPS), 1], WARPS * WARP, 0), params);

        let experts = [0, 1.min(spec.count - 1)].map(|id| layer.experts[id]);
        let choices = |of: Operand| Operand { entries, groups, entries_per_row: top_k, ..of };
        self.multiply_tiled(
            experts.map(|mlp| mlp.gate_up),
            tiling,
            choices(Operand { entries_per_input: top_k, ..input }),
            Epilogue::Gate(spec.expert.activation, gated),
        );
        let inner = choices(self.rows_of(gated));
        self.multiply_tiled(experts.map(|mlp| mlp.down), tiling, inner, Epilogue::Store(results));
        AddParams { routed: results, weights, top_k, ..AddParams::default() }
    }
}
