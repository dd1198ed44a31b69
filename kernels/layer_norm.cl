// From the host: EPSILON.

KERNEL layer_norm(BATCH_ARGUMENTS, global const float *restrict weights, global const float *restrict bias) {
    local float parts[GROUP_SIZE];
    EACH_STEP(step) {
        global const float *input = STEP_INPUT(step);
        float sum = 0, squares = 0;
        EACH_VALUE(k, INPUTS) sum += input[k];
        const float mean = reduce(parts, SUM, sum) / INPUTS;
        EACH_VALUE(k, INPUTS) squares += (input[k] - mean) * (input[k] - mean);
        const float variance = reduce(parts, SUM, squares) / INPUTS;
        // A variance that overflowed would scale everything to 0, which looks like an answer.
        const float scale = isfinite(variance) ? rsqrt(variance + EPSILON) : NAN;
        EACH_VALUE(k, INPUTS) STORE_RESULT(step, k, weights[k] * ((input[k] - mean) * scale) + bias[k]);
    }
}
