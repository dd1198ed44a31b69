// Kernels that use the host's memory, which saves the driver's copies. No result depends on any wait here.

#ifndef USES_BUS
#define USES_BUS 0  // the device is an NVIDIA GPU, and has the modes below
#endif

// Asks for 128 bytes to be brought into the device's cache.
INLINE void prefetch_line(global const void *at) {
#if USES_BUS
    __asm__ __volatile__("prefetch.global.L2 [%0];" ::"l"(at));
#endif
}

#if USES_BUS && !LINKED

#define GROUPS_SERVED COUNTER(team_memory, 0)
#define GROUPS_RELAYED COUNTER(team_memory, 1)
#define GROUPS_ENDED COUNTER(team_memory, 2)
#define ALL_GROUPS ((uint)(get_num_groups(0) * get_num_groups(1)))
#define MOST_LOOKS (1 << 12)
#define FENCE(scope) __asm__ __volatile__("fence.acq_rel." #scope ";" ::: "memory")

// STREAMED_INPUT: the input is large. Groups that read it all at once would share the bus, and none could start until
// all had theirs. So they take turns, and the first compute and write while the last still read.
#define GROUPS_AT_ONCE 32
#define TAKES_TURNS (GROUP_INPUT_BYTES >= 16 << 10 && batch.modes & STREAMED_INPUT)  // less is not worth the wait
#define AWAIT_BUS()                                                                                    \
    if (TAKES_TURNS) {                                                                                 \
        _Pragma("unroll 1") for (int looks = 0; get_local_id(0) == 0 && looks < MOST_LOOKS; ++looks) { \
            if (get_group_id(0) < *GROUPS_SERVED + GROUPS_AT_ONCE) break;                              \
        }                                                                                              \
        barrier(CLK_LOCAL_MEM_FENCE);                                                                  \
    }
// After a barrier. The last group leaves the count at 0 for the next launch.
#define LEAVE_BUS() \
    if (TAKES_TURNS && get_local_id(0) == 0 && atomic_inc(GROUPS_SERVED) + 1 == get_num_groups(0)) *GROUPS_SERVED = 0

// RELAYED_INPUT: many groups need each value, and no cache would keep it. So the first groups copy the row numbers and
// the input to the device. Returns that copy, or the host's own for a group that has waited too long. Needs MARKS_END.
INLINE global const uchar *relay(global const uchar *upload, const uint bytes, global uchar *team_memory,
                                 local int *arrived) {
    global uint4 *copy = (global uint4 *)(team_memory + RELAY_START);
    const uint pieces = DIVIDE_UP(bytes, 16), copiers = min(DIVIDE_UP(pieces, GROUP_SIZE), ALL_GROUPS);
    const uint group = get_group_id(1) * get_num_groups(0) + get_group_id(0);
    if (group < copiers) {
#pragma unroll 4
        for (uint k = group * GROUP_SIZE + get_local_id(0); k < pieces; k += copiers * GROUP_SIZE)
            copy[k] = ((global const uint4 *)upload)[k];
        barrier(CLK_GLOBAL_MEM_FENCE);
        if (get_local_id(0) == 0) {
            FENCE(gpu);
            atomic_inc(GROUPS_RELAYED);
        }
    }
    if (get_local_id(0) == 0) {
        int looks = 0;
#pragma unroll 1
        while (*GROUPS_RELAYED < copiers && looks < MOST_LOOKS) ++looks;
        FENCE(gpu);
        *arrived = looks < MOST_LOOKS;
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    return *arrived ? (global const uchar *)copy : upload;
}
#define RELAY_INPUT(bytes)                                                                       \
    local int arrived;                                                                           \
    if (batch.modes & RELAYED_INPUT) {                                                           \
        input_buffer = relay(input_buffer, batch.input_offset + (bytes), team_memory, &arrived); \
        rows = (global const int *)input_buffer;                                                 \
    }

// MARKS_END: the last group sets the byte before the output, which the host sees sooner than the driver's event.
#define MARK_END()                                            \
    if (batch.modes & MARKS_END) {                            \
        barrier(CLK_GLOBAL_MEM_FENCE);                        \
        if (get_local_id(0) == 0) {                           \
            FENCE(gpu);                                       \
            if (atomic_inc(GROUPS_ENDED) + 1 == ALL_GROUPS) { \
                *GROUPS_RELAYED = *GROUPS_ENDED = 0;          \
                FENCE(sys);                                   \
                BATCH_OUTPUT(volatile uchar)[-1] = 1;         \
            }                                                 \
        }                                                     \
    }

#else
#define AWAIT_BUS()
#define LEAVE_BUS()
#define RELAY_INPUT(bytes)
#define MARK_END()
#endif
