// Any function of one 8-bit code, from a table that the host built. From the host: SIZE.

KERNEL integer_activation(BATCH_ARGUMENTS, global const uchar *restrict table) {
    EACH_ITEM(index, batch.sessions * batch.steps * SIZE) BATCH_OUTPUT(uchar)[index] = table[BATCH_INPUT(uchar)[index]];
}
