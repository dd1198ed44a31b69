// From the host: SCALE and ZERO_POINT.

KERNEL dequantize(BATCH_ARGUMENTS) {
    EACH_STEP(step)
        EACH_VALUE(k, OUTPUTS) STORE_RESULT(step, k, (STEP_INPUT(step)[k] - ZERO_POINT) * SCALE);
}
