// What the kernels share. src/layout.rs mirrors the structs.

constexpr u32 WARP = 32;
constexpr u32 BLOCK_SIZE = 16;
constexpr u32 NONE = ~0u;
constexpr float LOG2_E = 1.44269504f;
constexpr float FLOAT_MAX = 3.40282347e38f;

// One token of one sequence.
struct Row {
    i32 slot;   // Negative in a padding row.
    i32 token;  // Negative for the one last picked in the slot.
    u32 position;
    u32 table;     // Where its block table starts.
    u32 state;     // Where the blocks of its recurrent state start, in the same list.
    u32 earlier;   // How many rows of its chunk come before it.
    u32 partials;  // The place of attention's result for its first segment, or NONE.
    u32 adapter;   // Its place among the plan's adapters, or NONE.
    u32 step;      // How many steps of the plan it has taken.
    // Set by `embed`: its token's place in the KV cache. A row with NONE is not live, and writes no
    // KV, no state and no token.
    u32 place;

    DEVICE bool is_live() const { return place != NONE; }
};

// A row whose logits are needed.
struct LogitRow {
    u32 row;
    u32 kind;
    u32 target;
    u32 top_logprobs;
    u32 record;  // Where its next result goes.
    u32 record_words;
    // A pick and the drafts after it are a chain, with consecutive rows and records.
    u32 chain;
    u32 depth;  // Its place in the chain.
    // Places in the plan's lists: a bit for each id that a guide allows, or NONE, and the chosen ids.
    u32 allowed, token_ids;
    u32 token_id_count;
    u32 wants_entropy;
    float scale;  // A score's 1 / temperature.
    u32 unused;
};
constexpr u32 PADDING = 0, PICK = 1, SCORE = 2;

// The selector's state for one running sample.
struct Slot {
    u64 seed;
    u64 context;
    double min_p_reach;  // temperature * ln(min_p)
    u32 position;
    u32 generated;
    u32 over;
    u32 last_token;
    float scale;  // 1 / temperature
    float top_p;
    float repetition_penalty;
    float presence_penalty;
    float frequency_penalty;
    float logprobs_scale;
    u32 top_k;
    u32 min_tokens;
    u32 max_tokens;
    u32 flags;
    u32 arrived;  // The rows of its chain that have a result.
    u32 unused;
};
constexpr u32 GREEDY = 1, EDITS = 2, RESTRICTED = 4, PROCESSED_LOGPROBS = 8, RETURNS_MASK = 16;

// A slot has a word for each id: these marks, over the id's count in the output.
constexpr u32 IN_PROMPT = 1u << 31, STOPS = 1u << 30, MASKED_EARLY = 1u << 29;
constexpr u32 COUNT = MASKED_EARLY - 1;

DEVICE float negative_infinity() { return as_float(0xff800000u); }
DEVICE u16 to_bf16(float x) { return (u16)pack_bf16(x, 0.0f); }
DEVICE float exp_fast(float x) { return exp2_fast(x * LOG2_E); }
DEVICE float sigmoid(float x) { return 1.0f / (1.0f + exp_fast(-x)); }
DEVICE float silu(float x) { return x / (1.0f + exp_fast(-x)); }

// What an RMS norm multiplies by. An overflow gives NaN and not zero, so that it reaches the
// logits.
DEVICE float inverse_rms(float squares, u32 size, float eps) {
    return squares <= FLOAT_MAX ? 1.0f / sqrtf(squares / size + eps) : as_float(0x7fc00000u);
}

// Keys rise as logits fall. Adding zero makes -0 and 0 one key, as they are one value.
DEVICE u32 flip(u32 bits) { return bits >> 31 ? bits : bits ^ 0x7fffffffu; }
DEVICE u32 key_of(float logit) { return flip(as_bits(logit + 0.0f)); }
DEVICE float logit_of(u32 key) { return as_float(flip(key)); }
// The least of these is the best logit, and of equal ones that with the lowest id.
DEVICE u64 ranked(float logit, u32 id) { return (u64)key_of(logit) << 32 | id; }

// Weights, keys and values are stored as fragments: 16 outputs by 16 inputs, in the order in which
// a warp holds the B operands of two `mma`s. Each lane then reads its share in one 16-byte load.
constexpr u32 FRAGMENT = 256;
DEVICE u32 fragment_index(u32 output, u32 input) {
    u32 lane = output % 8 * 4 + input % 8 / 2;
    return lane * 8 + output / 8 * 4 + input / 8 * 2 + input % 2;
}

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Max {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct Min {
    template <class T> DEVICE T operator()(T a, T b) const { return a < b ? a : b; }
};

// Combines each run of LANES lanes, in a fixed tree. All of them get the result.
template <u32 LANES, class T, class Op> DEVICE T warp_reduce(T value, Op op) {
    UNROLL
    for (u32 mask = LANES / 2; mask > 0; mask /= 2) value = op(value, shuffle_xor(value, mask));
    return value;
}

// Uses the first 32 words of shared memory. The order depends only on the block's size.
template <class T, class Op> DEVICE T block_reduce(T value, Op op) {
    T* partials = shared_memory<T>();
    value = warp_reduce<WARP>(value, op);
    __syncthreads();
    if (threadIdx.x % WARP == 0) partials[threadIdx.x / WARP] = value;
    __syncthreads();
    value = partials[0];
    for (u32 warp = 1; warp < blockDim.x / WARP; warp++) value = op(value, partials[warp]);
    return value;
}

// The sum over this lane and those before it.
template <class T> DEVICE T warp_scan(T value) {
    UNROLL
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        T before = shuffle_up(value, distance);
        if (threadIdx.x % WARP >= distance) value += before;
    }
    return value;
}

// True in the last of `blocks` blocks to call this, which may then `load_coherent` what the others
// wrote before their calls. No block waits for another. The count is zero before and afterwards.
DEVICE bool is_last_to_arrive(u32* arrival_count, u32 blocks) {
    fence();
    __syncthreads();
    const bool last = threadIdx.x == 0 && atomic_add(arrival_count, 1) == blocks - 1;
    if (last) *arrival_count = 0, fence();
    return any_in_block(last);
}
