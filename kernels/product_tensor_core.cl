// The inner product on NVIDIA's tensor cores (sm_80 and later).
//
// Weights are the A operand of mma.sync, packed by the host in fragment order; two planes make one 16-row fragment.
// Sessions are the 8-wide side, where column 2q + j is slot j of the work-items with LANE % 4 == q.

#define CHUNK (64 / (int)sizeof(operand))  // the depth of one turn of the loop: two mma, one 16-byte load a session
#define ROW_PARTS 1                        // sum_tile_rows leaves one sum a warp

INLINE void mma(sums *first, sums *second, sums *third, sums *fourth, const uint4 a, const uint b0, const uint b1) {
#if FLOATING
    __asm__("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(*first), "+f"(*second), "+f"(*third), "+f"(*fourth)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
    __asm__("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(*first), "+r"(*second), "+r"(*third), "+r"(*fourth)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}

// Adds the tile's weights times the block's operands to `total`. Assumes that CHUNK divides `depth`.
INLINE void multiply(sums total[PLANES][SLOTS], global const weight *tile, SHARED const operand *block,
                     const int stride, const int depth, const int first_plane) {
    global const uint4 *fragments = (global const uint4 *)tile + LANE;
    const int column = LANE / 4;
    // With one slot, odd columns repeat the even ones and their sums are dropped.
    SHARED const operand *mine = block + (column / 2 + (SLOTS > 1 ? column % 2 * 4 : 0)) * stride + LANE % 4 * (CHUNK / 4);
    sums dropped[PLANES] = {0};
#pragma unroll 4
    for (int k = 0; k < depth; k += CHUNK, fragments += 4 * WARP_SIZE) {
        uint4 a[4];
        EACH(index, 4) a[index] = fragments[index * WARP_SIZE];
        EACH(pair, DIVIDE_UP(SLOTS, 2)) {
            const uint4 b = *(SHARED const uint4 *)(mine + 8 * pair * stride + k);
            EACH(index, 4) {
                const int plane = index % 2 * 2;
                sums *upper = &total[plane][2 * pair], *lower = &total[plane + 1][2 * pair];
                mma(upper, SLOTS > 1 ? upper + 1 : &dropped[plane], lower, SLOTS > 1 ? lower + 1 : &dropped[plane + 1],
                    a[index], index < 2 ? b.x : b.z, index < 2 ? b.y : b.w);
            }
        }
    }
}

INLINE uint swap_lanes(const uint value, const int distance) {
    uint other;
    __asm__ __volatile__("shfl.sync.bfly.b32 %0, %1, %2, 31, 0xffffffff;" : "=r"(other) : "r"(value), "r"(distance));
    return other;
}

// The sum over the work-items that hold the tile's other rows for the same session.
#if FLOATING
INLINE float sum_tile_rows(float value) {
    EACH(level, 3) value += as_float(swap_lanes(as_uint(value), 4 << level));
    return value;
}
#else
INLINE long sum_tile_rows(long value) {
    EACH(level, 3) {
        const uint2 words = as_uint2(value);
        value += as_long((uint2)(swap_lanes(words.x, 4 << level), swap_lanes(words.y, 4 << level)));
    }
    return value;
}
#endif
