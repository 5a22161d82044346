// Gives slots to new or resumed samples.

struct SlotInit {
    Slot state;
    u32 slot;
    u32 first_entry;
    u32 entries;
    u32 unused;
};

// An id that is biased, allowed or marked. A slot's entries have different ids.
struct Entry {
    u32 id;
    u32 marks;
    float bias;
};

struct InitParams {
    const SlotInit* inits;
    const Entry* entries;
    Slot* slots;
    u32* marks;
    float* bias;  // Negative infinity masks an id.
    u32 stride;
    u32 unused;
};

KERNEL(init_slots, InitParams, 1024) {
    const SlotInit& init = p.inits[blockIdx.x];
    u32* marks = p.marks + (u64)init.slot * p.stride;
    float* bias = p.bias + (u64)init.slot * p.stride;
    const float unlisted = init.state.flags & RESTRICTED ? negative_infinity() : 0.0f;
    if (threadIdx.x == 0) p.slots[init.slot] = init.state;
    for (u32 id = threadIdx.x; id < p.stride; id += blockDim.x) marks[id] = 0, bias[id] = unlisted;
    __syncthreads();
    for (u32 i = threadIdx.x; i < init.entries; i += blockDim.x) {
        const Entry entry = p.entries[init.first_entry + i];
        marks[entry.id] = entry.marks, bias[entry.id] = entry.bias;
    }
}
