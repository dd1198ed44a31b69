// What every program starts with. The host joins files and puts a model's sizes in front as macros.

// Options are constants, so some conditions are too, and a loop that they remove cannot be unrolled.
#pragma clang diagnostic ignored "-Wconstant-logical-operand"
#pragma clang diagnostic ignored "-Wpass-failed"

#define INLINE static inline __attribute__((always_inline))
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)
#define ROLLED _Pragma("unroll 1")
#define JOIN_NOW(a, b) a##b
#define JOIN(a, b) JOIN_NOW(a, b)
#define DIVIDE_UP(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (DIVIDE_UP(a, b) * (b))

// Layers that differ only in a few numbers share one program. The host then defines those numbers as this.
#define SETTING(index) ((global const int *)tables)[index]

// Offsets are in bytes. Input and output are [sessions][steps][size], with no padding.
typedef struct {
    uint sessions, steps, input_offset, output_offset, flag_offset, count_offset, modes, last_tag;
} batch_shape;

// A launch's modes. A narrow input or output has 16 bits in place of float32: PCM if it is audio, and else float16.
// bus.cl explains the others.
enum { NARROW_INPUT = 1, NARROW_OUTPUT = 2, STREAMED_INPUT = 4, RELAYED_INPUT = 8, MARKS_END = 16 };

// Flags tell the host that a team stalled (waiting.cl), or that a session met NaN or infinity and must not commit.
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

// Team memory starts with a mark that stays set after a stall. A kernel that finds it set must store no state.
// Then come the counters of groups, bus.cl's relayed input, and team.cl's mailboxes.
#define STALL_MARK(memory) (*(volatile global uchar *)(memory))
#define COUNTER(memory, index) ((volatile global uint *)((memory) + 128 * (1 + (index))))
#define RELAY_START 1024
#define MAILBOX_START (RELAY_START + (512 << 10))

INLINE bool found_stall(global uchar *team_memory, global uchar *flags) {
    if (!STALL_MARK(team_memory)) return false;
    flags[STALL_FLAG] = 1;
    return true;
}
