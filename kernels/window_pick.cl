// Gives each window's output at its last filled step, if this round had that step.

KERNEL window_pick(BATCH_ARGUMENTS, global uchar *arena) {
    EACH_ITEM(window, ALL_WINDOWS) {
        const int time = ENTRY(window).filled - 1;
        if (time < 0 || time >= SPAN) continue;
        global const TYPE *found = BATCH_INPUT(TYPE) + ((size_t)window * SPAN + time) * SIZE;
        EACH_VALUE(k, SIZE) BATCH_OUTPUT(TYPE)[(size_t)window * SIZE + k] = found[k];
    }
}
