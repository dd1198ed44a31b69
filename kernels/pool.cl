// Copies whole rows between the state pool and a dense buffer. `row_pieces` is a row's size in units of 16 bytes.

KERNEL move_rows(global uint4 *restrict pool, global uint4 *restrict dense, global const int *restrict rows,
                 const uint count, const uint row_pieces, const uint into_pool) {
    EACH_ITEM(index, count * row_pieces) {
        global uint4 *piece = pool + (size_t)rows[index / row_pieces] * row_pieces + index % row_pieces;
        if (into_pool)
            *piece = dense[index];
        else
            dense[index] = *piece;
    }
}
