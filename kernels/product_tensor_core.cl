// The inner product on NVIDIA's tensor cores (sm_80 and later).
//
// Weights are the A operand of mma.sync, packed by the host in fragment order; two planes make one 16-row fragment.
// Sessions are the 8-wide side, where column 2q + j is slot j of the work-items with LANE % 4 == q.

#define CHUNK (64 / (int)sizeof(operand))  // the depth of one turn of the loop: two mma, one 16-byte load a session
#define ROW_PARTS 1                        // sum_tile_rows leaves one sum a warp

#define PAIRS DIVIDE_UP(SLOTS, 2)
#define SETS (PAIRS == 1 ? 2 : 1)

// The operands of this work-item's column, in the first pair. With one slot, odd columns repeat the even ones, and
// their sums are dropped.
INLINE SHARED const operand *own_operands(SHARED const operand *block, const int stride) {
    const int column = LANE / 4;
    return block + (column / 2 + (SLOTS > 1 ? column % 2 * 4 : 0)) * stride + LANE % 4 * (CHUNK / 4);
}

#if FLOATING && !HALF_OPERANDS

// Tensor cores take only 11 bits of a float32, so each is split into those and a rest. Three products, all but that of
// the two rests, are then about as right as float32's own. (Two, with the rests in bfloat16, err six times as much.)
typedef struct {
    uint high, rest;
} split_value;

INLINE split_value split(const uint bits) {
    const uint high = (bits + 0x1000) & 0xffffe000;
    const split_value parts = {high, as_uint(as_float(bits) - as_float(high))};
    return parts;
}

INLINE void split_four(__private split_value *parts, const uint4 bits) {
    parts[0] = split(bits.x), parts[1] = split(bits.y), parts[2] = split(bits.z), parts[3] = split(bits.w);
}

#define SPLIT_MMA(sums, a, a_part, b, b_part)                                                                          \
    __asm__("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                               \
            : "r"((a)[0].a_part), "r"((a)[1].a_part), "r"((a)[2].a_part), "r"((a)[3].a_part), "r"((b)[0].b_part),      \
              "r"((b)[1].b_part))

// Adds the tile's weights times the block's operands to `total`. Assumes that CHUNK divides `depth`.
INLINE void multiply(sums total[PLANES][SLOTS], WEIGHT_SPACE const weight *tile, SHARED const operand *block,
                     const int stride, const int depth, const int first_plane) {
    WEIGHT_SPACE const uint4 *fragments = (WEIGHT_SPACE const uint4 *)tile + LANE;
    SHARED const operand *mine = own_operands(block, stride);
#if SLOTS > 4
#pragma unroll 1
#elif SLOTS > 2
#pragma unroll 2
#else
#pragma unroll 4
#endif
    for (int k = 0; k < depth; k += CHUNK, fragments += 4 * WARP_SIZE) {
        split_value a[4][4];
        EACH(index, 4) split_four(a[index], fragments[index * WARP_SIZE]);
        EACH(pair, PAIRS) {
            split_value b[4];
            split_four(b, *(SHARED const uint4 *)(mine + 8 * pair * stride + k));
            EACH(fragment, 2) {
                // An mma cuts its sums off where it should round, so each chunk starts from zero and is added here.
                float part[4] = {0};
                EACH(turn, 2) SPLIT_MMA(part, a[2 * turn + fragment], rest, b + 2 * turn, high);
                EACH(turn, 2) SPLIT_MMA(part, a[2 * turn + fragment], high, b + 2 * turn, rest);
                EACH(turn, 2) SPLIT_MMA(part, a[2 * turn + fragment], high, b + 2 * turn, high);
                EACH(index, 4) {
                    if (2 * pair + index % 2 < SLOTS)
                        total[2 * fragment + index / 2][2 * pair + index % 2] += part[index];
                }
            }
        }
    }
}

#else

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

// Adds one of the two turns of a chunk of a tile, times that of a pair of slots, to `total`.
INLINE void multiply_pair(sums total[PLANES][2 * PAIRS], const uint4 a[4], const uint4 b, const int pair,
                          const int turn) {
    EACH(fragment, 2) {
        mma(&total[2 * fragment][2 * pair], &total[2 * fragment + 1][2 * pair], a[2 * turn + fragment],
            turn == 0 ? b.x : b.z, turn == 0 ? b.y : b.w);
    }
}

// Adds the tile's weights times the block's operands to `total`. Assumes that CHUNK divides `depth`.
INLINE void multiply(sums total[PLANES][SLOTS], WEIGHT_SPACE const weight *tile, SHARED const operand *block,
                     const int stride, const int depth, const int first_plane) {
    WEIGHT_SPACE const uint4 *fragments = (WEIGHT_SPACE const uint4 *)tile + LANE;
    SHARED const operand *mine = own_operands(block, stride);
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
            EACH(turn, 2) multiply_pair(sets[turn % SETS], a, b, pair, turn);
        }
    }
    EACH(plane, PLANES)
        EACH(slot, SLOTS) {
            total[plane][slot] = SETS == 1 ? sets[0][plane][slot] : sets[0][plane][slot] + sets[SETS - 1][plane][slot];
        }
}

#endif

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
