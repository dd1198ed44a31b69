// What gemm.cl computes, for a large matrix and many steps.

KERNEL wide_gemm(BATCH_ARGUMENTS, global const uint4 *RESTRICT weights, global const NUMBER *RESTRICT channels) {
    if (batch.sessions == 0) return;
    START_WIDE(weights);
    wide_sums total;
    EACH_TILE(own) start_tile(total[own], channels, NEAREST_TILE(own, TILES));
    multiply_input(total, held, weights, batch, input_buffer);
    EACH_TILE(own) {
        if (TILE_EXISTS(own, TILES))
            finish_tile(batch, output_buffer, flag_buffer, pool, channels, total[own], OWN_TILE(own), FIRST_ROW);
    }
}
