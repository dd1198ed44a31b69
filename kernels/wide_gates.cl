// One step of a large LSTM's cells for many sessions. With a projection, wide_projection.cl finishes the step.
// Assumes an LSTM_CELL and no LAYER_NORM. A tile is one cell, and a work-item moves a run of four at a time.

#define OWN_RUNS (OWN_TILES / TILE_RUN)
#define RUN_EXISTS(run) TILE_EXISTS((run) * TILE_RUN, TILES)
#define RUN_INDEX(run) (NEAREST_TILE((run) * TILE_RUN, TILES) / TILE_RUN)
#define OWN_SESSION(slot) SLOT_ROW(slot, batch.sessions)
typedef JOIN(CELL_TYPE, 4) cell_run;
#define CELLS_IN(row, run) ((global cell_run *)((row) + CELL_OFFSET))[RUN_INDEX(run)]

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

INLINE void store_hidden_run(global operand *to, const sums values[TILE_RUN]) {
#if FLOATING
    store_piece(to, (float4)(values[0], values[1], values[2], values[3]), 4);
#else
    *(global char4 *)to = (char4)(values[0], values[1], values[2], values[3]);
#endif
}

KERNEL wide_gates(BATCH_ARGUMENTS, global const uint4 *RESTRICT weights, global const NUMBER *RESTRICT channels,
                  global const short *RESTRICT tables) {
    if (batch.sessions == 0 || FOUND_STALL()) return;
    START_WIDE(weights);
    global uchar *sources[SLOTS];
    wide_row states[SLOTS];
    EACH(slot, SLOTS) {
        sources[slot] = SOURCE_STATE(OWN_SESSION(slot));
        states[slot] = (wide_row){sources[slot] + STATE_OFFSET, 0, OUTPUTS};
    }
    wide_sums total;
    EACH_TILE(own) start_sums(total[own], channels, INPUT_BIAS, NEAREST_TILE(own, TILES));
    multiply_input(total, held, weights, batch, input_buffer);
    EACH(slot, SLOTS) {
        prefetch_line(states[slot].start + LANE % 4 * 128 % (OUTPUTS * sizeof(signal)));
        EACH(run, OWN_RUNS) prefetch_line(&CELLS_IN(sources[slot], run));
    }
#if !FLOATING
    // An integer input term is rescaled by itself. Four of them are held in two registers meanwhile.
    uint2 terms[OWN_TILES][SLOTS];
#endif
    EACH_TILE(own) {
        const int tile = NEAREST_TILE(own, TILES);
#if FLOATING
        // The recurrent product adds to the same sums, so they change to its scale. That of padding is 0.
        sums scale[PLANES] = {1, 1, 1, 1};
        if (SCALES) LOAD_SCALES(scale, RECURRENT_BIAS, tile);
        finish_sums(total[own], channels, INPUT_BIAS, tile);
        EACH(gate, PLANES)
            EACH(slot, SLOTS) total[own][gate][slot] *= scale[gate] > 0 ? 1 / scale[gate] : 0;
#else
        EACH(slot, SLOTS) {
            int term[PLANES];
            EACH(gate, PLANES) term[gate] = input_term(tables, gate, total[own][gate][slot]);
            terms[own][slot] = as_uint2((short4)(term[0], term[1], term[2], term[3]));
        }
        start_sums(total[own], channels, RECURRENT_BIAS, tile);
#endif
    }
    multiply_wide(total, held, weights, STAGES_OF(INPUTS), STAGES_OF(OUTPUTS), states, sizeof(signal), OUTPUTS);

    // The loads come first. The compiler cannot move one past a store, so each run would wait for the one before.
    cell_run before[OWN_RUNS][SLOTS];
    global uchar *targets[SLOTS];
    uint idle = 0, faults = 0;
    EACH(slot, SLOTS) {
        EACH(run, OWN_RUNS) before[run][slot] = CELLS_IN(sources[slot], run);
        targets[slot] = TARGET_STATE(OWN_SESSION(slot));
        idle |= IS_IDLE(sources[slot], 0) << slot;
    }
    sums cells[OWN_RUNS][SLOTS][TILE_RUN], hidden[OWN_RUNS][SLOTS][TILE_RUN], peephole[PLANES];
    EACH_TILE(own) {
        const int tile = NEAREST_TILE(own, TILES), run = own / TILE_RUN, place = own % TILE_RUN;
        finish_sums(total[own], channels, RECURRENT_BIAS, tile);
        if (PEEPHOLE) LOAD_CHANNELS(peephole, PEEPHOLE_WEIGHT, tile);
        EACH(slot, SLOTS) {
            sums gates[PLANES], cell = before[run][slot][place];
            EACH(gate, PLANES) gates[gate] = total[own][gate][slot];
#if !FLOATING
            const short4 term = as_short4(terms[own][slot]);
            EACH(gate, PLANES) gates[gate] = add_recurrent_term(tables, gate, term[gate], gates[gate]);
#endif
            hidden[run][slot][place] = step_cell(tables, gates, peephole, &cell, idle >> slot & 1);
            cells[run][slot][place] = cell;
            faults |= (RUN_EXISTS(run) & !(ALL_FINITE(cell) & ALL_FINITE(hidden[run][slot][place]))) << slot;
        }
    }
    EACH(slot, SLOTS) {
        const size_t session = OWN_SESSION(slot);
        EACH(run, OWN_RUNS) {
            if (!RUN_EXISTS(run)) continue;
            __private const sums *cell = cells[run][slot], *values = hidden[run][slot];
            CELLS_IN(targets[slot], run) = (cell_run)(cell[0], cell[1], cell[2], cell[3]);
            if (PROJECTION) {
                store_hidden_run(BATCH_OUTPUT(operand) + session * HIDDEN_DEPTH + RUN_INDEX(run) * TILE_RUN, values);
            } else {
                // Four outputs are stored as a dense layer stores one tile.
                store_planes((global OUTPUT_TYPE *)(targets[slot] + STATE_OFFSET), RUN_INDEX(run), values);
                store_output_planes(batch, output_buffer, session, RUN_INDEX(run), values, true);
            }
        }
        if (faults >> slot & 1) REPORT_FAULT(session, 0);
        if (GROUP_INDEX == 0) COUNT_IDLE_STEPS(session, 1);
    }
}
