// How a product's sums start, and how they become its output.

#ifndef CHECK_FINITE
#define CHECK_FINITE FLOATING
#endif
#ifndef THEN_APPLY
#define THEN_APPLY(x) (x)  // the operators that follow the layer, whose result is never the model's output
#endif

#define TILES TILES_FOR(OUTPUTS)

// The arrays in `channels`, each with one value for every output: where the sums start, and two for the output stage.
// An integer stage's offset follows them.
enum { FIRST_SUM, STAGE_FACTOR, STAGE_TERM, STAGE_OFFSET };
#define LOAD_CHANNELS(values, array) \
    LOAD_PLANES(values, NUMBER, NUMBER, channels + ((array) * TILES + tile) * TILE_CHANNELS)

INLINE void start_tile(sums total[PLANES][SLOTS], global const NUMBER *channels, const int tile) {
    sums first_sum[PLANES];
    LOAD_CHANNELS(first_sum, FIRST_SUM);
    EACH(plane, PLANES)
        EACH(slot, SLOTS) total[plane][slot] = first_sum[plane];
}

// Stores the sums of the block that starts with window `first`.
INLINE void finish_tile(const batch_shape batch, global uchar *output_buffer, global uchar *flag_buffer,
                        global uchar *pool, global const NUMBER *channels, sums total[PLANES][SLOTS], const int tile,
                        const int first) {
    const NUMBER offset = FLOATING ? 0 : channels[STAGE_OFFSET * TILES * TILE_CHANNELS];
    sums factor[PLANES], term[PLANES];
    LOAD_CHANNELS(factor, STAGE_FACTOR);
    LOAD_CHANNELS(term, STAGE_TERM);
    EACH(slot, SLOTS) {
        const int index = first + SLOT_SESSION(slot);
        if (index >= ALL_WINDOWS) continue;
        sums values[PLANES];
        bool finite = true;
        EACH(plane, PLANES) {
            values[plane] = output_stage(total[plane][slot], factor[plane], term[plane], offset);
            finite &= ALL_FINITE(values[plane]);
            values[plane] = THEN_APPLY(values[plane]);
        }
        if (CHECK_FINITE && !finite) REPORT_FAULT(index / (batch.steps * WINDOWS), index / WINDOWS % batch.steps);
        // A product that checks nothing is never the model's last.
        store_output_planes(batch, output_buffer, index, tile, values, CHECK_FINITE);
    }
}
