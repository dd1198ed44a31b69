// How a kernel sees its batch.

#ifndef LINKED
#define LINKED 0  // it is a function of a chain
#endif

// BATCH_ARGUMENTS come first in every layer's kernel. `rows` holds each session's source row, then each one's target.
#if LINKED
#ifdef TEAM_GROUPS  // team_chain.cl's groups stand for TEAM_GROUPS by TEAM_ROWS, and equal layers call one function.
#define KERNEL static __attribute__((noinline)) void
#define ROWS_SPACE global
#define GROUP_INDEX ((int)get_group_id(0) / TEAM_ROWS)
#define GROUP_ROW ((int)get_group_id(0) % TEAM_ROWS)
#define GROUP_COUNT TEAM_GROUPS
#else  // Each of chain.cl's groups runs it alone, on a batch of that group's own.
#define KERNEL INLINE void
#define ROWS_SPACE local
#define GROUP_INDEX 0
#define GROUP_ROW 0
#define GROUP_COUNT 1
#endif
#define BATCH_ARGUMENTS                                                                                         \
    const batch_shape batch, global const uchar *input_buffer, global uchar *output_buffer,                     \
        ROWS_SPACE const int *rows, global uchar *flag_buffer, global uchar *pool, global uchar *team_memory, \
        local uchar *chain_workspace
#define RESTRICT
#define LOCAL_ARRAY(type, name, count) local type *name = (local type *)chain_workspace
#define FOUND_STALL() false
#else
// A kernel with barriers must not return early, even as a whole group: PoCL 3.1 then makes wrong code.
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void
#define BATCH_ARGUMENTS                                                                                       \
    const batch_shape batch, global const uchar *restrict input_buffer, global uchar *restrict output_buffer, \
        global const int *restrict rows, global uchar *flag_buffer, global uchar *pool, global uchar *team_memory
#define RESTRICT restrict
#define GROUP_INDEX ((int)get_group_id(0))
#define GROUP_ROW ((int)get_group_id(1))
#define LOCAL_ARRAY(type, name, count) local type name[count] __attribute__((aligned(64)))
#define FOUND_STALL() found_stall(team_memory, FLAGS)
#endif

#define BATCH_INPUT(type) ((global const type *)(input_buffer + batch.input_offset))
#define BATCH_OUTPUT(type) ((global type *)(output_buffer + batch.output_offset))
// Each step has a count of clipped values for each of the model's COUNTERS, the kernels that quantize. It starts at 0.
#define CLIP_COUNT(step) ((global uint *)(flag_buffer + batch.count_offset))[(step) * COUNTERS + OWN_COUNTER]

#ifdef ON_WINDOWS  // This kernel's sessions are windows, and its pool is the arena.
#define ROW_NUMBER(window, is_target) 0  // `rows` is the real batch's, and has none for a window
#define OWN_ENTRY(window) WINDOW_ENTRY(pool, batch.sessions, window)
#define SOURCE_STATE(window) SCRATCH_ROW(pool, batch.sessions, OWN_ENTRY(window).source)
#define TARGET_STATE(window) SCRATCH_ROW(pool, batch.sessions, OWN_ENTRY(window).target)
#define REPORT_FAULT(window, time) \
    ((int)(time) < OWN_ENTRY(window).filled ? FLAGS[1 + OWN_ENTRY(window).session] = 1 : 0)
// A step is in many windows, and counts in the one that ends with it.
#define REPORT_CLIPPED(window, time, count) \
    ((int)(time) + 1 == OWN_ENTRY(window).filled ? CLIP_COUNT(window) = (count) : 0)
#else
#define ROW_NUMBER(session, is_target) rows[(is_target) * batch.sessions + (session)]
#define SOURCE_STATE(session) (pool + (size_t)rows[session] * ROW_BYTES)
#define TARGET_STATE(session) (pool + (size_t)ROW_NUMBER(session, 1) * ROW_BYTES)
#define REPORT_FAULT(session, time) (FLAGS[1 + (session)] = 1)
#define REPORT_CLIPPED(session, time, count) (CLIP_COUNT((session) * batch.steps + (time)) = (count))
#endif

// Shares `count` independent items among the groups: in runs on a CPU, interleaved on a GPU.
#if GROUP_SIZE == 1
#define EACH_ITEM(index, count)                                                               \
    for (uint run = DIVIDE_UP(count, (uint)get_num_groups(0)), index = get_group_id(0) * run, \
              end = min(index + run, (uint)(count));                                          \
         index < end; ++index)
#elif LINKED
// The chain's group takes ITEMS_AT_ONCE, each with GROUP_SIZE work-items. Those without an item repeat the last.
#define OWN_ITEM ((uint)get_local_id(0) / GROUP_SIZE)
#define EACH_ITEM(index, count)                                                                           \
    for (uint first_item = GROUP_INDEX * ITEMS_AT_ONCE, index = min(first_item + OWN_ITEM, (count) - 1); \
         first_item < (count);                                                                            \
         first_item += GROUP_COUNT * ITEMS_AT_ONCE, index = min(first_item + OWN_ITEM, (count) - 1))
#else
#define EACH_ITEM(index, count) for (uint index = get_group_id(0); index < (count); index += get_num_groups(0))
#endif
// Shares an item's values among the group's work-items.
#define EACH_VALUE(index, count) \
    for (int index = GROUP_SIZE == 1 ? 0 : get_local_id(0); index < (count); index += GROUP_SIZE)
