// Copies whole rows between the state pool and a dense buffer. `row_pieces` is a row's size in units of 16 bytes.

KERNEL move_rows(global uint4 *restrict pool, global uint4 *restrict dense, global const int *restrict rows,
                 const uint count, const uint row_pieces, const uint into_pool) {
    EACH_ITEM(index, count) {
        global uint4 *pooled = pool + (size_t)rows[index] * row_pieces, *packed = dense + (size_t)index * row_pieces;
        global uint4 *to = into_pool ? pooled : packed, *from = into_pool ? packed : pooled;
        EACH_VALUE(k, (int)row_pieces) to[k] = from[k];
    }
}
