// What the kernels share. src/layout.rs mirrors the structs.

constexpr u32 WARP = 32;
constexpr u32 BLOCK_SIZE = 16;
constexpr float LOG2_E = 1.44269504f;
constexpr float FLOAT_MAX = 3.40282347e38f;

// One token of one sequence.
struct Row {
    i32 slot;   // Negative in a padding row.
    i32 token;  // Negative for the one last picked in the slot.
    u32 position;
    u32 table;  // Where its block table starts.
    u32 live;   // Set by `embed`. A row that is not live writes no KV and no token.
};

// A row whose logits are needed.
struct Output {
    u32 row;
    u32 kind;
    u32 target;
    u32 top_logprobs;
    u32 record;  // Where its next result goes.
    u32 record_words;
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
};
constexpr u32 GREEDY = 1, EDITS = 2, RESTRICTED = 4, PROCESSED_LOGPROBS = 8, RETURNS_MASK = 16;

// A slot has a word for each id: these marks, over the id's count in the output.
constexpr u32 IN_PROMPT = 1u << 31, STOPS = 1u << 30, MASKED_EARLY = 1u << 29;
constexpr u32 COUNT = MASKED_EARLY - 1;

DEVICE float negative_infinity() { return as_float(0xff800000u); }
DEVICE u16 to_bf16(float x) { return (u16)pack_bf16(x, 0.0f); }

// Weights, keys and values are stored as fragments: 16 outputs by 16 inputs, in the order in which
// a warp holds the B operands of two `mma`s. Each lane then reads its share in one 16-byte load.
constexpr u32 FRAGMENT = 256;
DEVICE u32 fragment_index(u32 output, u32 input) {
    u32 lane = output % 8 * 4 + input % 8 / 2;
    return lane * 8 + output / 8 * 4 + input / 8 * 2 + input % 2;
}

// Multiplies 16 rows by a fragment.
DEVICE void mma_fragment(float (&sums)[2][4], const u32 (&rows)[4], const Vec4 fragment) {
    mma(sums[0], rows, fragment.w[0], fragment.w[1]);
    mma(sums[1], rows, fragment.w[2], fragment.w[3]);
}

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Max {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct Min {
    DEVICE u32 operator()(u32 a, u32 b) const { return a < b ? a : b; }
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
