// A constant matrix times every step of every session. A group takes one block of steps, and in each turn one tile
// for each warp. The groups along the second axis share the turns.
//
// From the host: INPUTS and their padded DEPTH; OUTPUTS and their OUTPUT_TYPE; the operands' STRIDE in local memory.

#ifndef SPAN
#define SPAN DEPTH  // how much of the depth is staged at a time
#endif
#ifndef WEIGHT_ZERO_POINT
#define WEIGHT_ZERO_POINT 0  // if set, one more tile holds ones, which sums each step's operands
#endif

#define GROUP_INPUT_BYTES (BLOCK * INPUTS * sizeof(signal))
#define TILE_WEIGHTS(tile, start) (weights + ((size_t)(tile) * DEPTH + (start)) * TILE_CHANNELS)

#define STAGE_SPAN(start)                                                                           \
    STAGE_INPUT(block, STRIDE, BLOCK, SPAN, PIECE(ALIGNMENT), IN_WINDOW(first + place, start + k), \
                WINDOW_INDEX(first + place, start + k))

#ifndef SPLITS

#define PARTS_BYTES 0

INLINE void multiply_block(const batch_shape batch, global const uchar *input_buffer, global uchar *output_buffer,
                           global uchar *flag_buffer, global uchar *pool, global uchar *team_memory,
                           global const weight *weights, global const NUMBER *channels, local operand *block,
                           const int first) {
#if SPAN >= DEPTH
    AWAIT_BUS();
    STAGE_SPAN(0);
    SYNC();
    LEAVE_BUS();
#endif

#if SPAN >= DEPTH
#pragma unroll 1
    for (int turn = GROUP_ROW; turn * WARPS < TILES; turn += get_num_groups(1)) {
#else
    {  // Each turn would stage the operands anew, so a group takes only one.
        const int turn = GROUP_ROW;
#endif
        // Warps past the last tile still stage operands; they repeat that tile's constants and store nothing.
        const int wanted_tile = turn * WARPS + WARP, tile = min(wanted_tile, TILES - 1);
        sums total[PLANES][SLOTS], operand_sums[PLANES][SLOTS] = {{0}};
        start_tile(total, channels, tile);

        for (int start = 0; start < DEPTH; start += SPAN) {
            const int depth = min(SPAN, DEPTH - start);
#if SPAN < DEPTH
            SYNC();
            STAGE_SPAN(start);
            SYNC();
#endif
            if (wanted_tile >= TILES) continue;
            multiply(total, TILE_WEIGHTS(tile, start), block, STRIDE, depth, 0);
            if (WEIGHT_ZERO_POINT) multiply(operand_sums, TILE_WEIGHTS(TILES, start), block, STRIDE, depth, PLANES - 1);
        }

        if (WEIGHT_ZERO_POINT) {
            EACH(plane, PLANES)
                EACH(slot, SLOTS) total[plane][slot] -= WEIGHT_ZERO_POINT * operand_sums[PLANES - 1][slot];
        }
        if (wanted_tile < TILES) finish_tile(batch, output_buffer, flag_buffer, pool, channels, total, tile, first);
    }
}

#else

// SPLITS warps share the depth of each tile, so that few steps keep more of the device busy.
// Assumes a SPAN of the whole depth, no WEIGHT_ZERO_POINT, and a group for every WARPS / SPLITS tiles.
#define GROUP_TILES (WARPS / SPLITS)
#define PART_DEPTH ROUND_UP(DIVIDE_UP(DEPTH, SPLITS), CHUNK)
#define PARTS_BYTES (BLOCK * (WARPS - GROUP_TILES) * TILE_CHANNELS * sizeof(sums))

INLINE void multiply_block(const batch_shape batch, global const uchar *input_buffer, global uchar *output_buffer,
                           global uchar *flag_buffer, global uchar *pool, global uchar *team_memory,
                           global const weight *weights, global const NUMBER *channels, local operand *block,
                           const int first) {
    const int unit = WARP % GROUP_TILES, split = WARP / GROUP_TILES, start = split * PART_DEPTH;
    const int wanted_tile = GROUP_ROW * GROUP_TILES + unit, tile = min(wanted_tile, TILES - 1);
    sums total[PLANES][SLOTS] = {{0}};
    const int depth = PART_DEPTH * SPLITS == DEPTH ? PART_DEPTH : min(PART_DEPTH, DEPTH - start);
    // The weights may have left the cache, and can come back while the operands are staged.
    for (int line = LANE; SLOTS == 1 && line < depth * TILE_CHANNELS * (int)sizeof(weight) / 128; line += WARP_SIZE)
        prefetch_line((global const uchar *)TILE_WEIGHTS(tile, start) + 128 * line);
    if (split == 0) start_tile(total, channels, tile);
    STAGE_SPAN(0);
    SYNC();
    multiply(total, TILE_WEIGHTS(tile, start), block + start, STRIDE, depth, 0);
    add_parts(total, (local sums *)(block + BLOCK * STRIDE), unit, GROUP_TILES, split, SPLITS, true);
    if (split == 0 && wanted_tile < TILES)
        finish_tile(batch, output_buffer, flag_buffer, pool, channels, total, tile, first);
}

#endif

KERNEL gemm(BATCH_ARGUMENTS, global const weight *RESTRICT weights, global const NUMBER *RESTRICT channels) {
    LOCAL_ARRAY(operand, block, BLOCK * STRIDE + PARTS_BYTES / sizeof(operand));
#ifdef SPLITS
    RELAY_INPUT(batch.sessions * batch.steps * STEP_INPUTS * (batch.modes & NARROW_INPUT ? 2 : sizeof(signal)));
#endif
#if LINKED
    ROLLED for (int first = GROUP_INDEX * BLOCK; first < ALL_WINDOWS; first += GROUP_COUNT * BLOCK) {
        multiply_block(batch, input_buffer, output_buffer, flag_buffer, pool, team_memory, weights, channels, block,
                       first);
        SYNC();
    }
#else
    multiply_block(batch, input_buffer, output_buffer, flag_buffer, pool, team_memory, weights, channels, block,
                   GROUP_INDEX * BLOCK);
#endif
    MARK_END();
}
