// One step of a large LSTM's cells for many sessions. With a projection, wide_projection.cl finishes the step.
// Assumes an LSTM_CELL, no LAYER_NORM, and no DEPTH_SPLITS.

#define EACH_SUM(own, gate, slot) \
    EACH(own, WARP_TILES)         \
        EACH(slot, SLOTS)         \
            EACH(gate, PLANES)
#define OWN_SESSION(slot) min(first + SLOT_SESSION(slot), (int)batch.sessions - 1)
#define OWN_CELL(own) ((tile + (own)) * TILE_ROWS + TILE_ROW)
#define CELL_IN(row, own) ((global CELL_TYPE *)((row) + CELL_OFFSET))[OWN_CELL(own)]

KERNEL wide_gates(BATCH_ARGUMENTS, global const weight *RESTRICT weights, global const NUMBER *RESTRICT channels,
                  global const short *RESTRICT tables, global operand *operands) {
#if !FLOATING
    // An integer input term is rescaled by itself, and no registers are left to hold it meanwhile.
    local short4 terms[WARP_TILES][SLOTS][GROUP_SIZE];
#endif
    if (batch.sessions == 0 || FOUND_STALL()) return;
    const int first = FIRST_ROW((int)batch.sessions), tile = FIRST_TILE(TILES);
    sums total[WARP_TILES][PLANES][SLOTS];
    EACH(own, WARP_TILES) start_sums(total[own], channels, INPUT_BIAS, tile + own);
    multiply_wide(total, weights + (size_t)tile * INPUT_TILE, OPERAND(first, 0), INPUT_DEPTH, 0);
    EACH(own, WARP_TILES) {
#if FLOATING
        // The recurrent product adds to the same sums, so they change to its scale. That of padding is 0.
        sums scale[PLANES] = {1, 1, 1, 1};
        if (SCALES) LOAD_SCALES(scale, RECURRENT_BIAS, tile + own);
        finish_sums(total[own], channels, INPUT_BIAS, tile + own);
        EACH(gate, PLANES)
            EACH(slot, SLOTS) total[own][gate][slot] *= scale[gate] > 0 ? 1 / scale[gate] : 0;
#else
        EACH(slot, SLOTS) {
            int term[PLANES];
            EACH(gate, PLANES) term[gate] = input_term(tables, gate, total[own][gate][slot]);
            terms[own][slot][get_local_id(0)] = (short4)(term[0], term[1], term[2], term[3]);
        }
        start_sums(total[own], channels, RECURRENT_BIAS, tile + own);
#endif
    }
    multiply_wide(total, weights + RECURRENT_START + (size_t)tile * RECURRENT_TILE, OPERAND(first, INPUT_DEPTH),
                  STATE_DEPTH, 0);

    // All loads come before the first store to the pool, or each would wait for the one before.
    sums cells[WARP_TILES][SLOTS];
    uint idle = 0;
    EACH(slot, SLOTS) {
        global uchar *source = SOURCE_STATE(OWN_SESSION(slot));
        EACH(own, WARP_TILES) cells[own][slot] = CELL_IN(source, own);
        idle |= IS_IDLE(source, 0) << slot;
    }
    EACH(own, WARP_TILES) finish_sums(total[own], channels, RECURRENT_BIAS, tile + own);
    EACH(slot, SLOTS) {
        const int session = first + SLOT_SESSION(slot);
        if (session >= batch.sessions) continue;
        global uchar *target = TARGET_STATE(session);
        EACH(own, WARP_TILES) {
            sums gates[PLANES], peephole[PLANES], cell = cells[own][slot];
#if FLOATING
            EACH(gate, PLANES) gates[gate] = total[own][gate][slot];
#else
            const short4 stored = terms[own][slot][get_local_id(0)];
            const int term[PLANES] = {stored.x, stored.y, stored.z, stored.w};
            EACH(gate, PLANES) gates[gate] = add_recurrent_term(tables, gate, term[gate], total[own][gate][slot]);
#endif
            if (PEEPHOLE) LOAD_CHANNELS(peephole, PEEPHOLE_WEIGHT, tile + own);
            EACH(gate, CELL_GATE) {
                if (PEEPHOLE && gate >= CIFG) gates[gate] = add_peephole_term(gate, gates[gate], peephole[gate], cell);
            }
            cell = idle >> slot & 1 ? 0 : next_cell(tables, gates, cell);
            if (PEEPHOLE)
                gates[OUTPUT_GATE] = add_peephole_term(OUTPUT_GATE, gates[OUTPUT_GATE], peephole[OUTPUT_GATE], cell);
            const sums hidden = hidden_state(tables, gates[OUTPUT_GATE], cell);
            CELL_IN(target, own) = cell;
            if (!ALL_FINITE(cell) || !ALL_FINITE(hidden)) REPORT_FAULT(session, 0);
#if PROJECTION
            store_operands(OPERAND(session, INPUT_DEPTH + STATE_DEPTH + OWN_CELL(own)), hidden);
#else
            if (CELLS % TILE_ROWS && OWN_CELL(own) >= CELLS) continue;
            ((global OUTPUT_TYPE *)(target + STATE_OFFSET))[OWN_CELL(own)] = hidden;
            const size_t place = (size_t)session * OUTPUTS + OWN_CELL(own);
#if HALVES
            if (batch.modes & NARROW_OUTPUT) {
                store_halves(BATCH_OUTPUT(half) + place, hidden, 1);
                continue;
            }
#endif
            BATCH_OUTPUT(OUTPUT_TYPE)[place] = hidden;
#endif
        }
        if (OWN_CELL(0) == 0) COUNT_IDLE_STEPS(session, 1);
    }
    MARK_END();
}
