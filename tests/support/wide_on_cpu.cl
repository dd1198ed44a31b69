// Takes the place of wide_loop.cl where there are no tensor cores. Each work-item fetches by itself what mma.sync would
// take from its neighbours' registers.

INLINE sums multiply_words(const uint weights, const uint values) {
#if !FLOATING
    const int4 products = convert_int4(as_char4(weights)) * convert_int4(as_char4(values));
    return products.x + products.y + products.z + products.w;
#else
    return dot(vload_half2(0, (private const half *)&weights), vload_half2(0, (private const half *)&values));
#endif
}

INLINE void multiply_wide(sums total[WARP_TILES][PLANES][SLOTS], global const weight *tiles,
                          global const operand *block, const int depth) {
    global const uint4 *weights = (global const uint4 *)tiles, *rows = (global const uint4 *)block;
    for (int index = 0; index < WARP_TILES * PLANES * SLOTS; ++index) {
        const int tile = index / (PLANES * SLOTS), plane = index / SLOTS % PLANES, slot = index % SLOTS;
        for (int word = 0; word < 16 * depth / CHUNK; ++word) {
            const int chunk = word / 16, neighbour = word / 4 % 4, turn = word / 2 % 2, upper = word % 2;
            global const uint4 *a = weights + tile * TILE_PIECES(depth) + (4 * chunk + 2 * turn + plane / 2) * WARP_SIZE;
            global const uint4 *b = rows + slot / 2 * PAIR_PIECES + chunk * WARP_SIZE + (LANE % 4 * 2 + slot % 2) * 4;
            total[tile][plane][slot] +=
                multiply_words(((global const uint *)(a + 4 * TILE_ROW + neighbour))[2 * upper + plane % 2],
                               ((global const uint *)(b + neighbour))[2 * turn + upper]);
        }
    }
}
