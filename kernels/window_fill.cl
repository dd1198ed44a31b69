// Lays out each window's inputs for a round. The first also gives the layers a fresh state, and stores the session's.
//
// A session's history is the WINDOW - 1 inputs that its state keeps, and then the batch's.

#define HISTORY(step, k) ((step) < WINDOW - 1 ? kept[(step) * SIZE + (k)] : input[((step) - (WINDOW - 1)) * SIZE + (k)])

KERNEL window_fill(BATCH_ARGUMENTS, global const uint4 *restrict fresh, global uchar *arena) {
    const bool stalled = found_stall(team_memory, FLAGS);
    EACH_ITEM(window, ALL_WINDOWS) {
        const int session = window / batch.steps, step = window % batch.steps;
        global const TYPE *kept = (global const TYPE *)(SOURCE_STATE(session) + INPUTS_OFFSET);
        global const TYPE *input = BATCH_INPUT(TYPE) + (size_t)session * batch.steps * SIZE;
        const int earlier = *(global const int *)(SOURCE_STATE(session) + STEPS_OFFSET);
        const int length = min(earlier + step + 1, WINDOW), last = WINDOW - 1 + step;

        // A window that is not full starts with its first step, and repeats its last, which is sure to be valid input.
        global TYPE *laid = BATCH_OUTPUT(TYPE) + (size_t)window * SPAN * SIZE;
        EACH_VALUE(k, SPAN * SIZE) laid[k] = HISTORY(min(last + 1 - length + FIRST_TIME + k / SIZE, last), k % SIZE);
        const int source = 2 * window + FIRST_TIME % 2;
        EACH_VALUE(k, 1) ENTRY(window) = (window_entry){source, source ^ 1, length - FIRST_TIME, session};

        if (FIRST_TIME == 0) {
            global uint4 *row = (global uint4 *)SCRATCH_ROW(arena, ALL_WINDOWS, source);
            EACH_VALUE(k, SCRATCH_BYTES / 16) row[k] = fresh[k];
        }
        if (FIRST_TIME == 0 && step + 1 == batch.steps && !stalled) {
            global TYPE *keep = (global TYPE *)(TARGET_STATE(session) + INPUTS_OFFSET);
            EACH_VALUE(k, (WINDOW - 1) * SIZE) keep[k] = HISTORY(step + 1 + k / SIZE, k % SIZE);
            EACH_VALUE(k, 1) *(global int *)(TARGET_STATE(session) + STEPS_OFFSET) = min(length, WINDOW - 1);
        }
    }
}
