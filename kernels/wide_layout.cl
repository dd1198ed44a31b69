// A wide product multiplies a large matrix with many rows, on tensor cores. Dense layers and LSTMs both use it.
//
// wide_operands.cl first lays the rows out in the order in which mma.sync takes them, as the host does for the weights.
// So both go straight from the cache to registers. That needs no local memory and no barrier, and is half as fast again
// as staging them. A row has OPERAND_DEPTH operands, and eight rows lie together as [chunk][column][CHUNK].

#ifndef WARP_TILES
#define WARP_TILES 1  // that a warp multiplies with its block of rows
#endif
#ifndef WARP_BLOCKS
#define WARP_BLOCKS 1  // blocks of rows in a group; its warps share the others' reads through the cache
#endif
#ifndef DEPTH_SPLITS
#define DEPTH_SPLITS 1  // warps that share the depth of the same sums; a group then has no others
#endif

#define WARP_COLUMNS (WARPS / WARP_BLOCKS / DEPTH_SPLITS)
#define OWNS_SUMS (DEPTH_SPLITS == 1 || WARP == 0)

// Where operand k of a row lies. Column 2q + j of the eight is slot j of the work-items with LANE % 4 == q.
#define OPERAND(row, k)                                                                              \
    (operands + (size_t)((row) / 8) * 8 * OPERAND_DEPTH + (k) / CHUNK * 8 * CHUNK + (k) % CHUNK + \
     ((row) % 4 * 2 + (row) / 4 % 2) * CHUNK)
#define COLUMN_ROW(column) ((column) / 2 + (column) % 2 * 4)

// A warp past the last tile or the last whole block repeats others' work, and stores what they do.
// Assumes at least WARP_TILES tiles, and BLOCK rows.
#define FIRST_TILE(tiles) min((GROUP_INDEX * WARP_COLUMNS + WARP % WARP_COLUMNS) * WARP_TILES, (tiles) - WARP_TILES)
#define FIRST_ROW(rows) \
    min(((int)get_group_id(1) * WARP_BLOCKS + WARP / WARP_COLUMNS % WARP_BLOCKS) * BLOCK, ROUND_UP(rows, 8) - BLOCK)

// The distances between two tiles, and between two pairs of slots, in pieces of 16 bytes.
#define TILE_PIECES(depth) ((depth) / CHUNK * 4 * WARP_SIZE)
#define PAIR_PIECES (OPERAND_DEPTH / CHUNK * WARP_SIZE)
