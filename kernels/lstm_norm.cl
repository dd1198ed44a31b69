// Layer norm's sums over all the cells of a session, which lie in many work-items.

#if LAYER_NORM

// A CPU's one warp takes every block. On a GPU, BLOCKS divides WARPS, so a warp has the same block in all its units.
#define BLOCK_STEP (WARPS == 1 ? 1 : BLOCKS)
#define PARTS (WARPS / BLOCK_STEP * ROW_PARTS)

#define MEMBER_WORDS (PLANES * 2 * (int)sizeof(moment) / 4)

// Shares every session's gates from `first` to `last` among the work-items.
#define EACH_GATE_OF_SESSION(index)                                                         \
    for (int index = get_local_id(0); index < GROUP_SESSIONS * PLANES; index += GROUP_SIZE) \
        if (index % PLANES >= first && index % PLANES <= last)

typedef struct {
    statistics of[GROUP_SESSIONS][PLANES];
    moment parts[PARTS][GROUP_SESSIONS][PLANES][2];
    moment members[GROUP_SESSIONS][TEAM][PLANES][2];
} norm_workspace;

// Leaves the statistics of gates `first` to `last` in `norm->of`. Every work-item of the group must call it.
INLINE void measure_gates(__private team_link *team, SHARED norm_workspace *norm, sums gates[UNITS][SLOTS][PLANES],
                          const int first, const int last) {
    EACH(pass, NORM_PASSES) {
        for (int block = WARP % BLOCK_STEP; block < BLOCKS; block += BLOCK_STEP) {
            EACH(slot, SLOTS) {
                const int session = block * BLOCK + SLOT_SESSION(slot);
                moments sum[PLANES] = {0}, squares[PLANES] = {0};
                EACH_UNIT_LOOSELY(unit)
                    EACH(gate, PLANES) {
                        if (gate < first || gate > last || UNIT_BLOCK(unit) != block) continue;
                        const moments value = moment_of(gates[unit][slot][gate], &norm->of[session][gate], pass,
                                                        UNIT_CELL(unit) + LANE_INDEX < CELLS);
                        sum[gate] += value;
                        squares[gate] += square(value);
                    }
                EACH(gate, PLANES) {
                    if (gate < first || gate > last) continue;
#if !FLOATING && LANES == 1 && UNITS <= 16
                    // A warp's sum then fits 24 bits and its squares 38, so one word carries both between work-items.
                    const long both = sum_tile_rows((squares[gate] << 24) + sum[gate]);
                    const long tile_sum = both << 40 >> 40, tile_squares = (both - tile_sum) >> 24;
#else
                    const moment tile_sum = sum_tile_rows(sum[gate]), tile_squares = sum_tile_rows(squares[gate]);
#endif
                    if (TILE_ROW < ROW_PARTS) {
                        norm->parts[WARP / BLOCK_STEP * ROW_PARTS + TILE_ROW][session][gate][0] = tile_sum;
                        norm->parts[WARP / BLOCK_STEP * ROW_PARTS + TILE_ROW][session][gate][1] = tile_squares;
                    }
                }
            }
        }
        SYNC();
        EACH_GATE_OF_SESSION(index) {
            const int session = index / PLANES, gate = index % PLANES;
            moment sum = 0, squares = 0;
            for (int part = 0; part < PARTS; ++part) {
                sum += norm->parts[part][session][gate][0];
                squares += norm->parts[part][session][gate][1];
            }
            norm->members[session][MEMBER][gate][0] = sum;
            norm->members[session][MEMBER][gate][1] = squares;
        }
#if TEAM > 1
        SYNC();
        exchange(team, norm->members, TEAM * MEMBER_WORDS, MEMBER_WORDS, TEAM * MEMBER_WORDS, true);
#endif
        EACH_GATE_OF_SESSION(index) {
            const int session = index / PLANES, gate = index % PLANES;
            moment sum = 0, squares = 0;
            for (int member = 0; member < TEAM; ++member) {
                sum += norm->members[session][member][gate][0];
                squares += norm->members[session][member][gate][1];
            }
            finish_statistics(&norm->of[session][gate], gate, sum, squares, pass);
        }
        SYNC();
    }
}

INLINE void normalise_gates(SHARED const norm_workspace *norm, global const NUMBER *channels, sums gates[SLOTS][PLANES],
                            const int unit, const int first, const int last) {
    sums scale[PLANES], bias[PLANES];
    LOAD_CHANNELS(scale, NORM_WEIGHT, UNIT_TILE(unit));
    LOAD_CHANNELS(bias, NORM_BIAS, UNIT_TILE(unit));
    EACH(slot, SLOTS)
        EACH(gate, PLANES) {
            if (gate < first || gate > last) continue;
            SHARED const statistics *of = &norm->of[UNIT_SESSION(unit, slot)][gate];
            gates[slot][gate] = normalise(gate, gates[slot][gate], of, scale[gate], bias[gate]);
        }
}

#endif
