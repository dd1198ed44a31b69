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
#ifndef CHECK_FINITE
#define CHECK_FINITE FLOATING
#endif

// A convolution multiplies several windows of each step. A dense layer has one, which is the whole step.
#ifndef WINDOWS
#define WINDOWS 1
#define STEP_INPUTS INPUTS  // the values in a step
#define WINDOW_STRIDE 0     // from the start of one window to the next
#define WINDOW_LEAD 0       // the zeros in front of the step
#define ALIGNMENT INPUTS    // divides all three, and INPUTS
#endif
#define WINDOWS_OVERHANG (WINDOW_LEAD > 0 || (WINDOWS - 1) * WINDOW_STRIDE + INPUTS > STEP_INPUTS)

#define GROUP_INPUT_BYTES (BLOCK * INPUTS * sizeof(signal))
#define TILES DIVIDE_UP(OUTPUTS, TILE_CHANNELS)
#define TILE_WEIGHTS(tile, start) (weights + ((size_t)(tile) * DEPTH + (start)) * TILE_CHANNELS)

// The arrays in `channels`, each with one value for every output: where the sums start, and two for the output stage.
enum { FIRST_SUM, STAGE_FACTOR, STAGE_TERM };
#define LOAD_CHANNELS(values, array) \
    LOAD_PLANES(values, NUMBER, NUMBER, channels + ((array) * TILES + tile) * TILE_CHANNELS)

// Where operand k of a window lies in its step, whether that is inside the step, and its place in the input.
#define WINDOW_OFFSET(window, k) ((window) % WINDOWS * WINDOW_STRIDE - WINDOW_LEAD + (k))
#define IN_WINDOW(window, k) ((k) < INPUTS && (!WINDOWS_OVERHANG || (uint)WINDOW_OFFSET(window, k) < STEP_INPUTS))
#define WINDOW_INDEX(window, k) (size_t)((window) / WINDOWS) * STEP_INPUTS + WINDOW_OFFSET(window, k)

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

#if HALVES
INLINE void store_half_planes(global half *row, const int tile, const float values[PLANES]) {
    const int first = tile * TILE_CHANNELS + TILE_CHANNEL(0);
    if (OUTPUTS % PLANES == 0) {
        if (first < OUTPUTS) store_halves(row + first, (float4)(values[0], values[1], values[2], values[3]), 4);
    } else {
        EACH(plane, PLANES)
            if (first + plane < OUTPUTS) store_halves(row + first + plane, values[plane], 1);
    }
}
#endif

#define STAGE_SPAN(start)                                     \
    STAGE_INPUT(block, STRIDE, BLOCK, SPAN, PIECE(ALIGNMENT), \
                first + place < count && IN_WINDOW(first + place, start + k), WINDOW_INDEX(first + place, start + k))

INLINE void multiply_block(const batch_shape batch, global const uchar *input_buffer, global uchar *output_buffer,
                           global uchar *flag_buffer, global uchar *pool, global uchar *team_memory,
                           global const weight *weights, global const NUMBER *channels, local operand *block,
                           const int first) {
    const int count = batch.sessions * batch.steps * WINDOWS;
#if SPAN >= DEPTH
    AWAIT_BUS();
    STAGE_SPAN(0);
    SYNC();
    LEAVE_BUS();
#endif

#if SPAN >= DEPTH
#pragma unroll 1
    for (int turn = get_group_id(1); turn * WARPS < TILES; turn += get_num_groups(1)) {
#else
    {  // Each turn would stage the operands anew, so a group takes only one.
        const int turn = get_group_id(1);
#endif
        // Warps past the last tile still stage operands; they repeat that tile's constants and store nothing.
        const int wanted_tile = turn * WARPS + WARP, tile = min(wanted_tile, TILES - 1);
        sums total[PLANES][SLOTS], operand_sums[PLANES][SLOTS], first_sum[PLANES];
        LOAD_CHANNELS(first_sum, FIRST_SUM);
        EACH(plane, PLANES)
            EACH(slot, SLOTS) total[plane][slot] = first_sum[plane], operand_sums[plane][slot] = 0;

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

        sums factor[PLANES], term[PLANES];
        LOAD_CHANNELS(factor, STAGE_FACTOR);
        LOAD_CHANNELS(term, STAGE_TERM);
        EACH(slot, SLOTS) {
            const int index = first + SLOT_SESSION(slot);
            if (wanted_tile >= TILES || index >= count) continue;
            sums values[PLANES];
            EACH(plane, PLANES) {
                if (WEIGHT_ZERO_POINT) total[plane][slot] -= WEIGHT_ZERO_POINT * operand_sums[PLANES - 1][slot];
                values[plane] = output_stage(total[plane][slot], factor[plane], term[plane]);
#if CHECK_FINITE
                if (!ALL_FINITE(values[plane]))
                    REPORT_FAULT(index / (batch.steps * WINDOWS), index / WINDOWS % batch.steps);
#endif
            }
#if HALVES && CHECK_FINITE  // a product that checks nothing is never the model's last
            if (batch.modes & NARROW_OUTPUT) {
                store_half_planes(BATCH_OUTPUT(half) + (size_t)index * OUTPUTS, tile, values);
                continue;
            }
#endif
            store_planes(BATCH_OUTPUT(OUTPUT_TYPE) + (size_t)index * OUTPUTS, tile, values);
        }
    }
}

KERNEL gemm(BATCH_ARGUMENTS, global const weight *RESTRICT weights, global const NUMBER *RESTRICT channels) {
    LOCAL_ARRAY(operand, block, BLOCK * STRIDE);
#if LINKED
    ROLLED for (int first = 0; first < batch.sessions * batch.steps * WINDOWS; first += BLOCK) {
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
