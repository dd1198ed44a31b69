// A wide product multiplies a large matrix with many rows, on a Hopper GPU. Dense layers and LSTMs both use it.
//
// A group takes GROUP_CHANNELS channels of GROUP_ROWS rows. The weights pass through local memory in stages, and all
// warps share them. Each warp has its own rows, and loads them straight into registers from wherever they lie.
// From the host: GROUP_CHANNELS, ALL_STAGES of the depth, TILE_RUN, and two SLOTS.

#define GROUP_ROWS (WARPS * BLOCK)
#define STAGE_DEPTH (STAGE_CHUNKS * CHUNK)
#define PREFETCHED_STAGES 2  // Rows may have left the cache, so they are asked for this far ahead.
#define STAGES_OF(depth) DIVIDE_UP(depth, STAGE_DEPTH)

// The host may launch a part of the rows, which shifts the global ids. Rows past the last repeat it.
#define FIRST_ROW ((int)get_global_id(1) * GROUP_ROWS + WARP * BLOCK)
#define SLOT_ROW(slot, rows) min(FIRST_ROW + SLOT_SESSION(slot), (int)(rows) - 1)

// Four work-items share a row, and take turns with runs of TILE_RUN tiles.
#define OWN_TILE(own) \
    (GROUP_INDEX * GROUP_CHANNELS / PLANES + ((own) / TILE_RUN * 4 + LANE % 4) * TILE_RUN + (own) % TILE_RUN)
#define TILE_EXISTS(own, tiles) ((tiles) * PLANES % GROUP_CHANNELS == 0 || OWN_TILE(own) < (tiles))
// The constants of a tile that does not exist are the last one's.
#define NEAREST_TILE(own, tiles) (TILE_EXISTS(own, tiles) ? OWN_TILE(own) : (tiles) - 1)

// A row's values from `first` to `end` exist, and the others count as zeros.
typedef struct {
    global const uchar *start;
    int first, end;
} wide_row;

// 8 or 16 bytes of a row from its value k on. Values have `size` bytes. `alignment` divides its place and its limits.
INLINE uint4 load_words(const wide_row row, const int k, const int bytes, const int size, const int alignment) {
    global const uchar *from = row.start + k * size;
    if (alignment * size % bytes == 0) {
        if (k < row.first || k >= row.end) return 0;
        return bytes == 16 ? *(global const uint4 *)from : (*(global const uint2 *)from).xyxy;
    }
    const int piece = alignment * size % 4 == 0 ? 4 : size;
    uint words[4] = {0};
    EACH(index, 16) {
        if (index >= bytes || index % piece || k + index / size < row.first || k + index / size >= row.end) continue;
        global const uchar *at = from + index;
        const uint bits = piece == 4 ? *(global const uint *)at : piece == 2 ? *(global const ushort *)at : *at;
        words[index / 4] |= bits << index % 4 * 8;
    }
    return (uint4)(words[0], words[1], words[2], words[3]);
}

// A work-item has a quarter of each chunk of its rows. That is two loads if float32 values become float16 operands.
INLINE void load_stage(uint4 loaded[STAGE_CHUNKS][SLOTS][2], const wide_row rows[SLOTS], const int stage,
                       const int size, const int alignment) {
    const int bytes = CHUNK / 4 * size;
    EACH(chunk, STAGE_CHUNKS)
        EACH(slot, SLOTS) {
            const int k = stage * STAGE_DEPTH + chunk * CHUNK + LANE % 4 * (CHUNK / 4);
            loaded[chunk][slot][0] = load_words(rows[slot], k, bytes < 16 ? bytes : 16, size, alignment);
            if (bytes > 16) loaded[chunk][slot][1] = load_words(rows[slot], k + CHUNK / 8, 16, size, alignment);
        }
    EACH(slot, SLOTS) {
        const int k = (stage + PREFETCHED_STAGES) * STAGE_DEPTH + LANE % 4 * (STAGE_DEPTH / 4);
        if (k >= rows[slot].first && k < rows[slot].end) prefetch_line(rows[slot].start + k * size);
    }
}

