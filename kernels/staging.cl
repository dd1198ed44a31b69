// Moving rows between global memory and a group's workspace, in pieces of 1, 4 or 16 elements.

#ifndef RESIDENT
#define RESIDENT 0  // the group first copies its weights to local memory
#endif

#if RESIDENT
#define WEIGHT_SPACE local
#else
#define WEIGHT_SPACE global
#endif

// Fills `places` rows of `depth` operands. PRESENT and SOURCE are expressions in `place` and `k`: whether the piece at
// k exists, and its address. The others become zeros. `piece` must divide `depth` and the alignment of every row.
#define STAGE_ROWS(to, stride, places, depth, piece, PRESENT, SOURCE) \
    STAGE_WITH(load_piece, store_piece, to, stride, places, depth, piece, PRESENT, SOURCE)

#if GROUP_SIZE == 1
#define STAGE_WITH(load, store, to, stride, places, depth, piece, PRESENT, SOURCE) \
    for (int place = 0; place < (places); ++place)                                 \
        for (int k = 0; k < (depth); k += (piece))                                 \
    store((to) + place * (stride) + k, (PRESENT) ? load(SOURCE, piece) : (piece_value)0, piece)
#else
// A work-item starts several loads before it waits for the first.
#define STAGING_BURST 4
#define STAGE_WITH(load, store, to, stride, places, depth, piece, PRESENT, SOURCE)                        \
    for (int burst = 0; burst < (places) * ((depth) / (piece)); burst += STAGING_BURST * GROUP_SIZE) {    \
        piece_value loaded[STAGING_BURST];                                                                \
        EACH(storing, 2)                                                                                  \
            EACH(turn, STAGING_BURST) {                                                                   \
                const uint index = burst + turn * GROUP_SIZE + get_local_id(0);                           \
                const int place = index / ((depth) / (piece)), k = index % ((depth) / (piece)) * (piece); \
                if (!storing)                                                                             \
                    loaded[turn] = place < (places) && (PRESENT) ? load(SOURCE, piece) : (piece_value)0;  \
                else if (place < (places))                                                                \
                    store((to) + place * (stride) + k, loaded[turn], piece);                              \
            }                                                                                             \
    }
#endif

// The same for the launch's input, where INDEX is the piece's place in it.
#if HALVES
#define STAGE_INPUT(to, stride, places, depth, piece, PRESENT, INDEX)                            \
    if (batch.modes & NARROW_INPUT) {                                                            \
        STAGE_WITH(load_half_piece, store_half_piece, to, stride, places, depth, piece, PRESENT, \
                   BATCH_INPUT(ushort) + INDEX);                                                 \
    } else {                                                                                     \
        STAGE_ROWS(to, stride, places, depth, piece, PRESENT, BATCH_INPUT(signal) + INDEX);      \
    }
#else
#define STAGE_INPUT(to, stride, places, depth, piece, PRESENT, INDEX) \
    STAGE_ROWS(to, stride, places, depth, piece, PRESENT, BATCH_INPUT(signal) + INDEX)
#endif

// One warp stores part of a row. Returns whether this work-item's share was finite.
// With `as_halves`, `to` points at float16.
INLINE bool unstage_row(global void *to, const int first, SHARED const operand *from, const int size, const int piece,
                        const bool as_halves) {
    bool finite = true;
    for (int k = first + LANE * piece; k < first + size; k += WARP_SIZE * piece) {
#if HALVES
        if (as_halves) finite &= halve_from_operands((global half *)to + k, from + k, piece);
#endif
        if (!as_halves) finite &= copy_from_operands((global signal *)to + k, from + k, piece);
    }
    return finite;
}

// Starts to copy 16 bytes.
INLINE void start_copy(local void *to, global const void *from) {
#if ASYNC_COPIES
    __asm__ __volatile__("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((uint)(size_t)to), "l"(from));
#else
    *(local uint4 *)to = *(global const uint4 *)from;
#endif
}

#if RESIDENT
// The weights are there for every work-item after finish_weight_copies and a barrier.
INLINE void start_weight_copy(local weight *to, global const weight *from, const int count) {
    const int piece = 16 / sizeof(weight);
    for (int k = get_local_id(0) * piece; k < count; k += GROUP_SIZE * piece) start_copy(to + k, from + k);
}

INLINE void finish_weight_copies(void) {
#if ASYNC_COPIES
    __asm__ __volatile__("cp.async.wait_all;" ::: "memory");
#endif
}
#endif

// `splits` warps have each summed a part of the depth of one of the group's `units`, and the first gets the whole.
// Every work-item must call it, and one that is not `busy` has no part.
INLINE void add_parts(sums total[PLANES][SLOTS], SHARED sums *parts, const int unit, const int units, const int split,
                      const int splits, const bool busy) {
#define PART(split, plane, slot) \
    parts[((((split) - 1) * units + unit) * PLANES * SLOTS + (plane) * SLOTS + (slot)) * WARP_SIZE + LANE]
    if (busy && split > 0)
        EACH(plane, PLANES)
            EACH(slot, SLOTS) PART(split, plane, slot) = total[plane][slot];
    SYNC();
    if (busy && split == 0) {
        EACH(other, splits - 1)
            EACH(plane, PLANES)
                EACH(slot, SLOTS) total[plane][slot] += PART(other + 1, plane, slot);
    }
}
