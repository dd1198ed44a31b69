// What every kernel starts with. The host joins files and puts a model's sizes in front as macros.

// Options are constants, so some conditions are too, and a loop that they remove cannot be unrolled.
#pragma clang diagnostic ignored "-Wconstant-logical-operand"
#pragma clang diagnostic ignored "-Wpass-failed"

#define INLINE static inline __attribute__((always_inline))
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)
#define JOIN_NOW(a, b) a##b
#define JOIN(a, b) JOIN_NOW(a, b)
#define DIVIDE_UP(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (DIVIDE_UP(a, b) * (b))

// Offsets are in bytes. Input and output are [sessions][steps][size], with no padding.
typedef struct {
    uint sessions, steps, input_offset, output_offset, flag_offset, modes, last_tag;
} batch_shape;

// A launch's modes. A narrow input or output has 16 bits in place of float32: PCM if it is audio, and else float16.
// A streamed input is large, and lies in the host's memory.
enum { NARROW_INPUT = 1, NARROW_OUTPUT = 2, STREAMED_INPUT = 4 };

// The arguments that every layer's kernel starts with. `rows` holds each session's source row, then each one's target.
#define BATCH_ARGUMENTS                                                                                       \
    const batch_shape batch, global const uchar *restrict input_buffer, global uchar *restrict output_buffer, \
        global const int *restrict rows, global uchar *flag_buffer, global uchar *pool, global uchar *team_memory

#define BATCH_INPUT(type) ((global const type *)(input_buffer + batch.input_offset))
#define BATCH_OUTPUT(type) ((global type *)(output_buffer + batch.output_offset))
// Flags tell the host that a team stalled (team.cl), or that a session met NaN or infinity and must not be committed.
#define FLAGS (flag_buffer + batch.flag_offset)
#define STALL_FLAG 0

// A model with a window (window.cl) has two scratch rows and an entry in the arena for each of a batch's windows.
typedef struct {
    int source, target;  // scratch rows
    int filled;          // steps, from the first of this round
    int session;
} window_entry;
#define WINDOW_ENTRY(arena, windows, index) ((global window_entry *)((arena) + (size_t)ENTRY_PLACE * (windows)))[index]
#define SCRATCH_ROW(arena, windows, row) ((arena) + (size_t)SCRATCH_PLACE * (windows) + (size_t)(row) * SCRATCH_BYTES)

#ifdef ON_WINDOWS  // This kernel's sessions are windows, and its pool is the arena.
#define OWN_ENTRY(window) WINDOW_ENTRY(pool, batch.sessions, window)
#define SOURCE_STATE(window) SCRATCH_ROW(pool, batch.sessions, OWN_ENTRY(window).source)
#define TARGET_STATE(window) SCRATCH_ROW(pool, batch.sessions, OWN_ENTRY(window).target)
#define REPORT_FAULT(window, time) \
    ((int)(time) < OWN_ENTRY(window).filled ? FLAGS[1 + OWN_ENTRY(window).session] = 1 : 0)
#else
#define SOURCE_STATE(session) (pool + (size_t)rows[session] * ROW_BYTES)
#define TARGET_STATE(session) (pool + (size_t)rows[batch.sessions + (session)] * ROW_BYTES)
#define REPORT_FAULT(session, time) (FLAGS[1 + (session)] = 1)
#endif

// Team memory starts with a mark that stays set after a stall. A kernel that finds it set must store no state.
#define STALL_MARK(memory) (*(volatile global uchar *)(memory))
#define MAILBOX_START 256
INLINE bool found_stall(global uchar *team_memory, global uchar *flags) {
    if (!STALL_MARK(team_memory)) return false;
    flags[STALL_FLAG] = 1;
    return true;
}

// A kernel with barriers must not return early, even as a whole group: PoCL 3.1 then makes wrong code.
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void

// Shares `count` independent items among the groups: in runs on a CPU, interleaved on a GPU.
#if GROUP_SIZE == 1
#define EACH_ITEM(index, count)                                                               \
    for (uint run = DIVIDE_UP(count, (uint)get_num_groups(0)), index = get_group_id(0) * run, \
              end = min(index + run, (uint)(count));                                          \
         index < end; ++index)
#else
#define EACH_ITEM(index, count) for (uint index = get_group_id(0); index < (count); index += get_num_groups(0))
#endif
// Shares an item's values among the group's work-items.
#define EACH_VALUE(index, count) \
    for (int index = GROUP_SIZE == 1 ? 0 : get_local_id(0); index < (count); index += GROUP_SIZE)
