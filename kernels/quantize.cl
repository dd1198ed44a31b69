// From the host: SCALE, ZERO_POINT, and the codes' range LOWEST to HIGHEST.

KERNEL quantize(BATCH_ARGUMENTS) {
    EACH_STEP(step)
        EACH_VALUE(k, OUTPUTS) {
            const float x = clamp(STEP_INPUT(step)[k], -512 * SCALE, 512 * SCALE), estimate = x / SCALE;
            // OpenCL's division may be off in the last places; one correction gives the quotient that the host has.
            const float steps = estimate + fma(-estimate, SCALE, x) / SCALE;
            STEP_OUTPUT(step)[k] = clamp((int)round(steps) + ZERO_POINT, LOWEST, HIGHEST);
        }
}
