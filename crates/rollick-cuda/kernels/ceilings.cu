// Loops that measure what the GPU can do at best. Each stores only a result that cannot occur,
// which keeps the compiler from dropping the work.

struct CeilingParams {
    Vec4* buffer;  // Zeroed.
    u32 vectors;   // A multiple of 4 for each thread of the grid.
    u32 rounds;
};

KERNEL(read_memory, CeilingParams, 256) {
    const u32 threads = gridDim.x * blockDim.x;
    u32 seen = 0;
    for (u32 round = 0; round < p.rounds; round++) {
        for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < p.vectors; i += 4 * threads) {
            UNROLL
            for (u32 j = 0; j < 4; j++) {
                Vec4 x = p.buffer[i + j * threads];
                seen |= x.w[0] | x.w[1] | x.w[2] | x.w[3];
            }
        }
        if (seen) p.buffer->w[0] = seen;
    }
}

// Each round is 8 `mma`s a warp.
KERNEL(multiply_add, CeilingParams, 256) {
    const Vec4 operand = p.buffer[threadIdx.x];
    float sums[8][4], total = 0.0f;
    UNROLL
    for (u32 i = 0; i < 32; i++) sums[i / 4][i % 4] = i;
    for (u32 round = 0; round < p.rounds; round++) {
        UNROLL
        for (u32 i = 0; i < 8; i++) mma(sums[i], operand.w, operand.w[0], operand.w[1]);
    }
    UNROLL
    for (u32 i = 0; i < 32; i++) total += sums[i / 4][i % 4];
    if (total < 0.0f) p.buffer->w[0] = 1;
}
