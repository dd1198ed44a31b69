// How the sums of an LSTM's products start and end. Integer sums start from the tile's biases. Float ones start from
// zero, and get their scales and biases at the end.

INLINE void start_sums(sums total[PLANES][SLOTS], global const NUMBER *channels, const int biases, const int tile) {
    sums bias[PLANES] = {0};
    if (!FLOATING) LOAD_CHANNELS(bias, biases, tile);
    EACH(plane, PLANES)
        EACH(slot, SLOTS) total[plane][slot] = bias[plane];
}

#define LOAD_SCALES(values, biases, tile) LOAD_PLANES(values, NUMBER, NUMBER, CHANNELS_OF(biases, tile) + SCALES)

INLINE void finish_sums(sums total[PLANES][SLOTS], global const NUMBER *channels, const int biases, const int tile) {
    if (!FLOATING) return;
    sums bias[PLANES], scale[PLANES] = {1, 1, 1, 1};
    LOAD_CHANNELS(bias, biases, tile);
    if (SCALES) LOAD_SCALES(scale, biases, tile);
    EACH(plane, PLANES)
        EACH(slot, SLOTS) total[plane][slot] = total[plane][slot] * scale[plane] + bias[plane];
}
