// The projection that follows wide_gates.cl. Its result is both the layer's output and its state.

KERNEL wide_projection(BATCH_ARGUMENTS, global const weight *RESTRICT weights, global const NUMBER *RESTRICT channels,
                       global const short *RESTRICT tables, global const operand *RESTRICT operands) {
    WIDE_PARTS(parts);
    if (batch.sessions == 0 || FOUND_STALL()) return;
    const int first = FIRST_ROW((int)batch.sessions), tile = FIRST_TILE(PROJECTION_TILES);
    sums total[WARP_TILES][PLANES][SLOTS];
    EACH(own, WARP_TILES) start_sums(total[own], channels, PROJECTION_BIAS, tile + own);
    multiply_wide(total, weights + PROJECTION_START + (size_t)tile * PROJECTION_TILE,
                  OPERAND(first, INPUT_DEPTH + STATE_DEPTH), HIDDEN_DEPTH, parts);
    EACH(own, WARP_TILES) finish_sums(total[own], channels, PROJECTION_BIAS, tile + own);
    EACH(slot, SLOTS) {
        const int session = first + SLOT_SESSION(slot);
        if (!OWNS_SUMS || session >= batch.sessions) continue;
        EACH(own, WARP_TILES) {
            sums values[PLANES];
            EACH(plane, PLANES) {
                values[plane] = projected_state(tables, total[own][plane][slot]);
                if (!ALL_FINITE(values[plane])) REPORT_FAULT(session, 0);
            }
            store_planes((global OUTPUT_TYPE *)(TARGET_STATE(session) + STATE_OFFSET), tile + own, values);
            store_output_planes(batch, output_buffer, session, tile + own, values, true);
        }
    }
    MARK_END();
}
