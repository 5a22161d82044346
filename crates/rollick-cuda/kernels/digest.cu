// The XXH3-128 of each tensor of an update, with no seed, and whether its values are finite.
// It follows xxHash's specification, and src/update/digest.rs mirrors the structs.

namespace xxh3 {

constexpr u64 P32_1 = 0x9e3779b1, P32_2 = 0x85ebca77, P32_3 = 0xc2b2ae3d;
constexpr u64 P64_1 = 0x9e3779b185ebca87, P64_2 = 0xc2b2ae3d27d4eb4f, P64_3 = 0x165667b19e3779f9;
constexpr u64 P64_4 = 0x85ebca77c2b2ae63, P64_5 = 0x27d4eb2f165667c5;
constexpr u64 MIX_1 = 0x165667919e3779f9, MIX_2 = 0x9fb21c651e98df25;

constexpr u32 SECRET = 192, LONGEST_SHORT = 240;
// A stripe has a word for each of eight lanes. A scramble follows each span of 16 stripes.
constexpr u32 LANES = 8, STRIPE = 64, STRIPES = 16, SPAN = STRIPE * STRIPES;

struct Hash {
    u64 low, high;
};

template <u32 BYTES> DEVICE u64 read(const u8* at) {
    u64 word = 0;
    UNROLL
    for (u32 i = 0; i < BYTES; i++) word |= (u64)at[i] << 8 * i;
    return word;
}

// A tensor may be a view into a flat buffer, and then is aligned only to its elements.
template <bool ALIGNED> DEVICE u64 read_word(const u8* at) {
    if (ALIGNED) return *(const u64*)at;
    const u16* quarters = (const u16*)at;
    return quarters[0] | (u64)quarters[1] << 16 | (u64)quarters[2] << 32 | (u64)quarters[3] << 48;
}

template <u32 BYTES> DEVICE u64 reversed(u64 word) {
    u64 result = 0;
    UNROLL
    for (u32 i = 0; i < BYTES; i++) result = result << 8 | (word >> 8 * i & 0xff);
    return result;
}

DEVICE u64 fold(u64 a, u64 b) { return a * b ^ mul_high(a, b); }
DEVICE u64 shift_in(u64 x, u32 bits) { return x ^ x >> bits; }
DEVICE u64 avalanche(u64 x) { return shift_in(shift_in(x, 37) * MIX_1, 32); }
DEVICE u64 avalanche_64(u64 x) {
    return shift_in(shift_in(shift_in(x, 33) * P64_2, 29) * P64_3, 32);
}

DEVICE u64 xor_of_two(const u8* at) { return read<8>(at) ^ read<8>(at + 8); }

DEVICE Hash up_to_3(const u8* data, u32 size, const u8* secret) {
    const u32 joined = data[size - 1] | size << 8 | (u32)data[0] << 16 | (u32)data[size / 2] << 24;
    const u32 turned = (u32)reversed<4>(joined);
    return {avalanche_64(read<4>(secret) ^ read<4>(secret + 4) ^ joined),
            avalanche_64(read<4>(secret + 8) ^ read<4>(secret + 12) ^ (turned << 13 | turned >> 19))};
}

DEVICE Hash up_to_8(const u8* data, u32 size, const u8* secret) {
    const u64 keyed = (read<4>(data) | read<4>(data + size - 4) << 32) ^ xor_of_two(secret + 16);
    const u64 factor = P64_1 + 4 * size, low = keyed * factor;
    const u64 high = mul_high(keyed, factor) + 2 * low;
    return {shift_in(shift_in(low ^ high >> 3, 35) * MIX_2, 28), avalanche(high)};
}

DEVICE Hash up_to_16(const u8* data, u32 size, const u8* secret) {
    const u64 last = read<8>(data + size - 8);
    const u64 both = read<8>(data) ^ last ^ xor_of_two(secret + 32);
    const u64 keyed = last ^ xor_of_two(secret + 48);
    const u64 high = mul_high(both, P64_1) + keyed + (u64)(u32)keyed * (P32_2 - 1);
    const u64 low = (both * P64_1 + ((u64)(size - 1) << 54)) ^ reversed<8>(high);
    return {avalanche(low * P64_2), avalanche(mul_high(low, P64_2) + high * P64_2)};
}

// Takes in 16 bytes from each of two places.
DEVICE void mix(Hash& state, const u8* a, const u8* b, const u8* secret) {
    const u64 a0 = read<8>(a), a1 = read<8>(a + 8), b0 = read<8>(b), b1 = read<8>(b + 8);
    state.low += fold(a0 ^ read<8>(secret), a1 ^ read<8>(secret + 8));
    state.high += fold(b0 ^ read<8>(secret + 16), b1 ^ read<8>(secret + 24));
    state = {state.low ^ (b0 + b1), state.high ^ (a0 + a1)};
}

DEVICE Hash of_short(const u8* data, u32 size, const u8* secret) {
    if (size <= 3) return up_to_3(data, size, secret);
    if (size <= 8) return up_to_8(data, size, secret);
    if (size <= 16) return up_to_16(data, size, secret);
    Hash state = {size * P64_1, 0};
    if (size <= 128) {
        for (u32 i = (size + 31) / 32; i-- > 0;)
            mix(state, data + 16 * i, data + size - 16 * (i + 1), secret + 32 * i);
    } else {
        for (u32 i = 0; i < size / 32; i++) {
            mix(state, data + 32 * i, data + 32 * i + 16, secret + (i < 4 ? 32 * i : 32 * i - 125));
            if (i == 3) state = {avalanche(state.low), avalanche(state.high)};
        }
        mix(state, data + size - 16, data + size - 32, secret + 103);
    }
    return {avalanche(state.low + state.high),
            0 - avalanche(state.low * P64_1 + state.high * P64_4 + size * P64_2)};
}

DEVICE u64 first_state(u32 lane) {
    const u64 early = lane == 0 ? P32_3 : lane == 1 ? P64_1 : lane == 2 ? P64_2 : P64_3;
    const u64 late = lane == 4 ? P64_4 : lane == 5 ? P32_2 : lane == 6 ? P64_5 : P32_1;
    return lane < 4 ? early : late;
}

// What a stripe adds to a lane, from the lane's own word and that of its neighbour.
DEVICE u64 term(u64 own, u64 neighbour, u64 key) {
    const u64 keyed = own ^ key;
    return (u64)(u32)keyed * (u32)(keyed >> 32) + neighbour;
}

DEVICE u64 merge(const u64* lanes, u64 sum, const u8* secret) {
    for (u32 lane = 0; lane < LANES; lane += 2)
        sum += fold(lanes[lane] ^ read<8>(secret + 8 * lane),
                    lanes[lane + 1] ^ read<8>(secret + 8 * lane + 8));
    return avalanche(sum);
}

}  // namespace xxh3