INLINE uint4 as_operands(const uint4 loaded[2], const int size) {
#if !FLOATING
    return loaded[0] ^ (OPERAND_FLIP * 0x01010101u);
#elif HALF_OPERANDS
    if (size == sizeof(operand)) return loaded[0];
    const float4 low = as_float4(loaded[0]), high = as_float4(loaded[1]);
    return (uint4)(two_operands(low.xy), two_operands(low.zw), two_operands(high.xy), two_operands(high.zw));
#else
    return size == sizeof(operand) ? loaded[0] : as_uint4(four_from_halves(loaded[0].xy));
#endif
}

// Assumes that EIGHT_PIECES divides GROUP_SIZE, which divides STAGE_PIECES.
INLINE void fetch_stage(local uint4 *held, global const uint4 *weights, const int stage) {
    const uint own = get_local_id(0), eight = GROUP_INDEX * (GROUP_CHANNELS / 8) + own / EIGHT_PIECES;
    global const uint4 *from = weights + (size_t)eight * ALL_STAGES * EIGHT_PIECES + own % EIGHT_PIECES;
    local uint4 *to = held + own + (uint)stage % HELD_STAGES * STAGE_PIECES;
    if (stage < ALL_STAGES) {
        EACH(turn, STAGE_PIECES / GROUP_SIZE) {
            start_copy(to + turn * GROUP_SIZE, from + stage * EIGHT_PIECES + turn * GROUP_SIZE * ALL_STAGES);
        }
    }
    end_stage_copies();
}

#define START_WIDE(weights)                               \
    LOCAL_ARRAY(uint4, held, HELD_STAGES * STAGE_PIECES); \
    choose_target();                                      \
    EACH(stage, HELD_STAGES - 1) fetch_stage(held, weights, stage)

// Adds the rows times `count` stages of the weights to `total`. Calls must take the stages in order.
INLINE void multiply_wide(wide_sums total, local uint4 *held, global const uint4 *weights, const int first,
                          const int count, const wide_row rows[SLOTS], const int size, const int alignment) {
    uint4 loaded[STAGE_CHUNKS][SLOTS][2];
    load_stage(loaded, rows, 0, size, alignment);
    ROLLED for (int stage = first; stage < first + count; ++stage) {
        uint4 operands[STAGE_CHUNKS][SLOTS];
        EACH(chunk, STAGE_CHUNKS)
            EACH(slot, SLOTS) operands[chunk][slot] = as_operands(loaded[chunk][slot], size);
        await_stage_copies();
        barrier(CLK_LOCAL_MEM_FENCE);
        wide_sums parts;
        start_stage(total, parts, held + (uint)stage % HELD_STAGES * STAGE_PIECES, operands);
        load_stage(loaded, rows, stage + 1 - first, size, alignment);
        // Since the barrier, no warp reads the stage that this replaces.
        fetch_stage(held, weights, stage + HELD_STAGES - 1);
        finish_stage(total, parts);
    }
}

// The same for the launch's input, which has the first stages of the depth.
INLINE void multiply_input(wide_sums total, local uint4 *held, global const uint4 *weights, const batch_shape batch,
                           global const uchar *input_buffer) {
    const bool is_narrow = HALVES && batch.modes & NARROW_INPUT;
    wide_row rows[SLOTS];
    EACH(slot, SLOTS) {
        const int window = SLOT_ROW(slot, ALL_WINDOWS), offset = WINDOWS_OVERHANG ? WINDOW_OFFSET(window, 0) : 0;
        rows[slot].start = BATCH_INPUT(uchar) + (WINDOW_INDEX(window, 0)) * (is_narrow ? 2 : sizeof(signal));
        rows[slot].first = max(-offset, 0), rows[slot].end = min(INPUTS, STEP_INPUTS - offset);
    }
    if (is_narrow)
        multiply_wide(total, held, weights, 0, STAGES_OF(INPUTS), rows, 2, ALIGNMENT);
    else
        multiply_wide(total, held, weights, 0, STAGES_OF(INPUTS), rows, sizeof(signal), ALIGNMENT);
}
