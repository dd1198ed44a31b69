// Padding and transposition: each output is the input that `indices` names, or ZERO for -1.

KERNEL rearrange(BATCH_ARGUMENTS, global const int *restrict indices) {
    EACH_STEP(step)
        EACH_VALUE(k, OUTPUTS) STEP_OUTPUT(step)[k] = indices[k] < 0 ? ZERO : STEP_INPUT(step)[indices[k]];
}
