// A wide product multiplies a large matrix with many rows, on tensor cores. Dense layers and LSTMs both use it.
//
// wide_operands.cl first lays the rows out in the order in which mma.sync takes them, as the host does for the weights.
// So both go straight from the cache to registers. That needs no local memory and no barrier, and is half as fast again
// as staging them. A row has OPERAND_DEPTH operands, and eight rows lie together as [chunk][column][CHUNK].

// A group has two warps by two. Each multiplies two tiles with one block of rows.
#define WARP_TILES 2
#define EACH_TILE(own) EACH(own, WARP_TILES)

// Where operand k of a row lies. Column 2q + j of the eight is slot j of the work-items with LANE % 4 == q.
#define OPERAND(row, k)                                                                           \
    (operands + (size_t)((row) / 8) * 8 * OPERAND_DEPTH + (k) / CHUNK * 8 * CHUNK + (k) % CHUNK + \
     ((row) % 4 * 2 + (row) / 4 % 2) * CHUNK)
#define COLUMN_ROW(column) ((column) / 2 + (column) % 2 * 4)

// Rows past the last repeat it, and a warp past the last tile or block repeats others' work. They all store the same
// results, so no store needs a condition. Assumes at least WARP_TILES tiles, and BLOCK rows.
#define FIRST_TILE(tiles) min((2 * GROUP_INDEX + WARP % 2) * WARP_TILES, (tiles) - WARP_TILES)
#define FIRST_ROW(rows) min((2 * (int)get_group_id(1) + WARP / 2) * BLOCK, ROUND_UP(rows, 8) - BLOCK)
#define SLOT_ROW(slot) min(first + SLOT_SESSION(slot), (int)batch.sessions - 1)

// The distances between two tiles, and between two pairs of slots, in pieces of 16 bytes.
#define TILE_PIECES(depth) ((depth) / CHUNK * 4 * WARP_SIZE)
#define PAIR_PIECES (OPERAND_DEPTH / CHUNK * WARP_SIZE)
