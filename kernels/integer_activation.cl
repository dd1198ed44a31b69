// Any function of one 8-bit code, from a table that the host built.

KERNEL integer_activation(BATCH_ARGUMENTS, global const uchar *restrict table) {
    EACH_STEP(step)
        EACH_VALUE(k, OUTPUTS) STEP_OUTPUT(step)[k] = table[(uchar)STEP_INPUT(step)[k]];
}
