// From the host: BETA, and LOGARITHM for the logarithm of softmax.

KERNEL float_softmax(BATCH_ARGUMENTS) {
    local float parts[GROUP_SIZE];
    EACH_STEP(step) {
        global const float *input = STEP_INPUT(step);
        float top = input[0], total = 0;
        EACH_VALUE(k, INPUTS) top = fmax(top, input[k]);
        top = reduce(parts, MAXIMUM, top);
        EACH_VALUE(k, INPUTS) total += exp(BETA * (input[k] - top));
        total = reduce(parts, SUM, total);
        EACH_VALUE(k, INPUTS) {
            const float shifted = BETA * (input[k] - top);
            STORE_RESULT(step, k, LOGARITHM ? shifted - log(total) : exp(shifted) / total);
        }
    }
}
