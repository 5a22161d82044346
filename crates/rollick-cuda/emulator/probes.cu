// Kernels that test the emulator and the prelude. They use all of the prelude, and most have a
// fault that `flaw` turns on.

struct Probe {
    u32* data;
    u32 flaw;
    u32 count;
};

// Each thread of the first warp reads what one of the second wrote.
KERNEL(hand_over, Probe, 64) {
    u32* shared = shared_memory<u32>();
    shared[threadIdx.x] = threadIdx.x;
    if (p.flaw == 0 || (p.flaw == 2 && threadIdx.x < 32) || (p.flaw == 3 && threadIdx.x % 2))
        __syncthreads();
    if (threadIdx.x < 32) p.data[threadIdx.x] = shared[threadIdx.x + 32];
}

// Stages two groups, the second of zeros, and writes back a word of each.
KERNEL(stage, Probe, 32) {
    Vec4* shared = shared_memory<Vec4>() + 2 * threadIdx.x;
    u32* words = p.data + 4 * threadIdx.x;
    copy_async(shared, words, true);
    copy_commit();
    copy_async(shared + 1, nullptr, false);
    copy_commit();
    if (p.flaw) copy_wait<1>();
    else copy_wait<0>();
    words[0] = shared[0].w[3];
    words[1] = shared[1].w[3];
}

// From row-major bf16 A (16 x 16) and B transposed (8 x 16), adds A * B to C (16 x 8), `count` times.
KERNEL(multiply, Probe, 32) {
    const u32 lane = threadIdx.x;
    u32* shared = shared_memory<u32>();
    for (u32 i = lane; i < 192; i += blockDim.x) shared[i] = p.data[i];
    __syncthreads();
    Float2* out = reinterpret_cast<Float2*>(p.data + 192) + lane;
    float c[4] = {out[0].x[0], out[0].x[1], out[32].x[0], out[32].x[1]};
    u32 a[4], b[4];
    ldmatrix_x4(a, shared + lane % 16 * 8 + lane / 16 * 4 + p.flaw);
    ldmatrix_x4(b, shared + 128 + lane % 8 * 8 + lane / 8 % 2 * 4);
    for (u32 i = 0; i < p.count; i++) mma(c, a, b[0], b[1]);
    out[0] = {{c[0], c[1]}};
    out[32] = {{c[2], c[3]}};
}

KERNEL(intrinsics, Probe, 32) {
    const u32 lane = threadIdx.x;
    const u32 halfway = pack_bf16(as_float(0x3f808000), as_float(0x3f818000));
    const u32 results[8] = {
        shuffle_xor(lane, 5),
        u32(shuffle_up(u64(lane) << 32, 3) >> 32),
        ballot(lane % 4 == 0),
        halfway,
        as_bits(exp2_fast(shuffle_xor(lane % 2 ? 3.0f : -130.0f, 1))),
        leading_zeros(lane) + u32(mul_high(1ull << 63, 200)),
        as_bits(fmaxf(as_float(~0u), fminf(sqrtf(fabsf(-4.0f)), fmaf(bf16_low(halfway), 2, 1)))),
        min(max(lane, 2u), u32(ceil(as_double(as_bits(3.5)) + bf16_high(halfway)))),
    };
    UNROLL
    for (u32 i = 0; i < 8; i++) p.data[8 * lane + i] = results[i];
}

KERNEL(count_threads, Probe, 1024) {
    if (blockIdx.x < gridDim.x && blockIdx.y < gridDim.y) atomic_add(p.data, p.count);
}

// Writes at word `count`: of global memory, of shared memory, or as a vector.
KERNEL(poke, Probe, 32) {
    if (p.flaw == 0) p.data[p.count] = 1;
    if (p.flaw == 1) shared_memory<u32>()[p.count] = 1;
    if (p.flaw == 2) *reinterpret_cast<Vec4*>(p.data + p.count) = {{1, 2, 3, 4}};
}
