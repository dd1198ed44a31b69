// Stores a work-item's part of a tile in a row of OUTPUTS values, which have the OUTPUT_TYPE.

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

// `narrow` is whether the launch's output may be float16.
INLINE void store_output_planes(const batch_shape batch, global uchar *output_buffer, const size_t row, const int tile,
                                const sums values[PLANES], const bool narrow) {
#if HALVES
    if (narrow && batch.modes & NARROW_OUTPUT) {
        store_half_planes(BATCH_OUTPUT(half) + row * OUTPUTS, tile, values);
        return;
    }
#endif
    store_planes(BATCH_OUTPUT(OUTPUT_TYPE) + row * OUTPUTS, tile, values);
}
