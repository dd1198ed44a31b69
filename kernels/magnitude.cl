// Each position holds CHANNELS real parts, then as many imaginary parts. From the host: CHANNELS and EPSILON.

KERNEL magnitude(BATCH_ARGUMENTS) {
    EACH_STEP(step)
        EACH_VALUE(k, OUTPUTS) {
            global const float *real = STEP_INPUT(step) + k + k / CHANNELS * CHANNELS, *imaginary = real + CHANNELS;
            STORE_RESULT(step, k, sqrt(*real * *real + *imaginary * *imaginary + EPSILON));
        }
}
