// The router: it picks each row's experts, and sorts the choices into the groups of a product.
//
// Atomics decide a choice's place in its expert's list, and no result depends on that place.

struct RouteParams {
    const Row* rows;
    const float* logits;  // [row][stride]: the experts, and then the shared one's gate.
    float* weights;       // [row][top_k + 1], by rising id and then the shared one.
    u32* counts;          // [expert], and zero between launches.
    u32* entries;         // [expert][row_count]
    RowGroup* groups;
    u32* arrival_count;
    u16* routes;  // [step][row][routes_stride], from this layer on. May be null.
    u32 row_count;
    u32 stride;
    u32 experts;
    u32 top_k;  // At most a warp.
    u32 normalize;
    u32 routes_stride;
    u32 tile_rows;
    u32 group_count;  // Enough for any routing.
};

// A warp does a row. Lane k keeps its kth best expert.
DEVICE void choose_experts(const RouteParams& p, u32 row) {
    const u32 lane = threadIdx.x % WARP;
    const float* logits = p.logits + (u64)row * p.stride;
    u32 own = NONE, place = 0;
    u64 least = 0;
    float best = 0.0f;
    for (u32 k = 0; k < p.top_k; k++) {
        u64 next = ~0ull;
        for (u32 id = lane; id < p.experts; id += WARP) {
            const u64 key = ranked(logits[id], id);
            if (key >= least) next = min(next, key);
        }
        next = warp_reduce<WARP>(next, Min{});
        least = next + 1;
        const u32 id = (u32)next, lower = warp_reduce<WARP>((u32)(own < id), Sum{});
        if (k == 0) best = logits[id];
        if (lane == k)
            own = id, place = lower;
        else
            place += id < own;
    }
    float total = 0.0f;
    for (u32 id = lane; id < p.experts; id += WARP) total += exp_fast(logits[id] - best);
    total = warp_reduce<WARP>(total, Sum{});
    const float mass = own == NONE ? 0.0f : exp_fast(logits[own] - best);
    // A NaN must reach the logits even if its expert was passed over.
    if (p.normalize && total == total) total = warp_reduce<WARP>(mass, Sum{});

    float* weights = p.weights + (u64)row * (p.top_k + 1);
    if (lane == 0 && p.experts < p.stride) weights[p.top_k] = sigmoid(logits[p.experts]);
    if (own == NONE) return;
    weights[place] = mass / total;
    p.entries[own * p.row_count + atomic_add(p.counts + own, 1)] = row * p.top_k + place;
    if (p.routes)
        p.routes[((u64)p.rows[row].step * p.row_count + row) * p.routes_stride + lane] = own;
}

// One warp cuts each expert's list into tiles.
DEVICE void make_groups(const RouteParams& p) {
    const u32 lane = threadIdx.x;
    u32 made = 0;
    for (u32 first = 0; first < p.experts; first += WARP) {
        const u32 id = first + lane, count = id < p.experts ? load_coherent(p.counts + id) : 0;
        const u32 tiles = (count + p.tile_rows - 1) / p.tile_rows;
        RowGroup* next = p.groups + made + warp_scan(tiles) - tiles;
        for (u32 done = 0; done < count; done += p.tile_rows)
            *next++ = RowGroup{id, id * p.row_count + done, min(p.tile_rows, count - done)};
        if (count) p.counts[id] = 0;
        made += warp_reduce<WARP>(tiles, Sum{});
    }
    for (u32 i = made + lane; i < p.group_count; i += WARP) p.groups[i] = RowGroup{};
}

KERNEL(route, RouteParams, 128) {
    const u32 row = blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
    if (row < p.row_count && p.rows[row].is_live()) choose_experts(p, row);
    if (is_last_to_arrive(p.arrival_count, gridDim.x) && threadIdx.x < WARP) make_groups(p);
}
