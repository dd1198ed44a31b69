// The inner loop of a wide product. A warp loads the next chunk while it multiplies this one.

#define CHUNKS_AHEAD 3  // A compute unit holds too few of these warps to hide the cache's misses, so they prefetch.

typedef struct {
    uint4 weights[WARP_TILES][4], rows[PAIRS];
} wide_chunk;

INLINE wide_chunk load_chunk(global const uint4 *weights, global const uint4 *rows, const int depth, const int chunk) {
    wide_chunk loaded;
    EACH_TILE(own)
        EACH(index, 4) {
            loaded.weights[own][index] = weights[own * TILE_PIECES(depth) + (4 * chunk + index) * WARP_SIZE + LANE];
        }
    EACH(pair, PAIRS) loaded.rows[pair] = rows[pair * PAIR_PIECES + chunk * WARP_SIZE + LANE];
    return loaded;
}

// Each work-item asks for one line of 128 bytes, and so the group for its whole chunk.
INLINE void prefetch_chunk(global const uint4 *weights, global const uint4 *rows, const int depth, const int chunk) {
    global const uint4 *tile = weights + WARP / 2 * TILE_PIECES(depth) + 4 * chunk * WARP_SIZE;
    global const uint4 *pair = rows + (WARP % 2 * 4 + LANE / 4 % 4) * PAIR_PIECES + chunk * WARP_SIZE;
    global const uint4 *line = LANE < 16 ? tile + LANE * 8 : pair + LANE % 4 * 8;
    __asm__ __volatile__("prefetch.global.L1 [%0];" ::"l"(line));
}

// Adds the tiles' weights times the block's operands to `total`.
INLINE void multiply_wide(sums total[WARP_TILES][PLANES][SLOTS], global const weight *tiles,
                          global const operand *block, const int depth) {
    global const uint4 *weights = (global const uint4 *)tiles, *rows = (global const uint4 *)block;
    const int last = depth / CHUNK - 1;
    wide_chunk now = load_chunk(weights, rows, depth, 0);
#pragma unroll 2
    for (int chunk = 0; chunk <= last; ++chunk) {
        const wide_chunk next = load_chunk(weights, rows, depth, min(chunk + 1, last));
        prefetch_chunk(weights, rows, depth, min(chunk + CHUNKS_AHEAD, last));
        EACH(pair, PAIRS)
            EACH(turn, 2)
                EACH_TILE(own) multiply_pair(total[own], now.weights[own], now.rows[pair], pair, turn);
        now = next;
    }
}
