// The inner loop of a wide product. A warp loads the next chunk while it multiplies this one.

#define CHUNKS_AHEAD 3  // of a group that has several blocks, whose few warps could not hide the cache's misses

typedef struct {
    uint4 weights[WARP_TILES][4], rows[PAIRS];
} wide_chunk;

INLINE wide_chunk load_chunk(global const uint4 *weights, global const uint4 *rows, const int depth, const int chunk) {
    wide_chunk loaded;
    EACH(tile, WARP_TILES)
        EACH(index, 4) {
            loaded.weights[tile][index] = weights[tile * TILE_PIECES(depth) + (4 * chunk + index) * WARP_SIZE + LANE];
        }
    EACH(pair, PAIRS) loaded.rows[pair] = rows[pair * PAIR_PIECES + chunk * WARP_SIZE + LANE];
    return loaded;
}

// Each work-item asks for one line of 128 bytes. Assumes a group of two warps by two, which so covers the whole chunk.
INLINE void prefetch_chunk(global const uint4 *weights, global const uint4 *rows, const int depth, const int chunk) {
    global const uint4 *tile = weights + WARP / 2 * TILE_PIECES(depth) + 4 * chunk * WARP_SIZE;
    global const uint4 *pair = rows + (WARP % 2 * 4 + LANE / 4 % 4) * PAIR_PIECES + chunk * WARP_SIZE;
    global const uint4 *line = LANE < 16 ? tile + LANE * 8 : pair + LANE % 4 * 8;
    __asm__ __volatile__("prefetch.global.L1 [%0];" ::"l"(line));
}

INLINE void multiply_chunks(sums total[WARP_TILES][PLANES][SLOTS], global const uint4 *weights,
                            global const uint4 *rows, const int depth, const int chunks) {
    wide_chunk now = load_chunk(weights, rows, depth, 0);
#pragma unroll 2
    for (int chunk = 0; chunk < chunks; ++chunk) {
        const wide_chunk next = load_chunk(weights, rows, depth, min(chunk + 1, chunks - 1));
        if (WARP_BLOCKS > 1) prefetch_chunk(weights, rows, depth, min(chunk + CHUNKS_AHEAD, chunks - 1));
        fragment ready[WARP_TILES][4];
        EACH(tile, WARP_TILES)
            EACH(index, 4) ready[tile][index] = fragment_of(now.weights[tile][index]);
        EACH(pair, PAIRS)
            EACH(turn, PAIR_TURNS)
                EACH(tile, WARP_TILES) multiply_pair(total[tile], ready[tile], now.rows[pair], pair, turn);
        now = next;
    }
}
