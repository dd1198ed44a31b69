// What gemm.cl computes, for a large matrix and many steps.

KERNEL wide_gemm(BATCH_ARGUMENTS, global const weight *RESTRICT weights, global const NUMBER *RESTRICT channels,
                 global const operand *RESTRICT operands) {
    if (batch.sessions == 0) return;
    const int first = FIRST_ROW(ALL_WINDOWS), tile = FIRST_TILE(TILES);
    sums total[WARP_TILES][PLANES][SLOTS];
    EACH_TILE(own) start_tile(total[own], channels, tile + own);
    multiply_wide(total, weights + (size_t)tile * DEPTH * TILE_CHANNELS, OPERAND(first, 0), DEPTH);
    EACH_TILE(own) finish_tile(batch, output_buffer, flag_buffer, pool, channels, total[own], tile + own, first);
    MARK_END();
}
