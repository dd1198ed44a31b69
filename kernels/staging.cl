// Moving one row between global memory and a group's workspace. One warp moves one row.

// Fills `depth` operands: `size` from the signal, then zeros. `piece` must divide both, and the signal's alignment.
INLINE void stage_row(SHARED operand *to, global const signal *from, const int size, const int depth, const int piece) {
    for (int k = LANE * piece; k < size; k += WARP_SIZE * piece) copy_to_operands(to + k, from + k, piece);
    for (int k = size + LANE; k < depth; k += WARP_SIZE) to[k] = 0;
}

// Returns whether this work-item's share was finite.
INLINE bool unstage_row(global signal *to, SHARED const operand *from, const int size, const int piece) {
    bool finite = true;
    for (int k = LANE * piece; k < size; k += WARP_SIZE * piece) finite &= copy_from_operands(to + k, from + k, piece);
    return finite;
}
