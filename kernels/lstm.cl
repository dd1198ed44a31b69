// A whole LSTM layer in one launch, with every option. A team of groups, often of one, owns GROUP_SESSIONS sessions.
// CELL_KIND makes it a GRU or a plain RNN instead.

// With RESIDENT this starts to copy the member's tiles to `area`.
INLINE member_weights find_weights(global const weight *weights, SHARED uchar *area) {
    const int first = MEMBER * MEMBER_TILES, first_projected = min(MEMBER * MEMBER_PROJECTION_TILES, PROJECTION_TILES);
    global const weight *input = weights + (size_t)first * INPUT_TILE;
    global const weight *recurrent = weights + RECURRENT_START + (size_t)first * RECURRENT_TILE;
    global const weight *projection = weights + PROJECTION_START + (size_t)first_projected * PROJECTION_TILE;
#if RESIDENT
    const int tiles = min(MEMBER_TILES, TILES - first);
    const int projected = min(MEMBER_PROJECTION_TILES, PROJECTION_TILES - first_projected);
    local weight *own_input = (local weight *)area;
    local weight *own_recurrent = own_input + (SEQUENCE ? 0 : MEMBER_TILES * INPUT_TILE);
    local weight *own_projection = own_recurrent + MEMBER_TILES * RECURRENT_TILE;
    if (!SEQUENCE) start_weight_copy(own_input, input, tiles * INPUT_TILE);
    start_weight_copy(own_recurrent, recurrent, tiles * RECURRENT_TILE);
    if (PROJECTION) start_weight_copy(own_projection, projection, projected * PROJECTION_TILE);
    const member_weights own = {own_input, own_recurrent, own_projection};
#else
    const member_weights own = {input, recurrent, projection};
#endif
    return own;
}

// With fewer units than warps, GATE_SPLITS warps each take a part of a unit's depth, and a barrier later the unit's own
// warp adds those up. Each of a step's two products has its own parts.
typedef JOIN(NUMBER, 4) plane_sums;
#define MEMBER_UNITS (MEMBER_TILES * BLOCKS)
#define GATE_PART(product, warp, slot) \
    ((SHARED plane_sums *)parts)[(((RECURRENT_BIAS - (product)) * WARPS + (warp)) * SLOTS + (slot)) * WARP_SIZE + LANE]

#if GATE_SPLITS > 1
INLINE void share_gate_product(SHARED uchar *parts, const int biases, WEIGHT_SPACE const weight *weights,
                               SHARED const operand *rows, const int stride, const int depth) {
    const int part_depth = ROUND_UP(DIVIDE_UP(depth, GATE_SPLITS), CHUNK), start = WARP / MEMBER_UNITS * part_depth;
    // A warp without a tile repeats another's. With no branch, a sequence's few weights stay in registers.
    const int turn = min(WARP % MEMBER_UNITS / BLOCKS, TILES - 1 - MEMBER * MEMBER_TILES);
    const bool is_even = part_depth * WARPS == depth * MEMBER_UNITS;
    sums total[PLANES][SLOTS] = {{0}};
    multiply(total, weights + ((size_t)turn * depth + start) * TILE_CHANNELS,
             rows + WARP % BLOCKS * BLOCK * stride + start, stride,
             is_even ? part_depth : min(part_depth, depth - start), FIRST_PLANE);
    EACH(slot, SLOTS) {
        GATE_PART(biases, WARP, slot) = (plane_sums)(total[0][slot], total[1][slot], total[2][slot], total[3][slot]);
    }
}
#endif

INLINE void gate_product(sums total[PLANES][SLOTS], global const NUMBER *channels, const int biases, const int tile,
                         WEIGHT_SPACE const weight *tile_weights, SHARED const operand *block, const int stride,
                         const int depth, SHARED uchar *parts) {
    start_sums(total, channels, biases, tile);
#if GATE_SPLITS > 1
    EACH(split, GATE_SPLITS)
        EACH(slot, SLOTS) {
            const plane_sums part = GATE_PART(biases, split * MEMBER_UNITS + WARP, slot);
            total[0][slot] += part.x, total[1][slot] += part.y, total[2][slot] += part.z, total[3][slot] += part.w;
        }
#else
    multiply(total, tile_weights, block, stride, depth, FIRST_PLANE);
#endif
    finish_sums(total, channels, biases, tile);
}

