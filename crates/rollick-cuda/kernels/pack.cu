// Writes an update's tensors into the weights, with the very bits that the host would pack.
// Their values are finite. src/update/pack.rs mirrors the struct.

namespace pack {

constexpr u32 F32 = 0, BF16 = 1;  // And then F16.
constexpr u32 ONE_PLUS = 1, NEGATIVE_EXP = 2, TRANSPOSED = 3;  // After PLAIN.
// What a block of `pack_rows` takes.
constexpr u32 ROWS = 16, COLUMNS = 1024;

struct Params {
    const void* source;
    void* target;
    u32 dtype, rows, columns;
    u32 first, run, stride;  // See `place`.
    u32 width;               // For `pack_rows`: the target's padded inputs.
    u32 form;                // For `pack_values`.
};

DEVICE u32 place(const Params& p, u32 row) { return p.first + row / p.run * p.stride + row % p.run; }

// Widening is exact.
DEVICE float value(const Params& p, u64 index) {
    if (p.dtype == F32) return ((const float*)p.source)[index];
    const u32 bits = ((const u16*)p.source)[index];
    if (p.dtype == BF16) return as_float(bits << 16);
    // The product moves the exponent's bias from 15 to 127, for subnormals too.
    return as_float(bits >> 15 << 31 | (bits & 0x7fff) << 13) * as_float((127u + 112u) << 23);
}

// Rounds wherever the host's `libm::expf` does, which CUDA's own function would not.
DEVICE float host_exp(float x) {
    const u32 size = as_bits(x) & 0x7fffffff;
    if (size <= 0x39000000) return 1.0f + x;
    // Beyond this the result is zero or infinite anyway.
    x = fmaxf(-110.0f, fminf(x, 110.0f));
    const float side = x < 0.0f ? -1.0f : 1.0f;
    i32 doublings = 0;
    if (size > 0x3eb17218) doublings = (i32)side;
    if (size > 0x3f851592) doublings = (i32)(1.4426950216f * x + 0.5f * side);
    // ln 2 comes in two parts, of which the first multiplies exactly.
    const float coarse = x - (float)doublings * 6.9314575195e-1f;
    const float fine = (float)doublings * 1.4286067653e-6f;
    const float rest = coarse - fine, square = rest * rest;
    const float bent = rest - square * (1.6666625440e-1f + square * -2.7667332906e-3f);
    const float near_one = 1.0f + (rest * bent / (2.0f - bent) - fine + coarse);
    return (float)(near_one * as_double((u64)(1023 + doublings) << 52));
}

}  // namespace pack

// A thread fills the half of a lane's share of a fragment that belongs to one output, so the
// fragment's other outputs stay as they are.
KERNEL(pack_rows, pack::Params, 256) {
    const u32 row = blockIdx.x * pack::ROWS + threadIdx.x / 4 % pack::ROWS;
    if (row >= p.rows) return;
    const u32 output = pack::place(p, row), input = threadIdx.x % 4 * 2;
    u16* fragments = (u16*)p.target + (u64)(output / 16) * 16 * p.width;
    const u32 end = min(p.columns, (blockIdx.y + 1) * pack::COLUMNS);
    for (u32 start = blockIdx.y * pack::COLUMNS + threadIdx.x / 64 * 16; start < end;
         start += blockDim.x / 64 * 16) {
        float x[4];
        UNROLL
        for (u32 i = 0; i < 4; i++) {
            const u32 column = start + input + i / 2 * 8 + i % 2;
            x[i] = column < end ? pack::value(p, (u64)row * p.columns + column) : 0.0f;
        }
        *(u64*)(fragments + start / 16 * FRAGMENT + fragment_index(output % 16, input)) =
            pack_bf16(x[0], x[1]) | (u64)pack_bf16(x[2], x[3]) << 32;
    }
}

// A bias or a vector, in f32.
KERNEL(pack_values, pack::Params, 256) {
    const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= p.rows * p.columns) return;
    const u32 from = p.form == pack::TRANSPOSED ? index % p.rows * p.columns + index / p.rows : index;
    float x = pack::value(p, from);
    if (p.form == pack::ONE_PLUS) x = 1.0f + x;
    if (p.form == pack::NEGATIVE_EXP) x = -pack::host_exp(x);
    ((float*)p.target)[pack::place(p, index)] = x;
}
