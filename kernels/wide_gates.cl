// One step of a large LSTM's cells for many sessions. With a projection, wide_projection.cl finishes the step.
// Assumes an LSTM_CELL, and no LAYER_NORM.

#define OWN_CELL(own) ((tile + (own)) * TILE_ROWS + TILE_ROW)
#define CELL_IN(row, own) ((global CELL_TYPE *)((row) + CELL_OFFSET))[OWN_CELL(own)]

// Takes a cell through its step, and returns its hidden state. The output gate's peephole sees the new cell.
INLINE sums step_cell(global const short *tables, sums gates[PLANES], const sums peephole[PLANES], __private sums *cell,
                      const bool is_idle) {
    EACH(gate, CELL_GATE) {
        if (PEEPHOLE && gate >= CIFG) gates[gate] = add_peephole_term(gate, gates[gate], peephole[gate], *cell);
    }
    const sums next = next_cell(tables, gates, *cell);
    *cell = is_idle ? 0 : next;
    if (PEEPHOLE) gates[OUTPUT_GATE] = add_peephole_term(OUTPUT_GATE, gates[OUTPUT_GATE], peephole[OUTPUT_GATE], *cell);
    return hidden_state(tables, gates[OUTPUT_GATE], *cell);
}

INLINE void store_output(const batch_shape batch, global uchar *output_buffer, const size_t place, const sums value) {
#if HALVES
    if (batch.modes & NARROW_OUTPUT) {
        store_halves(BATCH_OUTPUT(half) + place, value, 1);
        return;
    }
#endif
    BATCH_OUTPUT(OUTPUT_TYPE)[place] = value;
}

KERNEL wide_gates(BATCH_ARGUMENTS, global const weight *RESTRICT weights, global const NUMBER *RESTRICT channels,
                  global const short *RESTRICT tables, global operand *operands) {
#if !FLOATING
    // An integer input term is rescaled by itself, and no registers are left to hold it meanwhile.
    local short4 terms[WARP_TILES][SLOTS][GROUP_SIZE];
#endif
    if (batch.sessions == 0 || FOUND_STALL()) return;
    const int first = FIRST_ROW((int)batch.sessions), tile = FIRST_TILE(TILES);
    sums total[WARP_TILES][PLANES][SLOTS];
    EACH_TILE(own) start_sums(total[own], channels, INPUT_BIAS, tile + own);
    multiply_wide(total, weights + (size_t)tile * INPUT_TILE, OPERAND(first, 0), INPUT_DEPTH);
    EACH_TILE(own) {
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
                  STATE_DEPTH);

    // Loads, arithmetic and stores each have a loop without branches. In one loop, each cell would wait for the last.
    sums cells[WARP_TILES][SLOTS], hidden[WARP_TILES][SLOTS], peephole[PLANES];
    global uchar *targets[SLOTS];
    uint idle = 0, faults = 0;
    EACH(slot, SLOTS) {
        global uchar *source = SOURCE_STATE(SLOT_ROW(slot));
        EACH_TILE(own) cells[own][slot] = CELL_IN(source, own);
        idle |= IS_IDLE(source, 0) << slot;
    }
    EACH(slot, SLOTS) targets[slot] = TARGET_STATE(SLOT_ROW(slot));
    EACH_TILE(own) {
        finish_sums(total[own], channels, RECURRENT_BIAS, tile + own);
        if (PEEPHOLE) LOAD_CHANNELS(peephole, PEEPHOLE_WEIGHT, tile + own);
        EACH(slot, SLOTS) {
            sums gates[PLANES];
            EACH(gate, PLANES) gates[gate] = total[own][gate][slot];
#if !FLOATING
            const short4 stored = terms[own][slot][get_local_id(0)];
            const int term[PLANES] = {stored.x, stored.y, stored.z, stored.w};
            EACH(gate, PLANES) gates[gate] = add_recurrent_term(tables, gate, term[gate], gates[gate]);
#endif
            hidden[own][slot] = step_cell(tables, gates, peephole, &cells[own][slot], idle >> slot & 1);
            faults |= !(ALL_FINITE(cells[own][slot]) & ALL_FINITE(hidden[own][slot])) << slot;
        }
    }
    EACH(slot, SLOTS)
        EACH_TILE(own) {
            CELL_IN(targets[slot], own) = cells[own][slot];
            if (PROJECTION) {
                const int row = first + SLOT_SESSION(slot);
                store_operands(OPERAND(row, INPUT_DEPTH + STATE_DEPTH + OWN_CELL(own)), hidden[own][slot]);
            } else if (CELLS % TILE_ROWS == 0 || OWN_CELL(own) < CELLS) {
                ((global OUTPUT_TYPE *)(targets[slot] + STATE_OFFSET))[OWN_CELL(own)] = hidden[own][slot];
                store_output(batch, output_buffer, (size_t)SLOT_ROW(slot) * OUTPUTS + OWN_CELL(own), hidden[own][slot]);
            }
        }
    ROLLED for (int slot = 0; faults >> slot; ++slot) if (faults >> slot & 1) REPORT_FAULT(SLOT_ROW(slot), 0);
    MARK_END();
}
