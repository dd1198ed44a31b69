// The instructions of a wide product. Four warps multiply together, and the tensor cores read the weights from local
// memory themselves. A stage runs in the background from start_stage to finish_stage.

#define PTX(text) __asm__ __volatile__(text ::: "memory")

// The driver names sm_90 as the target, which lacks wgmma. A kernel may name another before its first use.
INLINE void choose_target(void) { PTX(".target sm_90a\n"); }

INLINE void end_stage_copies(void) { PTX("cp.async.commit_group;"); }

// Waits for this work-item's part of the oldest stage.
INLINE void await_stage_copies(void) {
    __asm__ __volatile__("cp.async.wait_group %0;" ::"n"(HELD_STAGES - 2) : "memory");
    PTX("fence.proxy.async.shared::cta;");
}

// As store_operands does, this turns what float16 cannot hold into NaN: infinity times 0.
INLINE uint two_operands(const float2 x) {
    uint both;
    __asm__("cvt.rn.f16x2.f32 %0, %2, %1; fma.rn.f16x2 %0, %0, %3, %0;" : "=&r"(both) : "f"(x.x), "f"(x.y), "r"(0));
    return both;
}

// Both slots' operands in one of a chunk's two turns, in the order that tensor cores take.
INLINE uint4 turn_operands(const uint4 slots[SLOTS], const int turn) {
    return turn == 0 ? (uint4)(slots[0].x, slots[1].x, slots[0].y, slots[1].y)
                     : (uint4)(slots[0].z, slots[1].z, slots[0].w, slots[1].w);
}

#if !FLOATING
#define SPLITS_OPERANDS 0
#define WGMMA_TYPES "k32.s32.s8.s8"
#define WGMMA_OPTIONS ""
#define SUM_REGISTER "+r"
#elif HALF_OPERANDS
#define SPLITS_OPERANDS 0
#define WGMMA_TYPES "k16.f32.f16.f16"
#define WGMMA_OPTIONS ", 1, 1, 0"
#define SUM_REGISTER "+f"
#else
#define SPLITS_OPERANDS 1
#define WGMMA_TYPES "k8.f32.tf32.tf32"
#define WGMMA_OPTIONS ", 1, 1"
#define SUM_REGISTER "+f"
#endif

#define PLANE_SUMS(tile, plane)                                                                   \
    SUM_REGISTER(tile[plane][0]), SUM_REGISTER(tile[plane + 1][0]), SUM_REGISTER(tile[plane][1]), \
        SUM_REGISTER(tile[plane + 1][1])
#define TILE_SUMS(tile) PLANE_SUMS(tile, 0), PLANE_SUMS(tile, 2)

// Starts to add one turn of one part of the weights, times the operands, to all tiles.
INLINE void start_turn(wide_sums total, local const uint4 *weights, const int chunk, const int part, const int turn,
                       const uint4 a) {
    EACH(block, OWN_TILES / 4) {
        // In units of 16 bytes: where the weights start, and the distances to the next quarter and the next channels.
        const uint start = (uint)(size_t)weights / 16 + PART_OF(0, 8 * block, chunk, part) + turn * PART_PIECES / 2;
        const ulong layout = upsample((uint)EIGHT_PIECES, start + (PART_PIECES / 4 << 16));
        __asm__ __volatile__("wgmma.mma_async.sync.aligned.m64n64" WGMMA_TYPES
                             " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"
                             "%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, 1" WGMMA_OPTIONS ";"
                             : TILE_SUMS(total[4 * block]), TILE_SUMS(total[4 * block + 1]),
                               TILE_SUMS(total[4 * block + 2]), TILE_SUMS(total[4 * block + 3])
                             : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(layout));
    }
}

// Keeps the compiler from moving any use of the sums past this place.
INLINE void hold_sums(wide_sums total) {
    EACH_TILE(own)
        EACH(plane, PLANES)
            EACH(slot, SLOTS) __asm__ __volatile__("" : SUM_REGISTER(total[own][plane][slot]));
}

#define EACH_TURN(chunk, turn) EACH(chunk, STAGE_CHUNKS) EACH(turn, 2)

INLINE void start_stage(wide_sums total, wide_sums parts, local const uint4 *weights,
                        const uint4 operands[STAGE_CHUNKS][SLOTS]) {
    uint4 high[STAGE_CHUNKS][2];
    EACH_TURN(chunk, turn) high[chunk][turn] = turn_operands(operands[chunk], turn);
#if SPLITS_OPERANDS
    // As in product_tensor_core.cl: three products, the small ones first, and a stage's sums start from zero.
    uint4 rest[STAGE_CHUNKS][2];
    EACH_TURN(chunk, turn) {
        split_value four[4];
        split_four(four, high[chunk][turn]);
        high[chunk][turn] = (uint4)(four[0].high, four[1].high, four[2].high, four[3].high);
        rest[chunk][turn] = (uint4)(four[0].rest, four[1].rest, four[2].rest, four[3].rest);
    }
    EACH_TILE(own)
        EACH(plane, PLANES)
            EACH(slot, SLOTS) parts[own][plane][slot] = 0;
    total = parts;
#else
    // The assembler makes each wgmma wait for the last if the next stage's loads go to the same registers. Adding a 0
    // that it does not know makes a copy.
    EACH_TURN(chunk, turn) high[chunk][turn] += (uint)get_group_id(2);
#endif
    hold_sums(total);
    PTX("wgmma.fence.sync.aligned;");
#if SPLITS_OPERANDS
    EACH_TURN(chunk, turn) {
        start_turn(total, weights, chunk, 0, turn, rest[chunk][turn]);
        start_turn(total, weights, chunk, 1, turn, high[chunk][turn]);
    }
#endif
    EACH_TURN(chunk, turn) start_turn(total, weights, chunk, 0, turn, high[chunk][turn]);
    PTX("wgmma.commit_group.sync.aligned;");
}

INLINE void finish_stage(wide_sums total, wide_sums parts) {
    PTX("wgmma.wait_group.sync.aligned 0;");
    hold_sums(SPLITS_OPERANDS ? parts : total);
    EACH_TILE(own)
        EACH(plane, PLANES)
            EACH(slot, SLOTS) if (SPLITS_OPERANDS) total[own][plane][slot] += parts[own][plane][slot];
}
