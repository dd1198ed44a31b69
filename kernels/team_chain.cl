// One step of a whole large model in one launch. All groups form one team, and share each of the model's kernels, which
// are functions here. They meet between two of them, in a sixth of the time that a launch takes.
//
// From the host: those functions, and LINKS, which calls them with NEXT_LINK between; and a step's INPUT_BYTES.

// A link's BATCH_ARGUMENTS, from where it reads and writes. It has the tags that follow `first_tag`.
#define LINK(reads, writes, first_tag)                                                                      \
    (batch_shape){sessions, 1, 0, 0, batch.flag_offset, batch.count_offset, MODES_##reads | MODES_##writes, \
                  batch.last_tag + first_tag},                                                              \
        reads, writes, rows, flag_buffer, pool, team_memory, workspace
#define THE_INPUT BATCH_INPUT(uchar)
#define THE_OUTPUT BATCH_OUTPUT(uchar)
#define IN_ARENA(place) (own_arena + (size_t)(place) * sessions)
#define IF_AMONG(groups, call) \
    if (get_group_id(0) < groups) call
#define NEXT_LINK meet(team_memory, FLAGS, arrivals += get_num_groups(0))

// Brings a part of the constants into the cache, for a later link.
#define FETCH(from, to)                                                                             \
    ROLLED for (size_t at = from + 128 * get_global_id(0); at < to; at += 128 * get_global_size(0)) \
        prefetch_line(constants + at)

#define GROUPS_ARRIVED COUNTER(team_memory, 3)

// What a group wrote before it arrived is there for each one that has seen it arrive.
INLINE void arrive(global uchar *team_memory) {
#if USES_BUS
    __asm__ __volatile__("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(GROUPS_ARRIVED) : "memory");
#else
    mem_fence(CLK_GLOBAL_MEM_FENCE);
    atomic_inc(GROUPS_ARRIVED);
#endif
}

INLINE uint groups_arrived(global uchar *team_memory) {
#if USES_BUS
    uint count;
    __asm__ __volatile__("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(GROUPS_ARRIVED) : "memory");
    return count;
#else
    return atomic_or(GROUPS_ARRIVED, 0);
#endif
}

// Waits for all groups, for a bounded time.
INLINE void meet(global uchar *team_memory, global uchar *flags, const uint arrivals) {
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (get_local_id(0) == 0) {
        arrive(team_memory);
        int looks = 0;
        ROLLED while (groups_arrived(team_memory) < arrivals && keeps_waiting(team_memory, flags, ++looks)) {}
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
}

KERNEL team_chain(BATCH_ARGUMENTS, global const uchar *restrict constants, global uchar *own_arena) {
    local uchar workspace[WORKSPACE_BYTES] __attribute__((aligned(64)));
    RELAY_INPUT(batch.sessions * (batch.modes & NARROW_INPUT ? INPUT_BYTES / 2 : INPUT_BYTES));
    const uint sessions = FOUND_STALL() ? 0 : batch.sessions;
    uint arrivals = 0;
    LINKS;
    // The last group to leave clears the count for the next launch.
    if (get_local_id(0) == 0 && atomic_inc(GROUPS_ARRIVED) + 1 == arrivals + get_num_groups(0)) *GROUPS_ARRIVED = 0;
    MARK_END();
}
