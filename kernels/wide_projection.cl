// The projection that follows wide_gates.cl. Its result is both the layer's output and its state.

KERNEL wide_projection(BATCH_ARGUMENTS, global const uint4 *RESTRICT weights, global const NUMBER *RESTRICT channels,
                       global const short *RESTRICT tables) {
    if (batch.sessions == 0 || FOUND_STALL()) return;
    START_WIDE(weights);
    wide_row hidden[SLOTS];
    global uchar *targets[SLOTS];
    EACH(slot, SLOTS) {
        const int session = SLOT_ROW(slot, batch.sessions);
        hidden[slot] = (wide_row){BATCH_INPUT(uchar) + session * sizeof(operand) * HIDDEN_DEPTH, 0, TILES};
        targets[slot] = TARGET_STATE(session);
    }
    wide_sums total;
    EACH_TILE(own) start_sums(total[own], channels, PROJECTION_BIAS, NEAREST_TILE(own, PROJECTION_TILES));
    // The last piece may reach past the cells that were written, but only where integers meet weights of zero.
    multiply_wide(total, held, weights, 0, ALL_STAGES, hidden, sizeof(operand), HIDDEN_DEPTH);

    uint faults = 0;
    EACH_TILE(own) {
        if (!TILE_EXISTS(own, PROJECTION_TILES)) continue;
        finish_sums(total[own], channels, PROJECTION_BIAS, OWN_TILE(own));
        EACH(slot, SLOTS) {
            sums values[PLANES];
            EACH(plane, PLANES) {
                values[plane] = projected_state(tables, total[own][plane][slot]);
                faults |= !ALL_FINITE(values[plane]) << slot;
            }
            store_planes((global OUTPUT_TYPE *)(targets[slot] + STATE_OFFSET), OWN_TILE(own), values);
            store_output_planes(batch, output_buffer, SLOT_ROW(slot, batch.sessions), OWN_TILE(own), values, true);
        }
    }
    EACH(slot, SLOTS)
        if (faults >> slot & 1) REPORT_FAULT(SLOT_ROW(slot, batch.sessions), 0);
}
