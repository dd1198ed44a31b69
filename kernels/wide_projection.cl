// The projection that follows wide_gates.cl. Its result is both the layer's output and its state.

KERNEL wide_projection(BATCH_ARGUMENTS, global const weight *RESTRICT weights, global const NUMBER *RESTRICT channels,
                       global const short *RESTRICT tables, global const operand *RESTRICT operands) {
    if (batch.sessions == 0 || FOUND_STALL()) return;
    const int first = FIRST_ROW((int)batch.sessions), tile = FIRST_TILE(PROJECTION_TILES);
    sums total[WARP_TILES][PLANES][SLOTS];
    EACH_TILE(own) start_sums(total[own], channels, PROJECTION_BIAS, tile + own);
    multiply_wide(total, weights + PROJECTION_START + (size_t)tile * PROJECTION_TILE,
                  OPERAND(first, INPUT_DEPTH + STATE_DEPTH), HIDDEN_DEPTH);
    global uchar *targets[SLOTS];
    EACH(slot, SLOTS) targets[slot] = TARGET_STATE(SLOT_ROW(slot));
    EACH_TILE(own) finish_sums(total[own], channels, PROJECTION_BIAS, tile + own);
    EACH(slot, SLOTS)
        EACH_TILE(own) {
            sums values[PLANES];
            bool finite = true;
            EACH(plane, PLANES) {
                values[plane] = projected_state(tables, total[own][plane][slot]);
                finite &= ALL_FINITE(values[plane]);
            }
            if (!finite) REPORT_FAULT(SLOT_ROW(slot), 0);
            store_planes((global OUTPUT_TYPE *)(targets[slot] + STATE_OFFSET), tile + own, values);
            store_output_planes(batch, output_buffer, SLOT_ROW(slot), tile + own, values, true);
        }
    MARK_END();
}
