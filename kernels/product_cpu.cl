// The inner product in vector instructions, for one work-item a group.
//
// Weights are packed as [depth / CHUNK][plane][row][CHUNK]: a lane holds one row's CHUNK weights, and every lane meets
// the same operands. 8-bit operands are unsigned with VNNI, which wants them so, and else signed.

#ifndef VNNI
#define VNNI 0  // the processor has AVX-512 VNNI, whether or not the compiler knows it
#endif

#ifndef SYMMETRIC_WEIGHTS
#define SYMMETRIC_WEIGHTS 0  // none is -128, so all can be negated
#endif

#define CHUNK (4 / (int)sizeof(operand))  // the depth of one turn of the loop
#define SETS (SLOTS == 1 && LANES == 16 ? 2 : 1)
#define ROW_PARTS 1  // sum_tile_rows leaves one sum a warp

#if FLOATING

#define TOTAL float
typedef floats chunk;

INLINE chunk load_weights(global const weight *from) { return LOAD_WEIGHTS(LANES, from); }
INLINE chunk load_operands(SHARED const operand *from) { return (floats)(*from); }
INLINE sums add_chunk(const sums total, const chunk a, const chunk b) { return total + a * b; }

#else

#define TOTAL long
typedef ints chunk;

INLINE chunk load_weights(global const weight *from) { return *(global const ints *)from; }
INLINE chunk load_operands(SHARED const operand *from) { return (ints)(*(SHARED const int *)from); }

#if LANES == 16 && defined(__AVX512BW__)
#define MULTIPLY_PAIRS __builtin_ia32_pmaddwd512
#define MULTIPLY_BYTES __builtin_ia32_pmaddubsw512
#define WITH_SIGNS(values, of) (((values) ^ ((of) >> 7)) - ((of) >> 7))
#elif LANES == 8 && defined(__AVX2__)
#define MULTIPLY_PAIRS __builtin_ia32_pmaddwd256
#define MULTIPLY_BYTES __builtin_ia32_pmaddubsw256
#define WITH_SIGNS __builtin_ia32_psignb256
#endif
typedef short pairs __attribute__((vector_size(4 * LANES)));
typedef char bytes __attribute__((vector_size(4 * LANES)));

INLINE sums add_chunk(sums total, const chunk a, const chunk b) {
#if VNNI && LANES == 16 && defined(__AVX512BW__)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(b), "v"(a));
    return total;
#elif defined(MULTIPLY_PAIRS) && !VNNI && SYMMETRIC_WEIGHTS
    // pmaddubsw saturates, but not on two products of at most 128 x 127. So the operands give the weights their signs.
    const bytes operands = __builtin_astype(b, bytes);
    const pairs products =
        MULTIPLY_BYTES(WITH_SIGNS(operands, operands), WITH_SIGNS(__builtin_astype(a, bytes), operands));
    return total + __builtin_astype(MULTIPLY_PAIRS(products, __builtin_astype((ints)0x10001, pairs)), ints);
#elif defined(MULTIPLY_PAIRS) && !VNNI
    const pairs weights = __builtin_astype(a, pairs), operands = __builtin_astype(b, pairs);
    return total + __builtin_astype(MULTIPLY_PAIRS((weights << 8) >> 8, (operands << 8) >> 8), ints) +
           __builtin_astype(MULTIPLY_PAIRS(weights >> 8, operands >> 8), ints);
#else
    EACH(byte, 4) total += ((a << (24 - 8 * byte)) >> 24) * (((b << (24 - 8 * byte)) >> 24) & (VNNI ? 255 : -1));
    return total;
#endif
}

#endif

// Adds the tile's weights times the block's operands to `total`. Assumes that 2 * CHUNK divides `depth`.
INLINE void multiply(sums total[PLANES][SLOTS], global const weight *tile, SHARED const operand *block,
                     const int stride, const int depth, const int first_plane) {
    // Each addition waits for the last one to the same sum, so one session alone needs a second set of sums.
    sums sets[SETS][PLANES][SLOTS];
    EACH(set, SETS)
        EACH(plane, PLANES)
            EACH(slot, SLOTS) sets[set][plane][slot] = set == 0 ? total[plane][slot] : (sums)0;
#pragma unroll 2
    for (int start = 0; start < depth; start += SETS * CHUNK)
        EACH(set, SETS) {
            const int k = start + set * CHUNK;
            chunk a[PLANES];
            EACH(plane, PLANES) a[plane] = load_weights(tile + k * TILE_CHANNELS + plane * TILE_ROWS * CHUNK);
            EACH(slot, SLOTS) {
                const chunk b = load_operands(block + slot * stride + k);
                EACH(plane, PLANES) {
                    if (plane >= first_plane) sets[set][plane][slot] = add_chunk(sets[set][plane][slot], a[plane], b);
                }
            }
        }
    EACH(plane, PLANES)
        EACH(slot, SLOTS) {
            total[plane][slot] = SETS == 1 ? sets[0][plane][slot] : sets[0][plane][slot] + sets[SETS - 1][plane][slot];
        }
}

INLINE TOTAL sum_tile_rows(const VECTOR(TOTAL) values) {
#if LANES == 16
    const JOIN(TOTAL, 8) eight = values.lo + values.hi;
#else
    const JOIN(TOTAL, 8) eight = values;
#endif
    const JOIN(TOTAL, 4) four = eight.lo + eight.hi;
    return (four.x + four.z) + (four.y + four.w);
}