INLINE void add_peepholes(global const NUMBER *channels, sums gates[SLOTS][PLANES], const sums cells[SLOTS],
                          const int unit, const int first, const int last) {
    if (!PEEPHOLE) return;
    sums peephole[PLANES];
    LOAD_CHANNELS(peephole, PEEPHOLE_WEIGHT, UNIT_TILE(unit));
    EACH(slot, SLOTS)
        EACH(gate, PLANES) {
            if (gate >= first && gate <= last)
                gates[slot][gate] = add_peephole_term(gate, gates[slot][gate], peephole[gate], cells[slot]);
        }
}

// The output gate's peephole sees the new cell.
INLINE void update_cells(global const short *tables, global const NUMBER *channels, sums gates[SLOTS][PLANES],
                         sums cells[SLOTS], const int unit) {
    EACH(slot, SLOTS) cells[slot] = next_cell(tables, gates[slot], cells[slot]);
    add_peepholes(channels, gates, cells, unit, OUTPUT_GATE, OUTPUT_GATE);
}

INLINE void store_hidden(global const short *tables, SHARED operand *hidden, sums gates[SLOTS][PLANES],
                         const sums cells[SLOTS], const int unit) {
    EACH(slot, SLOTS) {
        store_operands(hidden + UNIT_SESSION(unit, slot) * HIDDEN_STRIDE + UNIT_CELL(unit),
                       hidden_state(tables, gates[slot][OUTPUT_GATE], cells[slot]));
    }
}

// Every work-item must call it. With fewer units than warps, SPLITS warps each take a part of a unit's depth.
INLINE void project(WEIGHT_SPACE const weight *weights, global const NUMBER *channels, global const short *tables,
                    SHARED const operand *hidden, SHARED operand *state, SHARED sums *parts) {
    const int units = MEMBER_PROJECTION_TILES * BLOCKS, part_depth = ROUND_UP(DIVIDE_UP(HIDDEN_DEPTH, SPLITS), CHUNK);
#pragma unroll 1
    for (int turn = 0; turn < DIVIDE_UP(units * SPLITS, WARPS); ++turn) {
        const int unit = (turn * WARPS + WARP) % units, split = (turn * WARPS + WARP) / units;
        const int tile = MEMBER * MEMBER_PROJECTION_TILES + unit / BLOCKS, first_place = unit % BLOCKS * BLOCK;
        const bool busy = split < SPLITS && tile < PROJECTION_TILES;
        sums total[PLANES][SLOTS] = {{0}};
        if (busy) {
            const int start = SPLITS > 1 ? split * part_depth : 0;
            if (SPLITS == 1 || split == 0) start_sums(total, channels, PROJECTION_BIAS, tile);
            multiply(total, weights + (size_t)(unit / BLOCKS) * PROJECTION_TILE + start * TILE_CHANNELS,
                     hidden + first_place * HIDDEN_STRIDE + start, HIDDEN_STRIDE,
                     part_depth * SPLITS == HIDDEN_DEPTH ? part_depth : min(part_depth, HIDDEN_DEPTH - start), 0);
        }
#if SPLITS > 1
        add_parts(total, parts, unit, units, split, SPLITS, busy);
#endif
        if (busy && split == 0) {
            finish_sums(total, channels, PROJECTION_BIAS, tile);
            EACH(slot, SLOTS)
                EACH(plane, PLANES) {
                    SHARED operand *row = state + (first_place + SLOT_SESSION(slot)) * STATE_STRIDE;
                    store_operands(row + tile * TILE_CHANNELS + TILE_CHANNEL(plane),
                                   projected_state(tables, total[plane][slot]));
                }
        }
    }
}

// Stores this member's part of a session's output state, and returns whether that was finite. In a sequence every
// member has the whole state, so they take turns and write long runs.
INLINE bool store_state(global void *to, SHARED const operand *state, const int place, const bool as_halves) {
    SHARED const operand *from = state + place * STATE_STRIDE;
    if (TEAM == 1 || SEQUENCE)
        return place % TEAM != MEMBER || unstage_row(to, 0, from, OUTPUTS, PIECE(OUTPUTS), as_halves);
    const int first = MEMBER * MEMBER_OUTPUTS, size = min(MEMBER_OUTPUTS, OUTPUTS - first);
    return unstage_row(to, first, from, size, PIECE(OUTPUTS | MEMBER_OUTPUTS), as_halves);
}

