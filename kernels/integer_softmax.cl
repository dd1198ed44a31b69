// Softmax over each step's codes, as IntegerSoftmax defines it.
// From the host: SIZE, INPUT_TYPE, OUTPUT_TYPE, FRACTION_BITS, MULTIPLIER, ZERO_POINT, and the clamp LOWEST to HIGHEST.

KERNEL integer_softmax(BATCH_ARGUMENTS, global const int *restrict exponentials) {
    local long parts[GROUP_SIZE];
    EACH_ITEM(step, batch.sessions * batch.steps) {
        global const INPUT_TYPE *input = BATCH_INPUT(INPUT_TYPE) + (size_t)step * SIZE;
        global OUTPUT_TYPE *output = BATCH_OUTPUT(OUTPUT_TYPE) + (size_t)step * SIZE;
        int top = input[0];
        EACH_VALUE(k, SIZE) top = max(top, (int)input[k]);
        top = reduce(parts, MAXIMUM, top);
        long total = 0;
        EACH_VALUE(k, SIZE) total += exponentials[top - input[k]];
        total = reduce(parts, SUM, total);
        EACH_VALUE(k, SIZE) {
            const int share = (((long)exponentials[top - input[k]] << FRACTION_BITS) + total / 2) / total;
            output[k] = limit(rescale_term(share, MULTIPLIER) + ZERO_POINT, LOWEST, HIGHEST);
        }
    }
}
