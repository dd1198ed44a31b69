// The integer primitives of docs/numerics.md, and the types of an 8-bit product.

#ifndef OPERAND_FLIP
#define OPERAND_FLIP 0  // 0x80 where the product wants the other signedness than the signal has
#endif

#define FLOATING 0
#define HALVES 0
#define NUMBER int
#define ALL_FINITE(x) true
typedef uchar signal;   // as it lies in global memory
typedef uchar operand;  // as the product reads it
typedef char weight;
typedef ints sums;

INLINE ints limit(const ints x, const int low, const int high) { return min(max(x, (ints)low), (ints)high); }
INLINE ints saturate8(const ints x) { return limit(x, -128, 127); }
INLINE ints saturate16(const ints x) { return limit(x, -32768, 32767); }

// Divides by 2^shift, with ties away from zero. Assumes that x is at least 2^(shift - 1) short of overflow.
INLINE ints rounding_shift(const ints x, const int shift) {
    return shift == 0 ? x : (x + ((1 << shift) >> 1) + (x >> 31)) >> shift;
}

INLINE ints saturating_shift(const ints x, const ints shift) {
    const ints shifted = x << shift;
    return (shifted >> shift) == x ? shifted : (x >> 31) ^ INT_MAX;
}

// Rounds x * mantissa / 2^31 with ties up, then divides that by 2^right with ties away from zero. Both roundings are
// additions before a floor, and the second one's depends only on x's sign, so one 64-bit shift does both exactly.
INLINE ints multiply_and_shift(const ints x, const ints mantissa, const ints right) {
    const ints second = right > 0 ? ((ints)1 << (right - 1)) + (x >> 31) : (ints)0;
    const longs nudge = (CONVERT(long, second) << 31) + (1 << 30);
    return CONVERT(int, (CONVERT(long, x) * CONVERT(long, mantissa) + nudge) >> CONVERT(long, right + 31));
}

// The same for right >= 1, which needs only the upper half of the product.
INLINE ints shrink(const ints x, const ints mantissa, const ints right) {
#if LANES == 16 && defined(__clang__)
    // Processors multiply every other lane into 64 bits, so take the even and the odd ones where they lie.
    const long8 pairs = as_long8(x), factors = as_long8(mantissa);
    const long8 even = ((pairs << 32 >> 32) * (factors << 32 >> 32) + (1 << 30)) << 1;
    const long8 odd = ((pairs >> 32) * (factors >> 32) + (1 << 30)) << 1;
    const ints first = __builtin_shufflevector(as_int16(even), as_int16(odd), 1, 17, 3, 19, 5, 21, 7, 23, 9, 25, 11, 27,
                                               13, 29, 15, 31);
    // `first` is the first rounding. The second adds a half, less one for a negative x, without overflow.
    const ints lowered = first + (x >> 31);
    return (lowered >> right) + ((lowered >> (right - 1)) & 1);
#else
    const longs nudge = ((longs)1 << CONVERT(long, right + 30)) + (1 << 30);
    const longs product =
        CONVERT(long, x) * CONVERT(long, mantissa) + (nudge - CONVERT(long, JOIN(as_, VECTOR(uint))(x) & 0x80000000u));
    return CONVERT(int, product >> 32) >> (right - 1);
#endif
}

// x * mantissa * 2^(exponent - 31), for a mantissa >= 0.
INLINE ints rescale(const ints x, const ints mantissa, const ints exponent) {
    return multiply_and_shift(saturating_shift(x, limit(exponent, 0, 31)), mantissa, max(-exponent, (ints)0));
}

// For a result that is added to a 16-bit value and then saturated: it is kept small enough for that sum.
INLINE ints rescale_term(const ints x, const int2 multiplier) {
    if (multiplier.y < 0) return shrink(x, (ints)multiplier.x, (ints)-multiplier.y);
    return limit(rescale(x, (ints)multiplier.x, (ints)multiplier.y), -(1 << 30), 1 << 30);
}

typedef uint4 piece_value;

INLINE piece_value load_piece(global const signal *from, const int piece) {
    return piece == 16 ? *(global const uint4 *)from : (uint4)(piece == 4 ? *(global const uint *)from : *from);
}

INLINE void store_piece(SHARED operand *to, const piece_value value, const int piece) {
    const uint4 flipped = value ^ (OPERAND_FLIP * 0x01010101u);
    if (piece == 16)
        *(SHARED uint4 *)to = flipped;
    else if (piece == 4)
        *(SHARED uint *)to = flipped.x;
    else
        *to = flipped.x;
}

// Returns whether all were finite.
INLINE bool copy_from_operands(global signal *to, SHARED const operand *from, const int piece) {
    if (piece == 16)
        *(global uint4 *)to = *(SHARED const uint4 *)from ^ (OPERAND_FLIP * 0x01010101u);
    else if (piece == 4)
        *(global uint *)to = *(SHARED const uint *)from ^ (OPERAND_FLIP * 0x01010101u);
    else
        *to = *from ^ OPERAND_FLIP;
    return true;
}

INLINE void store_operands(SHARED operand *to, const ints codes) {
    STORE(CONVERT(uchar, (codes ^ OPERAND_FLIP) & 255), to);
}
