// Softmax over each step's codes, as IntegerSoftmax defines it.
// From the host: FRACTION_BITS, MULTIPLIER, ZERO_POINT, and the clamp LOWEST to HIGHEST.

KERNEL integer_softmax(BATCH_ARGUMENTS, global const int *restrict exponentials) {
    local long parts[GROUP_SIZE];
    EACH_STEP(step) {
        global const INPUT_TYPE *input = STEP_INPUT(step);
        int top = input[0];
        EACH_VALUE(k, INPUTS) top = max(top, (int)input[k]);
        top = reduce(parts, MAXIMUM, top);
        long total = 0;
        EACH_VALUE(k, INPUTS) total += exponentials[top - input[k]];
        total = reduce(parts, SUM, total);
        EACH_VALUE(k, INPUTS) {
            const int share = (((long)exponentials[top - input[k]] << FRACTION_BITS) + total / 2) / total;
            STEP_OUTPUT(step)[k] = limit(rescale_term(share, MULTIPLIER) + ZERO_POINT, LOWEST, HIGHEST);
        }
    }
}