// A group's places past the end of the batch work on zeros or on its last session's values, and store nothing.
#define SESSION(place) max(min(first_session + (place), (int)batch.sessions - 1), 0)
#define IN_BATCH(place) ((place) < stored_places)
#define EACH_PLACE(place) for (int place = WARP; place < GROUP_SESSIONS; place += WARPS)

// The unit's cells in a vector of a session's state.
#define UNIT_STATE(row, offset, unit) ((global CELL_TYPE *)((row) + (offset)) + UNIT_CELL(unit))

#define LOAD_CELLS(unit)                                                                     \
    EACH(slot, SLOTS) {                                                                      \
        global uchar *row = SOURCE_STATE(SESSION(UNIT_SESSION(unit, slot)));                 \
        cells[KEPT(unit)][slot] = CONVERT(NUMBER, LOAD(UNIT_STATE(row, CELL_OFFSET, unit))); \
    }

#define STORE_CELLS(unit)                                                                                         \
    EACH(slot, SLOTS) {                                                                                           \
        if (!IN_BATCH(UNIT_SESSION(unit, slot))) continue;                                                        \
        const int session = first_session + UNIT_SESSION(unit, slot);                                             \
        STORE(CONVERT(CELL_TYPE, cells[KEPT(unit)][slot]), UNIT_STATE(TARGET_STATE(session), CELL_OFFSET, unit)); \
        if (!ALL_FINITE(cells[KEPT(unit)][slot])) REPORT_FAULT(session, batch.steps - 1);                         \
    }

// A unit's input terms in a step of a sequence. A work-item with registers to spare loads them a step ahead.
#define TERMS(unit, slot, step)                                                                            \
    (BATCH_INPUT(HOISTED_TYPE) + ((size_t)SESSION(UNIT_SESSION(unit, slot)) * steps + (step)) * CHANNELS + \
     UNIT_TILE(unit) * TILE_CHANNELS)
#define LOOKS_AHEAD (SEQUENCE && LANES == 1 && UNITS == 1 && SLOTS == 1)
typedef JOIN(HOISTED_TYPE, 4) plane_terms;
#define LOOK_AHEAD(unit, step) \
    EACH(slot, SLOTS) ahead[slot] = ((global const plane_terms *)TERMS(unit, slot, step))[TILE_ROW]

// For debugging, the state may have four more vectors, GATE_BYTES apart, that take the last step's gate values.
#ifdef GATES_OFFSET
#define TRACE_GATES(unit, values)                                                                             \
    EACH(slot, SLOTS)                                                                                         \
        EACH(gate, PLANES) {                                                                                  \
            if (!IN_BATCH(UNIT_SESSION(unit, slot))) continue;                                                \
            global uchar *row = TARGET_STATE(first_session + UNIT_SESSION(unit, slot));                       \
            STORE(gate_value(gate, (values)[slot]), UNIT_STATE(row, GATES_OFFSET + gate * GATE_BYTES, unit)); \
        }
#else
#define TRACE_GATES(unit, values)
#endif

#define STAY_IDLE(unit, step)                                                                             \
    EACH(slot, SLOTS) {                                                                                   \
        if (IS_IDLE(SOURCE_STATE(SESSION(UNIT_SESSION(unit, slot))), step)) cells[KEPT(unit)][slot] = 0; \
    }

