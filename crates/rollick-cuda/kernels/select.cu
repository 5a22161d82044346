// The selector. It follows the CPU's rules step for step.
//
// A row goes through a few passes over its logits. In a large batch one block makes them all. In a
// small one, each launch shares a row's next pass among several blocks, and the last to arrive
// draws the conclusion. That block makes alone whatever passes are left after the last launch.

constexpr u32 SURVEY = 0, TOP_K = 1, TOP_P = 2, WEIGH = 3, RANK = 4, FINISHED = 5;

// What a row's passes have found so far.
struct Progress {
    RadixSearch search;
    u64 total;  // The mass of the distribution that the logprobs describe.
    float raw_max;
    float max, floor;  // Of the distribution that is drawn from.
    u32 id;
    u32 pass;
    u32 unused;
};

struct SelectParams {
    LogitRow* outputs;
    Row* rows;
    Slot* slots;
    u32* marks;  // [slot][stride], like the bias
    const float* bias;
    const u32* lists;
    const float* logits;  // [block][stride], like their edited copy
    float* edited;
    u32* records;
    Progress* progress;
    u64* pools;  // [block][BINS]
    u32* arrival_counts;
    u32 vocab_size;
    u32 stride;
    u32 is_first_launch;
    u32 is_last_launch;
};

// The same bits as `Noise` on the host.
struct Noise {
    u64 seed, context;
    u32 position;

    DEVICE u64 draw() const {
        u32 k0 = (u32)seed, k1 = (u32)(seed >> 32);
        u32 c0 = position, c1 = 0, c2 = (u32)context, c3 = (u32)(context >> 32);
        for (u32 round = 0; round < 10; round++) {
            u64 first = 0xd2511f53ull * c0, second = 0xcd9e8d57ull * c2;
            c0 = (u32)(second >> 32) ^ c1 ^ k0, c1 = (u32)second;
            c2 = (u32)(first >> 32) ^ c3 ^ k1, c3 = (u32)first;
            k0 += 0x9e3779b9u, k1 += 0xbb67ae85u;
        }
        return (u64)c1 << 32 | c0;
    }

    DEVICE void advance(u32 token) {
        u64 x = (context + 0x9e3779b97f4a7c15ull) ^ token;
        x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
        x = (x ^ x >> 27) * 0x94d049bb133111ebull;
        context = x ^ x >> 31;
        position++;
    }
};

DEVICE float clamp_finite(float x) { return fminf(fmaxf(x, -FLOAT_MAX), FLOAT_MAX); }

// One row of logits. In a chain, it goes on as if the drafts before it had been picked.
struct Selector {
    const SelectParams& p;
    const LogitRow output;
    const u32 slot_index;
    Progress at;

    DEVICE Slot& slot() const { return p.slots[slot_index]; }
    DEVICE u32* marks() const { return p.marks + (u64)slot_index * p.stride; }
    DEVICE float* edited() const { return p.edited + (u64)blockIdx.x * p.stride; }
    DEVICE u32* record() const { return p.records + output.record; }
    DEVICE u32* chosen() const { return record() + RECORD_WORDS + 2 * output.top_logprobs; }
    DEVICE u32 draft(u32 i) const { return p.rows[output.row - output.depth + 1 + i].token; }

    DEVICE bool picks() const { return output.kind == PICK; }
    DEVICE bool has(u32 flag) const { return picks() && slot().flags & flag; }
    DEVICE bool samples() const { return picks() && !has(GREEDY); }
    DEVICE bool is_early() const { return slot().generated + output.depth < slot().min_tokens; }
    DEVICE bool is_guided() const { return output.allowed != NONE; }
    DEVICE bool edits() const { return has(EDITS) || is_guided() || (picks() && is_early()); }

    // Until the floor is raised, only masked logits fall under it.
    DEVICE Distribution raw() const {
        const float scale = picks() ? slot().logprobs_scale : output.scale;
        return {p.logits + (u64)blockIdx.x * p.stride, p.vocab_size, at.raw_max, scale, -FLOAT_MAX};
    }
    DEVICE Distribution drawn() const {
        const float scale = samples() ? slot().scale : 1.0f;
        return {edits() ? edited() : raw().logits, p.vocab_size, at.max, scale, at.floor};
    }
    DEVICE Distribution reported() const { return has(PROCESSED_LOGPROBS) ? drawn() : raw(); }
    DEVICE bool reports_drawn() const {
        const Distribution a = reported(), b = drawn();
        return samples() && a.logits == b.logits && a.scale == b.scale && a.floor == b.floor;
    }

