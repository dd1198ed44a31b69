KERNEL scale(BATCH_ARGUMENTS, global const float *restrict weights) {
    EACH_STEP(step)
        EACH_VALUE(k, OUTPUTS) STORE_RESULT(step, k, STEP_INPUT(step)[k] * weights[k]);
}
