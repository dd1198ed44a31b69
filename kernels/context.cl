// A session's kept values and its input form one stream. Each step's output is a window on it, and the end of the
// last window is kept. From the host: ROW_BYTES and the STATE_OFFSET of the kept values.

#define KEPT (OUTPUTS - INPUTS)

KERNEL context(BATCH_ARGUMENTS) {
    if (found_stall(team_memory, FLAGS)) return;
    EACH_STEP(step) {
        const uint session = step / batch.steps, time = step % batch.steps;
        const int start = time * INPUTS, from_state = max(KEPT - start, 0);
        global const INPUT_TYPE *kept = (global const INPUT_TYPE *)(SOURCE_STATE(session) + STATE_OFFSET);
        global const INPUT_TYPE *input = STEP_INPUT(step);
        EACH_VALUE(k, OUTPUTS) STEP_OUTPUT(step)[k] = k < from_state ? kept[start + k] : input[k - KEPT];
        if (time + 1 < batch.steps) continue;
        global INPUT_TYPE *next = (global INPUT_TYPE *)(TARGET_STATE(session) + STATE_OFFSET);
        EACH_VALUE(k, KEPT) next[k] = INPUTS + k < from_state ? kept[start + INPUTS + k] : input[INPUTS + k - KEPT];
    }
}
