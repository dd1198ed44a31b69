// A wide product's sums. wide_layout.cl says who computes which.

#if DEPTH_SPLITS > 1
#define WIDE_PARTS(name) local sums name[(DEPTH_SPLITS - 1) * PLANES * SLOTS * WARP_SIZE]
#else
#define WIDE_PARTS(name) local sums *name = 0
#endif

// Adds the tiles from `tiles` on, times the block's operands from `block` on, to the `total` of the warp that OWNS_SUMS.
// Every work-item must call it. Assumes that CHUNK * DEPTH_SPLITS divides `depth`.
INLINE void multiply_wide(sums total[WARP_TILES][PLANES][SLOTS], global const weight *tiles,
                          global const operand *block, const int depth, local sums *parts) {
    const int chunks = depth / CHUNK / DEPTH_SPLITS, first = DEPTH_SPLITS > 1 ? WARP * chunks : 0;
    global const uint4 *weights = (global const uint4 *)tiles + first * 4 * WARP_SIZE;
    global const uint4 *rows = (global const uint4 *)block + first * WARP_SIZE;
    EACH(plane, PLANES)
        EACH(slot, SLOTS) if (!OWNS_SUMS) total[0][plane][slot] = 0;
    multiply_chunks(total, weights, rows, depth, chunks);

#if DEPTH_SPLITS > 1
#define WIDE_PART(warp, plane, slot) parts[((((warp) - 1) * PLANES + (plane)) * SLOTS + (slot)) * WARP_SIZE + LANE]
    EACH(plane, PLANES)
        EACH(slot, SLOTS) if (!OWNS_SUMS) WIDE_PART(WARP, plane, slot) = total[0][plane][slot];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (!OWNS_SUMS) return;
    EACH(other, DEPTH_SPLITS - 1)
        EACH(plane, PLANES)
            EACH(slot, SLOTS) total[0][plane][slot] += WIDE_PART(other + 1, plane, slot);
#endif
}
