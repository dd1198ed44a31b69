// Softmax over each step's codes, as IntegerSoftmax defines it.
// From the host: SIZE, INPUT_TYPE, OUTPUT_TYPE, FRACTION_BITS, MULTIPLIER, ZERO_POINT, and the clamp LOWEST to HIGHEST.

KERNEL integer_softmax(BATCH_ARGUMENTS, global const int *restrict exponentials) {
    EACH_ITEM(index, batch.sessions * batch.steps) {
        global const INPUT_TYPE *input = BATCH_INPUT(INPUT_TYPE) + (size_t)index * SIZE;
        global OUTPUT_TYPE *output = BATCH_OUTPUT(OUTPUT_TYPE) + (size_t)index * SIZE;
        int top = input[0];
        for (int k = 1; k < SIZE; ++k) top = max(top, (int)input[k]);
        long total = 0;
        for (int k = 0; k < SIZE; ++k) total += exponentials[top - input[k]];
        for (int k = 0; k < SIZE; ++k) {
            const int share = (((long)exponentials[top - input[k]] << FRACTION_BITS) + total / 2) / total;
            output[k] = limit(rescale_term(share, MULTIPLIER) + ZERO_POINT, LOWEST, HIGHEST);
        }
    }
}
