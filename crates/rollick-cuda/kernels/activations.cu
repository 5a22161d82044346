// How kernels hand rows to a product, with no launch for the norm between them.
//
// norm(x) W is (x * weight) W times one factor for the row. So whoever writes the residual stream
// also writes it times the next norm's weight, and the sum of the squares in each tile. The product
// adds up those sums, and scales its results.

// The width of every product's tile, to which all rows are padded with zeros.
constexpr u32 TILE = 128;

struct Stream {
    Float4* hidden;
    const Float4* next_norm;  // May be null.
    u64* weighted;            // In bf16.
    float* squares;           // [row][tile]
    u32 tiles;
    float scale;  // Of what is added.

    DEVICE u64 index(u32 row, u32 tile) const {
        return ((u64)row * tiles + tile) * WARP + threadIdx.x % WARP;
    }

    // A warp writes `old + scale * term` to one tile of a row.
    DEVICE void write(u32 row, u32 tile, Float4 old, Float4 term) const {
        Float4 x, weight = {{1.0f, 1.0f, 1.0f, 1.0f}};
        if (next_norm) weight = next_norm[tile * WARP + threadIdx.x % WARP];
        float sum = 0.0f;
        UNROLL
        for (u32 i = 0; i < 4; i++) {
            x.x[i] = fmaf(scale, term.x[i], old.x[i]);
            sum = fmaf(x.x[i], x.x[i], sum);
            weight.x[i] *= x.x[i];
        }
        const u64 low = pack_bf16(weight.x[0], weight.x[1]);
        const u64 high = pack_bf16(weight.x[2], weight.x[3]);
        hidden[index(row, tile)] = x;
        weighted[index(row, tile)] = low | high << 32;
        sum = warp_reduce<WARP>(sum, Sum{});
        if (threadIdx.x % WARP == 0) squares[(u64)row * tiles + tile] = sum;
    }
};

// The rows of one block of a product: a run of the operand's entries.
struct RowGroup {
    u32 expert;
    u32 first;
    u32 count;
};

// What a block keeps of each of its rows.
struct TileRow {
    u32 out;
    u32 position, place, adapter;  // As in `Row`.
    float scale;
};

// The left side of a product. An entry is a row of the step, or one of its choices of expert.
struct Operand {
    const Row* rows;
    const Vec4* input;     // [row][inputs] bf16
    const float* squares;  // Null if the input is not to be normed.
    const u32* entries;    // Null for 0, 1, 2 and so on.
    const RowGroup* groups;   // Null but for experts, whose results go to the rows of their entries.
    u32 count;
    u32 inputs;
    u32 entries_per_row;
    u32 entries_per_input;
    u32 size;  // The inputs without their padding.
    float eps;
    float scale;
    u32 tile_rows;

    DEVICE RowGroup group(u32 index) const {
        if (groups) return groups[index];
        return RowGroup{0, index * tile_rows, min(tile_rows, count - index * tile_rows)};
    }

    // Rows past a group's end repeat its last.
    DEVICE u32 entry(RowGroup group, u32 i) const {
        i = group.first + min(i, group.count - 1);
        return entries ? entries[i] : i;
    }

    DEVICE u32 input_row(RowGroup group, u32 i) const { return entry(group, i) / entries_per_input; }

    DEVICE TileRow describe(RowGroup group, u32 i) const {
        const u32 own = entry(group, i), index = own / entries_per_row, tiles = inputs / TILE;
        const Row& row = rows[index];
        float factor = scale;
        if (squares) {
            float sum = 0.0f;
            UNROLL_BY_4
            for (u32 tile = 0; tile < tiles; tile++) sum += squares[(u64)index * tiles + tile];
            factor *= inverse_rms(sum, size, eps);
        }
        const bool live = i < group.count && row.is_live();
        const u32 out = groups ? own : group.first + min(i, group.count - 1);
        return TileRow{out, row.position, live ? row.place : NONE, live ? row.adapter : NONE,
                       factor};
    }
};

// A tile of results in shared memory. The gap spreads a fragment's rows over the banks.
struct ResultRow {
    float x[TILE];
    float gap[8];
};
