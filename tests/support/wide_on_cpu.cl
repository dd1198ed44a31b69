// Takes the place of wide_wgmma.cl on a CPU. Work-items pass each other through local
// memory what tensor cores would take from their registers.

INLINE void choose_target(void) {}
INLINE void end_stage_copies(void) {}
INLINE void await_stage_copies(void) {}
INLINE void finish_stage(wide_sums total, wide_sums parts) {}

#if FLOATING && HALF_OPERANDS
INLINE uint two_operands(const float2 x) {
    return four_to_halves((float4)(in_half_range(x.x), in_half_range(x.y), 0, 0)).x;
}
#endif

INLINE sums multiply_words(const uint weights, const uint values) {
#if !FLOATING
    const int4 products = convert_int4(as_char4(weights)) * convert_int4(as_char4(values));
    return products.x + products.y + products.z + products.w;
#elif HALF_OPERANDS
    return dot(vload_half2(0, (private const half *)&weights), vload_half2(0, (private const half *)&values));
#else
    return as_float(weights) * as_float(values);
#endif
}

// The local memory after the stages is this function's. The macro below makes room for it.
INLINE void start_stage(wide_sums total, wide_sums parts, local uint4 *weights,
                        const uint4 operands[STAGE_CHUNKS][SLOTS]) {
    local uint4(*passed)[SLOTS] = (local void *)(weights + HELD_STAGES * STAGE_PIECES);
    for (int chunk = 0; chunk < STAGE_CHUNKS; ++chunk) {
        for (int slot = 0; slot < SLOTS; ++slot) passed[get_local_id(0)][slot] = operands[chunk][slot];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int index = 0; index < OWN_TILES * PLANES * SLOTS; ++index) {
            const int tile = index / (PLANES * SLOTS), plane = index / SLOTS % PLANES, slot = index % SLOTS;
            for (int word = 0; word < 16 * WEIGHT_PARTS; ++word) {
                const int neighbour = word % 4, quarter = word / 4 % 4, channel = LANE % 4 * 2 + plane % 2;
                local uint4 *b = PART_OF(weights, 2 * tile + plane / 2, chunk, word / 16) + 8 * quarter + channel;
                local uint4 *a = passed[get_local_id(0) / 4 * 4 + neighbour] + slot;
                total[tile][plane][slot] += multiply_words(((local uint *)b)[neighbour], ((local uint *)a)[quarter]);
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}

#undef LOCAL_ARRAY
#define LOCAL_ARRAY(type, name, count) local type name[2 * (count) + GROUP_SIZE * SLOTS]
