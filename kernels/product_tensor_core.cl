// The inner product on NVIDIA's tensor cores (sm_80 and later).
//
// Weights are the A operand of mma.sync, packed by the host in fragment order; two planes make one 16-row fragment.
// Sessions are the 8-wide side, where column 2q + j is slot j of the work-items with LANE % 4 == q.

#define CHUNK (64 / (int)sizeof(operand))  // the depth of one turn of the loop: two mma, one 16-byte load a session
#define ROW_PARTS 1                        // sum_tile_rows leaves one sum a warp

#define PAIRS DIVIDE_UP(SLOTS, 2)
#define SETS (PAIRS == 1 ? 2 : 1)

// `upper` and `lower` are a pair of slots in the fragment's two planes.
INLINE void mma(__private sums *upper, __private sums *lower, const uint4 a, const uint b0, const uint b1) {
#if FLOATING
    __asm__("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
    __asm__("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+r"(upper[0]), "+r"(upper[1]), "+r"(lower[0]), "+r"(lower[1])
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}

// Adds the tile's weights times the block's operands to `total`. Assumes that CHUNK divides `depth`.
INLINE void multiply(sums total[PLANES][SLOTS], WEIGHT_SPACE const weight *tile, SHARED const operand *block,
                     const int stride, const int depth, const int first_plane) {
    WEIGHT_SPACE const uint4 *fragments = (WEIGHT_SPACE const uint4 *)tile + LANE;
    const int column = LANE / 4;
    // With one slot, odd columns repeat the even ones and their sums are dropped.
    SHARED const operand *mine =
        block + (column / 2 + (SLOTS > 1 ? column % 2 * 4 : 0)) * stride + LANE % 4 * (CHUNK / 4);
    // An mma waits for the last one on the same sums. With few sessions, a second set keeps the tensor cores busy.
    sums sets[SETS][PLANES][2 * PAIRS];
    EACH(set, SETS)
        EACH(plane, PLANES)
            EACH(slot, 2 * PAIRS) {
                sets[set][plane][slot] = set == 0 && slot < SLOTS ? total[plane][slot] : 0;
            }
#if SLOTS > 8
#pragma unroll 2
#else
#pragma unroll 4
#endif
    for (int k = 0; k < depth; k += CHUNK, fragments += 4 * WARP_SIZE) {
        uint4 a[4];
        EACH(index, 4) a[index] = fragments[index * WARP_SIZE];
        EACH(pair, PAIRS) {
            const uint4 b = *(SHARED const uint4 *)(mine + 8 * pair * stride + k);
            EACH(turn, 2)
                EACH(fragment, 2) {
                    mma(&sets[turn % SETS][2 * fragment][2 * pair], &sets[turn % SETS][2 * fragment + 1][2 * pair],
                        a[2 * turn + fragment], turn == 0 ? b.x : b.z, turn == 0 ? b.y : b.w);
                }
        }
    }
    EACH(plane, PLANES)
        EACH(slot, SLOTS) {
            total[plane][slot] = SETS == 1 ? sets[0][plane][slot] : sets[0][plane][slot] + sets[SETS - 1][plane][slot];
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
