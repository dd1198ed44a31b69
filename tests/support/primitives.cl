// Calls the integer LSTM's primitives one at a time, which its fused kernel does not let a test do.
// Each group takes a row of CELLS values; CELLS is padded to whole vectors in STRIDE.

kernel void primitives(global const short *tables, global const int *x, global const int *weights,
                       global const int *bias, global int *result) {
    local statistics of;
    x += get_group_id(0) * STRIDE;
    result += get_group_id(0) * STRIDE;

    long sum = 0, squares = 0;
    for (int cell = 0; cell < CELLS; ++cell) sum += x[cell], squares += x[cell] * x[cell];
    finish_statistics(&of, 0, sum, squares, 0);

    for (int cell = 0; cell < STRIDE; cell += LANES) {
        const ints a = LOAD(x + cell);
        const ints of_sigmoid = sigmoid16(tables, a), of_tanh = tanh16(tables, a, 15 + CELL_SHIFT);
        const ints of_layer_norm = normalise(0, a, &of, LOAD(weights + cell), LOAD(bias + cell));
        STORE(PRIMITIVE, result + cell);
    }
}