// Assumes that no target row is also a source row, and steps == 1 unless SEQUENCE.
KERNEL lstm(BATCH_ARGUMENTS, global const weight *RESTRICT weights, global const NUMBER *RESTRICT channels,
            global const short *RESTRICT tables, global uchar *spill) {
#if SPILL
    global uchar *workspace = spill + get_group_id(0) * WORKSPACE_BYTES;
#else
    LOCAL_ARRAY(uchar, workspace, WORKSPACE_BYTES);
#endif
    SHARED operand *input = (SHARED operand *)(workspace + INPUT_AREA);
    SHARED operand *state = (SHARED operand *)(workspace + STATE_AREA);
    SHARED operand *hidden = (SHARED operand *)(workspace + HIDDEN_AREA);
    SHARED uchar *parts = workspace + PARTS_AREA;
    const int first_session = TEAM_INDEX * GROUP_SESSIONS, steps = SEQUENCE ? batch.steps : 1;
    team_link team = {team_memory, FLAGS, batch.last_tag, min(GROUP_SESSIONS, (int)batch.sessions - first_session)};
    const bool stalled = FOUND_STALL();
    sums cells[KEEPS_UNITS ? UNITS : 1][SLOTS],
        gates[LAYER_NORM ? UNITS : 1][SLOTS][PLANES] __attribute__((aligned(16 * LANES)));

    const member_weights own = find_weights(weights, workspace + WEIGHT_AREA);
#if !SEQUENCE
    RELAY_INPUT(batch.sessions * INPUTS * (batch.modes & NARROW_INPUT ? 2 : sizeof(signal)));
#endif
    // Row numbers may lie in the host's memory. This fetches them into the cache while the input crosses too.
    const int some_row =
        LANES == 1 && !SEQUENCE ? ROW_NUMBER(SESSION(LANE % GROUP_SESSIONS), WARP % 2) : 0;
#if !SEQUENCE
    AWAIT_BUS();
    STAGE_INPUT(input, INPUT_STRIDE, GROUP_SESSIONS, INPUT_DEPTH, PIECE(INPUTS), place < team.places && k < INPUTS,
                (size_t)(first_session + place) * INPUTS + k);
#endif
    STAGE_ROWS(state, STATE_STRIDE, GROUP_SESSIONS, STATE_DEPTH, PIECE(OUTPUTS), place < team.places && k < OUTPUTS,
               (global const signal *)(SOURCE_STATE(first_session + place) + STATE_OFFSET) + k);
    EACH_PLACE(place) {
        for (int k = CELLS + LANE; k < HIDDEN_DEPTH; k += WARP_SIZE) hidden[place * HIDDEN_STRIDE + k] = 0;
    }
    if (KEEPS_UNITS)
        EACH_UNIT(unit) LOAD_CELLS(unit);
#if LOOKS_AHEAD
    plane_terms ahead[SLOTS];
    EACH_UNIT(unit) LOOK_AHEAD(unit, 0);
#endif
#if RESIDENT
    finish_weight_copies();
#endif
    SYNC();
    if (!SEQUENCE) LEAVE_BUS();
    const int stored_places = stalled || some_row < 0 ? 0 : team.places;

    for (int step = 0; step < steps; ++step) {
#if GATE_SPLITS > 1
        if (!SEQUENCE) share_gate_product(parts, INPUT_BIAS, own.input, input, INPUT_STRIDE, INPUT_DEPTH);
        share_gate_product(parts, RECURRENT_BIAS, own.recurrent, state, STATE_STRIDE, STATE_DEPTH);
        SYNC();
#endif
        EACH_UNIT_OF_STEP(unit, step) {
            const int tile = UNIT_TILE(unit), block_start = UNIT_BLOCK(unit) * BLOCK;
            __private sums(*mine)[PLANES] = gates[LAYER_NORM ? unit : 0];
            sums total[PLANES][SLOTS];
            if (!KEEPS_UNITS) LOAD_CELLS(unit);
#if LOOKS_AHEAD
            EACH(slot, SLOTS) {
                mine[slot][0] = ahead[slot].x, mine[slot][1] = ahead[slot].y;
                mine[slot][2] = ahead[slot].z, mine[slot][3] = ahead[slot].w;
            }
            LOOK_AHEAD(unit, min(step + 1, steps - 1));
#elif SEQUENCE
            EACH(slot, SLOTS) LOAD_PLANES(mine[slot], NUMBER, HOISTED_TYPE, TERMS(unit, slot, step));
#else
            gate_product(total, channels, INPUT_BIAS, tile, own.input + (size_t)UNIT_TURN(unit) * INPUT_TILE,
                         input + block_start * INPUT_STRIDE, INPUT_STRIDE, INPUT_DEPTH, parts);
            EACH(slot, SLOTS)
                EACH(gate, PLANES) mine[slot][gate] = input_term(tables, gate, total[gate][slot]);
#endif
            gate_product(total, channels, RECURRENT_BIAS, tile,
                         own.recurrent + (size_t)UNIT_TURN(unit) * RECURRENT_TILE, state + block_start * STATE_STRIDE,
                         STATE_STRIDE, STATE_DEPTH, parts);
            EACH(slot, SLOTS)
                EACH(gate, PLANES) {
                    mine[slot][gate] = add_recurrent_term(tables, gate, mine[slot][gate], total[gate][slot]);
                }
#if CELL_KIND == GRU_CELL
            EACH(slot, SLOTS) mine[slot][CANDIDATE_RECURRENT] = total[CANDIDATE_INPUT][slot];
#endif
            add_peepholes(channels, mine, cells[KEPT(unit)], unit, CIFG, FORGET_GATE);
            if (!LAYER_NORM) {
                update_cells(tables, channels, mine, cells[KEPT(unit)], unit);
                STAY_IDLE(unit, step);
                store_hidden(tables, hidden, mine, cells[KEPT(unit)], unit);
                TRACE_GATES(unit, mine);
            }
            if (!KEEPS_UNITS) STORE_CELLS(unit);
        }

#if LAYER_NORM
        // With a peephole the output gate waits for the new cell, so it is measured in a round of its own.
        SHARED norm_workspace *norm = (SHARED norm_workspace *)(workspace + NORM_AREA);
        const int last_early_gate = PEEPHOLE ? CELL_GATE : OUTPUT_GATE;
        measure_gates(&team, norm, gates, CIFG, last_early_gate);
        EACH_UNIT(unit) {
            normalise_gates(norm, channels, gates[unit], unit, CIFG, last_early_gate);
            update_cells(tables, channels, gates[unit], cells[unit], unit);
            STAY_IDLE(unit, step);
        }
#if PEEPHOLE
        measure_gates(&team, norm, gates, OUTPUT_GATE, OUTPUT_GATE);
#endif
        EACH_UNIT(unit) {
            if (PEEPHOLE) normalise_gates(norm, channels, gates[unit], unit, OUTPUT_GATE, OUTPUT_GATE);
            store_hidden(tables, hidden, gates[unit], cells[unit], unit);
            TRACE_GATES(unit, gates[unit]);
        }
#endif
        SYNC();

#if PROJECTION || SEQUENCE
        exchange(&team, hidden, WORDS(HIDDEN_STRIDE), WORDS(MEMBER_TILES * TILE_ROWS), WORDS(TILES * TILE_ROWS),
                 SEQUENCE || MEMBER * MEMBER_PROJECTION_TILES < PROJECTION_TILES);
#endif
#if PROJECTION
        project(own.projection, channels, tables, hidden, state, (SHARED sums *)parts);
        SYNC();
#if SEQUENCE
        exchange(&team, state, WORDS(STATE_STRIDE), WORDS(MEMBER_OUTPUTS), WORDS(PROJECTION_TILES * TILE_CHANNELS),
                 true);
#endif
#else
        SHARED operand *old_state = state;
        state = hidden;
        hidden = old_state;
#endif
        EACH_PLACE(place) {
            if (!IN_BATCH(place)) continue;
            const size_t index = (size_t)(first_session + place) * steps + step;
            const bool as_halves = HALVES && batch.modes & NARROW_OUTPUT;
            global uchar *row = BATCH_OUTPUT(uchar) + index * OUTPUTS * (as_halves ? 2 : sizeof(signal));
            if (!store_state(row, state, place, as_halves)) REPORT_FAULT(first_session + place, step);
        }
    }

    if (KEEPS_UNITS)
        EACH_UNIT(unit) STORE_CELLS(unit);
#if CELL_KIND == LSTM_CELL  // the others' cells are their state
    EACH_PLACE(place) {
        if (IN_BATCH(place)) store_state(TARGET_STATE(first_session + place) + STATE_OFFSET, state, place, false);
        if (IN_BATCH(place) && MEMBER == 0 && LANE == 0) COUNT_IDLE_STEPS(first_session + place, steps);
    }
#endif
    MARK_END();
}
