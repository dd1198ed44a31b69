// A run of light layers as one kernel. A group takes one step at a time, and its work-items share each stage's values.
//
// From the host: STAGES, which are calls of the fused_*.cl files with NEXT_STAGE between them; WORK_SIZE, the floats
// that they pass to each other; and ROW_BYTES, which is 0 if none of them has state.

#ifndef IN_ORDER
#define IN_ORDER 0  // a stage needs its own result of the step before, so a group takes all the steps of a session
#endif

// Where a value of this step lies. The arena holds [place][session][step], and a place is given for a single step.
#define MODEL_INPUT(type, size) (BATCH_INPUT(type) + (size_t)step * (size))
#define MODEL_OUTPUT(type, size) (BATCH_OUTPUT(type) + (size_t)step * (size))
#define ARENA(type, size, place) ((global type *)(arena + (size_t)(place) * all_steps) + (size_t)step * (size))
#define WORK(place) (work + (place))
#define FROM(vector, first) (vector + first)
#define STATE_BEFORE(type, offset) ((global const type *)(source_row + (offset)))
#define STATE_AFTER(type, offset) ((global type *)(target_row + (offset)))
#define CONSTANTS(type, offset) ((global const type *)(constants + (offset)))

// A kernel that quantizes reports how many values a step clipped. The count may go to the host's memory, which has no
// atomics, so the work-items add up their own in the work memory, at TALLY_PLACE, and the first stores any sum.
#ifndef OWN_COUNTER
#define START_TALLY()
#define END_STEP() NEXT_STAGE
#elif GROUP_SIZE == 1
#define START_TALLY()
#define END_STEP() \
    if (clipped) REPORT_CLIPPED(session, time, clipped)
#else
#if SPILL
#define TALLY ((volatile global int *)WORK(TALLY_PLACE))
#else
#define TALLY ((volatile local int *)WORK(TALLY_PLACE))
#endif
#define START_TALLY() \
    if (place_in_group() == 0) *TALLY = 0
#define END_STEP()                           \
    NEXT_STAGE;                              \
    if (clipped) atomic_add(TALLY, clipped); \
    NEXT_STAGE;                              \
    if (place_in_group() == 0 && *TALLY) REPORT_CLIPPED(session, time, *TALLY)
#endif

KERNEL fused(BATCH_ARGUMENTS, global const uchar *RESTRICT constants, global uchar *arena, global float *spill) {
#if SPILL
    global float *work = spill + get_group_id(0) * (size_t)WORK_SIZE;
#else
    LOCAL_ARRAY(float, work, WORK_SIZE);
#endif
#if LINKED
    work += OWN_ITEM * WORK_SIZE;
#endif
    const uint all_steps = batch.sessions * batch.steps;
    const bool stalled = ROW_BYTES && FOUND_STALL();
    // An item is all the steps of a session, or one of them.
    const uint items = IN_ORDER ? batch.sessions : all_steps;
    EACH_ITEM(item, items) {
        const uint session = IN_ORDER ? item : item / batch.steps;
#if ROW_BYTES
        // The rows' numbers may lie in the host's memory, so they are not read again for each step.
        global uchar *source_row = SOURCE_STATE(session), *target_row = TARGET_STATE(session);
#endif
#if IN_ORDER
        for (uint time = 0; time < batch.steps; ++time) {
            const uint step = session * batch.steps + time;
#else
        {
            const uint step = item, time = item % batch.steps;
#endif
            int faults = 0, clipped = 0;
            START_TALLY();
            STAGES;
            if (faults) REPORT_FAULT(session, time);
            END_STEP();
        }
    }
}