    // Bias and masks, then penalties. Returns this thread's best result.
    DEVICE u64 edit(Share share) const {
        const u32 masked = is_early() ? MASKED_EARLY : 0;
        const float repetition = slot().repetition_penalty, presence = slot().presence_penalty;
        const float frequency = slot().frequency_penalty;
        u64 best = ~0ull;
        // Whole vectors, so that a store holds up one round of loads and not four. Rows are padded.
        for (u32 vector = share.first(); 4 * vector < p.vocab_size; vector += share.stride()) {
            Vec4 mark = ((const Vec4*)marks())[vector];
            const Float4 shift = ((const Float4*)(p.bias + (u64)slot_index * p.stride))[vector];
            Float4 logits = ((const Float4*)raw().logits)[vector];
            const u32 allowed =
                is_guided() ? p.lists[output.allowed + vector / 8] >> vector % 8 * 4 : ~0u;
            for (u32 j = 0; j < output.depth; j++) {
                UNROLL
                for (u32 i = 0; i < 4; i++) mark.w[i] += draft(j) == 4 * vector + i;
            }
            UNROLL
            for (u32 i = 0; i < 4; i++) {
                const u32 count = mark.w[i] & COUNT, id = 4 * vector + i;
                float x = clamp_finite(logits.x[i] + shift.x[i]);
                if (mark.w[i] & (IN_PROMPT | COUNT)) {
                    x = x < 0.0f ? x * repetition : x / repetition;
                    x = clamp_finite(x - frequency * count - (count ? presence : 0.0f));
                }
                const bool kept = shift.x[i] != negative_infinity() && !(mark.w[i] & masked) &&
                                  allowed >> i & 1 && id < p.vocab_size;
                logits.x[i] = kept ? x : negative_infinity();
                best = min(best, ranked(logits.x[i], id));
            }
            ((Float4*)edited())[vector] = logits;
        }
        return best;
    }

    // Each block has two bins of its own: for its best raw logit, and its best edited one.
    DEVICE void survey(Share share) const {
        u64 best = ~0ull;
        raw().for_each(share, [&](u32 id, float x) {
            best = min(best, ranked(fabsf(x) <= FLOAT_MAX ? x : -negative_infinity(), id));
        });
        best = block_reduce(best, Min{});
        const u64 best_edited = edits() ? block_reduce(edit(share), Min{}) : best;
        if (threadIdx.x == 0)
            set_bin(2 * share.part, best), set_bin(2 * share.part + 1, best_edited);
    }

    // The nucleus ends at the least logit whose strictly likelier tokens hold under `top_p`.
    DEVICE void add_masses(Share share) const {
        const Distribution of = drawn();
        // The total is at least one, so the tokens under this are all outside the nucleus. They
        // would only crowd the atomics.
        const u64 negligible = (u64)(0.99 * (1.0 - slot().top_p) * MASS_OF_ONE / of.size);
        u64 outside = 0;
        of.for_each(share, [&](u32, float logit) {
            const u64 mass = of.mass(logit);
            if (mass < negligible)
                outside += mass;
            else
                at.search.add(key_of(logit), mass);
        });
        // The first pass gives the total too. No key's first digit is this high.
        if (at.search.is_first_pass()) add_to_bin(BINS - 1 - threadIdx.x, outside);
    }

    DEVICE void make_pass(Share share) const {
        if (at.pass == SURVEY) {
            survey(share);
        } else if (at.pass == TOP_K) {
            drawn().for_each(share, [&](u32, float logit) { at.search.add(key_of(logit), 1); });
        } else if (at.pass == TOP_P) {
            add_masses(share);
        } else if (at.pass == WEIGH) {
            if (samples()) set_bin(threadIdx.x, drawn().own_mass(share));
            if (!reports_drawn()) set_bin(blockDim.x + threadIdx.x, reported().own_mass(share));
            if (has(RETURNS_MASK)) write_mask(drawn(), share, chosen() + output.token_id_count);
        } else {
            const Distribution of = reported();
            const float logit = of.logits[at.id];
            u32 rank = 0;
            u64 shortfall = 0;
            of.for_each(share, [&](u32, float x) {
                rank += x >= logit;
                if (output.wants_entropy) shortfall += shortfall_of(of, x);
            });
            rank = block_reduce(rank, Sum{});
            if (output.wants_entropy) shortfall = block_reduce(shortfall, Sum{});
            if (threadIdx.x == 0) set_bin(0, rank), set_bin(1, shortfall);
        }
    }

    // Goes on to the next pass that the slot's settings need.
    DEVICE void move_on() {
        at.pass++;
        if (at.pass == TOP_K && !(samples() && slot().top_k)) at.pass++;
        if (at.pass == TOP_P && !(samples() && slot().top_p < 1.0f)) at.pass++;
        if (at.pass == WEIGH && samples())
            at.floor = fmaxf(at.floor, (float)(at.max + slot().min_p_reach));
        at.search = RadixSearch{slot().top_k - 1};
    }

