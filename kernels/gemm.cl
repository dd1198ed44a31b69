// A constant matrix times every step of every session. A group takes one block of steps, and one tile for each warp.
//
// From the host: INPUTS and their padded DEPTH; OUTPUTS and their OUTPUT_TYPE; the operands' STRIDE in local memory.

#ifndef SPAN
#define SPAN DEPTH  // how much of the depth is staged at a time
#endif
#ifndef WEIGHT_ZERO_POINT
#define WEIGHT_ZERO_POINT 0  // if set, one more tile holds ones, which sums each step's operands
#endif

#define TILES DIVIDE_UP(OUTPUTS, TILE_CHANNELS)
#define TILE_WEIGHTS(tile, start) (weights + ((size_t)(tile) * DEPTH + (start)) * TILE_CHANNELS)

// The arrays in `channels`, each with one value for every output.
enum { BIAS, MULTIPLIER, SHIFT };
#define LOAD_CHANNELS(values, array) \
    LOAD_PLANES(values, NUMBER, NUMBER, channels + ((array) * TILES + tile) * TILE_CHANNELS)

INLINE void store_planes(global OUTPUT_TYPE *row, const int tile, const sums values[PLANES]) {
#if LANES == 1 && OUTPUTS % PLANES == 0
    const int first = tile * TILE_CHANNELS + TILE_CHANNEL(0);
    const JOIN(NUMBER, 4) four = {values[0], values[1], values[2], values[3]};
    if (first < OUTPUTS) *(global JOIN(OUTPUT_TYPE, 4) *)(row + first) = JOIN(convert_, JOIN(OUTPUT_TYPE, 4))(four);
#else
    EACH(plane, PLANES) {
        const int first = tile * TILE_CHANNELS + TILE_CHANNEL(plane);
        if (OUTPUTS % TILE_CHANNELS == 0 || first + LANES <= OUTPUTS) {
            STORE(CONVERT(OUTPUT_TYPE, values[plane]), row + first);
        } else if (OUTPUTS % LANES != 0 && first < OUTPUTS) {
            NUMBER tail[LANES];
            STORE(values[plane], tail);
            EACH(lane, OUTPUTS % LANES) row[first + lane] = tail[lane];
        }
    }
#endif
}

KERNEL gemm(BATCH_ARGUMENTS, global const weight *restrict weights, global const NUMBER *restrict channels) {
    local operand block[BLOCK * STRIDE] __attribute__((aligned(64)));
    const int count = batch.sessions * batch.steps, first = get_group_id(0) * BLOCK;
    // Warps past the last tile still stage operands; they repeat that tile's constants and store nothing.
    const int wanted_tile = get_group_id(1) * WARPS + WARP, tile = min(wanted_tile, TILES - 1);

    sums total[PLANES][SLOTS], operand_sums[PLANES][SLOTS], bias[PLANES];
    LOAD_CHANNELS(bias, BIAS);
    EACH(plane, PLANES) EACH(slot, SLOTS) total[plane][slot] = bias[plane], operand_sums[plane][slot] = 0;

    for (int start = 0; start < DEPTH; start += SPAN) {
        const int depth = min(SPAN, DEPTH - start);
        if (SPAN < DEPTH) SYNC();
        for (int place = WARP; place < BLOCK; place += WARPS) {
            global const signal *from = BATCH_INPUT(signal) + (size_t)min(first + place, count - 1) * INPUTS + start;
            stage_row(block + place * STRIDE, from, min(SPAN, INPUTS - start), depth, PIECE(INPUTS));
        }
        SYNC();
        if (wanted_tile < TILES) {
            multiply(total, TILE_WEIGHTS(tile, start), block, STRIDE, depth, 0);
            if (WEIGHT_ZERO_POINT) multiply(operand_sums, TILE_WEIGHTS(TILES, start), block, STRIDE, depth, PLANES - 1);
        }
    }

    sums multiplier[PLANES], shift[PLANES];
    LOAD_CHANNELS(multiplier, MULTIPLIER);
    LOAD_CHANNELS(shift, SHIFT);
    EACH(slot, SLOTS) {
        sums values[PLANES];
        EACH(plane, PLANES) {
            const sums sum = total[plane][slot] - WEIGHT_ZERO_POINT * operand_sums[PLANES - 1][slot];
            values[plane] = output_stage(sum, multiplier[plane], shift[plane]);
        }
        const int index = first + SLOT_SESSION(slot);
        if (wanted_tile < TILES && index < count)
            store_planes(BATCH_OUTPUT(OUTPUT_TYPE) + (size_t)index * OUTPUTS, tile, values);
    }
}
