// From the host: VOCABULARY, and the WIDTH of a token's row.

KERNEL embedding(BATCH_ARGUMENTS, global const weight *restrict table, global const float *restrict scales) {
    EACH_STEP(step)
        EACH_VALUE(k, OUTPUTS) {
            // The host checks ids too, but a read outside the table would end every session on the device.
            const uint token = STEP_INPUT(step)[k / WIDTH];
            STORE_RESULT(
                step, k,
                token < VOCABULARY ? scales[token] * LOAD_WEIGHT(table + (size_t)token * WIDTH + k % WIDTH) : NAN);
        }
}