    DEVICE void conclude(u32 parts) {
        if (at.pass == SURVEY) {
            auto best = [&](u32 bin) {
                return block_reduce(threadIdx.x < parts ? bin_at(2 * threadIdx.x + bin) : ~0ull,
                                    Min{});
            };
            const u64 raw = best(0), edited = best(1);
            at.raw_max = logit_of(raw >> 32), at.max = logit_of(edited >> 32),
            at.floor = -FLOAT_MAX;
            at.id = picks() ? (u32)edited : output.target;
            if (at.raw_max > FLOAT_MAX) return finish(Record{NOT_FINITE, 0, 0.0f, 0, 0, 0.0f});
        } else if (at.pass == TOP_K || at.pass == TOP_P) {
            if (at.pass == TOP_P && at.search.is_first_pass()) {
                const u64 total = block_reduce(RadixSearch::own_bins(), Sum{});
                at.search.point = (u64)ceil((double)slot().top_p * (double)total) - 1;
            }
            at.search.take_digit();
            if (!at.search.is_done()) return;
            at.floor = fmaxf(at.floor, logit_of(at.search.key));
        } else if (at.pass == WEIGH) {
            at.total = block_reduce(bin_at(threadIdx.x), Sum{});
            if (samples()) {
                Noise noise{slot().seed, slot().context, slot().position};
                for (u32 i = 0; i < output.depth; i++) noise.advance(draft(i));
                at.id = drawn().find(bin_at(threadIdx.x), mul_high(noise.draw(), at.total));
            }
            if (!reports_drawn()) at.total = block_reduce(bin_at(blockDim.x + threadIdx.x), Sum{});
        } else {
            const Distribution of = reported();
            const u32 rank = (u32)bin_at(0), count = output.top_logprobs;
            const float entropy = (float)(log_mass(at.total) + (double)bin_at(1) / at.total);
            list_chosen(of, at.total, p.lists + output.token_ids, output.token_id_count, chosen());
            const u32 listed = count ? list_top(of, at.total, count, record() + RECORD_WORDS) : 0;
            const float logprob = logprob_of(of, at.total, of.logits[at.id]);
            return finish(Record{DONE, at.id, logprob, rank, listed, entropy});
        }
        move_on();
    }

    DEVICE void finish(Record result) {
        at.pass = FINISHED;
        // Parts every read of the slot above from the writes below.
        __syncthreads();
        if (threadIdx.x != 0) return;
        *(Record*)record() = result;
        if (!picks()) return;
        if (output.chain > 1) {
            fence();
            if (atomic_add(&slot().arrived, 1) + 1 < output.chain) return;
            slot().arrived = 0;
            fence();
        }
        commit();
    }

    // Takes the chain's tokens up to the first wrong draft, and sets up the next step, which may
    // follow with no word from the host.
    DEVICE void commit() const {
        Slot& own = slot();
        u32* words = record() - output.depth * output.record_words;
        for (u32 i = 0; i < output.chain; i++, words += output.record_words) {
            if (i > 0 && (own.over || own.last_token != draft(i - 1))) {
                words[0] = 0;
                break;
            }
            own.over = load_coherent(words) == NOT_FINITE;
            if (own.over) continue;
            const u32 id = own.last_token = load_coherent(words + 1);
            Noise noise{own.seed, own.context, own.position};
            noise.advance(id);
            own.context = noise.context, own.position = noise.position;
            own.over = ++own.generated == own.max_tokens || marks()[id] & STOPS;
            marks()[id]++;
        }
        Row& row = p.rows[output.row];
        row.token = -1, row.position++, row.step++;
        p.outputs[blockIdx.x].record += output.record_words;
    }
};

KERNEL(select_tokens, SelectParams, 512) {
    const LogitRow output = p.outputs[blockIdx.x];
    const Row& row = p.rows[output.row];
    if (output.kind == PADDING || !row.is_live()) return;
    Selector selector{p, output, (u32)row.slot,
                      p.is_first_launch ? Progress{} : p.progress[blockIdx.x]};
    Share share{blockIdx.y, gridDim.y};
    while (selector.at.pass != FINISHED) {
        clear_bins();
        selector.make_pass(share);
        __syncthreads();
        u64* pool = p.pools + blockIdx.x * BINS;
        if (share.parts > 1 && !pool_bins(pool, p.arrival_counts + blockIdx.x, share.parts)) return;
        selector.conclude(share.parts);
        share = Share{0, 1};
        if (p.is_last_launch) continue;
        if (threadIdx.x == 0) p.progress[blockIdx.x] = selector.at;
        return;
    }
}
