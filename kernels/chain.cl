// A whole small model in one launch. A group takes GROUP_SESSIONS sessions through all of the model's kernels, which
// are functions here. It has its own part of the arena, so no group waits for another.
//
// From the host: those functions, and LINKS, which calls them with NEXT_LINK between; for one step, the INPUT_BYTES,
// OUTPUT_BYTES, COUNT_BYTES and ARENA_BYTES; and the INPUT_PLACE in the arena.

// A link's BATCH_ARGUMENTS, from where it reads and writes.
#define LINK(reads, writes)                                                                                      \
    (batch_shape){sessions, batch.steps, 0, 0, batch.flag_offset + first, batch.count_offset + first_count_byte, \
                  MODES_##reads | MODES_##writes, 0},                                                            \
        reads, writes, own_rows, flag_buffer, pool, team_memory, workspace
#define THE_INPUT IN_ARENA(INPUT_PLACE)
#define THE_OUTPUT (BATCH_OUTPUT(uchar) + first_step * (batch.modes & NARROW_OUTPUT ? OUTPUT_BYTES / 2 : OUTPUT_BYTES))
#define IN_ARENA(place) (own_arena + (size_t)(place) * sessions * batch.steps)
#define NEXT_LINK barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

// Wide loads cross a bus best. The last may reach into the padding behind the input.
#if GROUP_SESSIONS * INPUT_BYTES % 32 == 0
typedef uint4 input_piece;
#else
typedef ushort input_piece;
#endif

KERNEL chain(BATCH_ARGUMENTS, global const uchar *restrict constants, global uchar *arena) {
    local uchar workspace[WORKSPACE_BYTES] __attribute__((aligned(64)));
    local int own_rows[2 * GROUP_SESSIONS];
    const uint first = get_group_id(0) * GROUP_SESSIONS;
    const uint present = min((uint)GROUP_SESSIONS, batch.sessions - first);
    const size_t first_step = (size_t)first * batch.steps;
    const uint first_count_byte = first * batch.steps * COUNT_BYTES;
    global uchar *own_arena = arena + first_step * ARENA_BYTES;

    const uint place = get_local_id(0), step_bytes = batch.modes & NARROW_INPUT ? INPUT_BYTES / 2 : INPUT_BYTES;
    const int row = place < 2 * present ? rows[first + place + (place < present ? 0 : batch.sessions - present)] : 0;
    global const input_piece *input = (global const input_piece *)(BATCH_INPUT(uchar) + first_step * step_bytes);
    global input_piece *own_input = (global input_piece *)(own_arena + (size_t)INPUT_PLACE * present * batch.steps);
    const uint sessions = FOUND_STALL() ? 0 : present;
#pragma unroll 4
    EACH_VALUE(k, DIVIDE_UP(present * batch.steps * step_bytes, (uint)sizeof(input_piece))) own_input[k] = input[k];
    if (place < 2 * GROUP_SESSIONS) own_rows[place] = row;
    NEXT_LINK;

    LINKS;
    MARK_END();
}
