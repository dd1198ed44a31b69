// The output stages of low-precision GEMM. From the host: STAGE, the clamp LOWEST to HIGHEST, ONLY_SHRINKS if every
// exponent is below 0, and SMALL_OFFSET if the offset is within 2^16.

#pragma OPENCL FP_CONTRACT OFF

enum { NO_STAGE, FIXED_POINT_STAGE, INTEGER_STAGE, FLOAT_STAGE };

INLINE ints limit_long(const longs x) { return CONVERT(int, min(max(x, (longs)LOWEST), (longs)HIGHEST)); }

INLINE ints output_stage(const ints sum, const ints multiplier, const ints shift, const int offset) {
    if (STAGE == FIXED_POINT_STAGE) {
        const ints scaled = ONLY_SHRINKS ? shrink(sum, multiplier, -shift) : rescale(sum, multiplier, shift);
        if (SMALL_OFFSET) return limit(scaled, LOWEST - offset, HIGHEST - offset) + offset;
        return limit_long(CONVERT(long, scaled) + (long)offset);
    }
    if (STAGE == INTEGER_STAGE)
        return limit_long(((CONVERT(long, sum) + (long)offset) * CONVERT(long, multiplier)) >> CONVERT(long, shift));
    if (STAGE == FLOAT_STAGE) {
        const floats real = CONVERT(float, sum) * JOIN(as_, VECTOR(float))(multiplier) + (float)offset;
        return CONVERT(int, round(clamp(real, (floats)LOWEST, (floats)HIGHEST)));
    }
    return sum;
}