struct DigestJob {
    const u8* data;
    u64 bytes;
    u64 exponents;  // Those bits of all the values in a word.
};

struct DigestResult {
    xxh3::Hash hash;
    u64 not_finite;  // It comes zeroed.
};

struct DigestParams {
    const u8* secret;
    const DigestJob* jobs;
    DigestResult* results;
};

// Adding one to an exponent of all ones carries into the sign's place.
struct FiniteCheck {
    u64 exponents, carries;
    DEVICE u64 ones() const { return exponents & ~(exponents << 1); }
    DEVICE void take(u64 word) { carries |= (word & exponents) + ones(); }
    DEVICE bool failed() const { return (carries & (exponents + ones())) != 0; }
};

// Sums one span for the lanes `lane` and `lane + 1`.
template <bool ALIGNED>
DEVICE void sum_span(const u8* span, u32 lane, const u64* keys, u64* sums, FiniteCheck& check) {
    u64 even = 0, odd = 0;
    UNROLL
    for (u32 stripe = 0; stripe < xxh3::STRIPES; stripe++) {
        const u8* words = span + stripe * xxh3::STRIPE + 8 * lane;
        const u64 a = xxh3::read_word<ALIGNED>(words), b = xxh3::read_word<ALIGNED>(words + 8);
        even += xxh3::term(a, b, keys[stripe + lane]);
        odd += xxh3::term(b, a, keys[stripe + lane + 1]);
        check.take(a);
        check.take(b);
    }
    sums[lane] = even;
    sums[lane + 1] = odd;
}

// A block takes a tensor. In each round, every four threads sum a span into shared memory, and then
// eight of them run the chain of scrambles, which is all that is serial.
KERNEL(digest_tensors, DigestParams, 256) {
    using namespace xxh3;
    const DigestJob job = p.jobs[blockIdx.x];
    DigestResult& result = p.results[blockIdx.x];
    FiniteCheck check = {job.exponents, 0};
    const u32 thread = threadIdx.x;

    if (job.bytes <= LONGEST_SHORT) {
        if (thread == 0) result.hash = of_short(job.data, (u32)job.bytes, p.secret);
        if (2 * thread < job.bytes) check.take(read<2>(job.data + 2 * thread) << thread % 4 * 16);
        if (check.failed()) result.not_finite = 1;
        return;
    }

    u64* sums = shared_memory<u64>();
    const u64* keys = (const u64*)p.secret;
    // The last span is never scrambled, even if it is full.
    const u64 spans = (job.bytes - 1) / SPAN;
    const u32 per_round = blockDim.x / 4, lane = thread % LANES;
    const u64 scramble_key = keys[(SECRET - STRIPE) / 8 + lane];
    u64 state = first_state(lane);
    for (u64 first = 0; first < spans; first += per_round) {
        const u32 count = spans - first < per_round ? (u32)(spans - first) : per_round;
        if (thread / 4 < count) {
            const u8* span = job.data + (first + thread / 4) * SPAN;
            u64* own = sums + thread / 4 * LANES;
            if ((u64)span % 8 == 0) sum_span<true>(span, thread % 4 * 2, keys, own, check);
            else sum_span<false>(span, thread % 4 * 2, keys, own, check);
        }
        __syncthreads();
        if (thread < LANES)
            for (u32 span = 0; span < count; span++)
                state = (shift_in(state + sums[span * LANES + lane], 47) ^ scramble_key) * P32_1;
        __syncthreads();
    }

    if (thread < LANES) {
        // The last stripe is the last 64 bytes, whatever they overlap.
        const u32 last = (u32)((job.bytes - 1) % SPAN / STRIPE);
        for (u32 stripe = 0; stripe <= last; stripe++) {
            const u8* words =
                job.data + (stripe < last ? spans * SPAN + stripe * STRIPE : job.bytes - STRIPE);
            const u8* key = p.secret + (stripe < last ? 8 * stripe : SECRET - STRIPE - 7);
            const u64 own = read_word<false>(words + 8 * lane);
            state += term(own, read_word<false>(words + 8 * (lane ^ 1)), read<8>(key + 8 * lane));
            check.take(own);
        }
        sums[lane] = state;
    }
    __syncthreads();
    if (thread == 0)
        result.hash = {merge(sums, job.bytes * P64_1, p.secret + 11),
                       merge(sums, ~(job.bytes * P64_2), p.secret + SECRET - STRIPE - 11)};
    if (check.failed()) result.not_finite = 1;
}
