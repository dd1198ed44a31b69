// The shape of an LSTM kernel's work. engine/lstm.py packs the constants and sizes the workspace to match.
//
// From the host: INPUTS, CELLS, OUTPUTS; the options CIFG, PEEPHOLE, LAYER_NORM, PROJECTION; the padded depths
// INPUT_DEPTH, STATE_DEPTH, HIDDEN_DEPTH; the workspace's strides and offsets; the state's offsets in a pool row.

#ifndef SEQUENCE
#define SEQUENCE 0  // loop over steps; the input is then each step's input term, which gemm.cl has computed
#endif
#ifndef BLOCKS
#define BLOCKS 1  // blocks of sessions in a group; they share each tile of weights while it is in cache
#endif
#ifndef SPLITS
#define SPLITS 1  // warps that share the depth of one unit of the projection
#endif
#ifndef GATE_SPLITS
#define GATE_SPLITS 1  // and of one unit of the gates
#endif
#ifndef SCALES
#define SCALES 0  // if set, each bias in `channels` has the scale of its row of weights this far behind it
#endif

#define LSTM_CELL 0
#define GRU_CELL 1
#define PLAIN_CELL 2
#ifndef CELL_KIND
#define CELL_KIND LSTM_CELL
#endif

// What each plane of a tile holds. A GRU resets only its candidate's recurrent sum, so that moves to the free plane.
enum { INPUT_GATE, FORGET_GATE, CELL_GATE, OUTPUT_GATE };
enum { CANDIDATE_RECURRENT, UPDATE_GATE, CANDIDATE_INPUT, RESET_GATE };
enum { PLAIN_SUM = 3 };
// The planes before it have no weights.
#define FIRST_PLANE (CELL_KIND == PLAIN_CELL ? PLAIN_SUM : CELL_KIND == GRU_CELL ? UPDATE_GATE : CIFG)
// The arrays in `channels`, each with one value for every gate of every cell. The projection's biases follow.
enum { INPUT_BIAS, RECURRENT_BIAS, PEEPHOLE_WEIGHT, NORM_WEIGHT, NORM_BIAS, PROJECTION_BIAS };

#define GROUP_SESSIONS (BLOCKS * BLOCK)
#define GROUP_INPUT_BYTES (GROUP_SESSIONS * INPUTS * sizeof(signal))
#define TILES TILES_FOR(PLANES * CELLS)
#define CHANNELS (TILES * TILE_CHANNELS)
#define PROJECTION_TILES TILES_FOR(OUTPUTS)

// Each member of a team has a run of tiles. A unit is one tile times one block, and warps take units in turn.
#define MEMBER_TILES DIVIDE_UP(TILES, TEAM)
#define MEMBER_PROJECTION_TILES DIVIDE_UP(PROJECTION_TILES, TEAM)
#define UNITS DIVIDE_UP(MEMBER_TILES *BLOCKS, WARPS)
#define UNIT_TURN(unit) (((unit) * WARPS + WARP) / BLOCKS)
#define UNIT_TILE(unit) (MEMBER * MEMBER_TILES + UNIT_TURN(unit))
#define UNIT_BLOCK(unit) (((unit) * WARPS + WARP) % BLOCKS)
#define UNIT_EXISTS(unit)                                                      \
    ((MEMBER_TILES * BLOCKS % WARPS == 0 || UNIT_TURN(unit) < MEMBER_TILES) && \
     (TILES % MEMBER_TILES == 0 || UNIT_TILE(unit) < TILES))
#define UNIT_SESSION(unit, slot) (UNIT_BLOCK(unit) * BLOCK + SLOT_SESSION(slot))
#define UNIT_CELL(unit) (UNIT_TILE(unit) * TILE_ROWS + TILE_ROW)

// The outputs that one member computes.
#define MEMBER_OUTPUTS (PROJECTION ? MEMBER_PROJECTION_TILES * TILE_CHANNELS : MEMBER_TILES * TILE_ROWS)
#define WORDS(operands) ((operands) * (int)sizeof(operand) / 4)

// What must outlive a pass over the units stays in private arrays; unrolling a few units keeps those in registers.
#define KEEPS_UNITS (SEQUENCE || LAYER_NORM || UNITS == 1)
#define KEPT(unit) (KEEPS_UNITS ? (unit) : 0)
#if KEEPS_UNITS && UNITS * SLOTS <= 8 && LANES == 1
#define EACH_UNIT(unit) \
    EACH(unit, UNITS)   \
        if (UNIT_EXISTS(unit))
#define EACH_UNIT_LOOSELY EACH_UNIT
#else
// For a loop with so little in it that several units' loads should be in flight.
#define EACH_UNIT_LOOSELY(unit) _Pragma("unroll 4") for (int unit = 0; unit < UNITS; ++unit) if (UNIT_EXISTS(unit))
#define EACH_UNIT(unit) _Pragma("unroll 1") for (int unit = 0; unit < UNITS; ++unit) if (UNIT_EXISTS(unit))
#endif

// A CPU walks the units to and fro, so that a step starts with the weights that the last one left in its cache.
#if LANES > 1 && SEQUENCE
#define EACH_UNIT_OF_STEP(unit, step)                                                                     \
    for (int left = UNITS, unit = (step) % 2 * (UNITS - 1); left > 0; --left, unit += 1 - (step) % 2 * 2) \
        if (UNIT_EXISTS(unit))
#else
#define EACH_UNIT_OF_STEP(unit, step) EACH_UNIT(unit)
#endif

// The three matrices, one after the other in `weights`, and the size of a tile of each.
#define INPUT_TILE (TILE_CHANNELS * INPUT_DEPTH)
#define RECURRENT_TILE (TILE_CHANNELS * STATE_DEPTH)
#define PROJECTION_TILE (TILE_CHANNELS * HIDDEN_DEPTH)
#define RECURRENT_START ((size_t)TILES * INPUT_TILE)
#define PROJECTION_START (RECURRENT_START + (size_t)TILES * RECURRENT_TILE)

// A member's own tiles of each.
typedef struct {
    WEIGHT_SPACE const weight *input, *recurrent, *projection;
} member_weights;

#define CHANNELS_OF(array, tile) (channels + (array) * CHANNELS + (tile) * TILE_CHANNELS)
#define LOAD_CHANNELS(values, array, tile) LOAD_PLANES(values, NUMBER, NUMBER, CHANNELS_OF(array, tile))

// A layer that waits for a look-ahead counts its idle steps down in the state. Cells of zero give an output of zero.
#ifdef IDLE_OFFSET
#define IDLE_STEPS(row) (*(global int *)((row) + IDLE_OFFSET))
#define IS_IDLE(row, step) ((step) < IDLE_STEPS(row))
#define COUNT_IDLE_STEPS(session, steps) \
    IDLE_STEPS(TARGET_STATE(session)) = max(IDLE_STEPS(SOURCE_STATE(session)), steps) - (steps)
#else
#define IS_IDLE(row, step) false
#define COUNT_IDLE_STEPS(session, steps)
#endif
