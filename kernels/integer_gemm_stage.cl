// The output stages of low-precision GEMM. From the host: STAGE, STAGE_OFFSET, the clamp LOWEST to HIGHEST,
// and ONLY_SHRINKS if every exponent is below 0.

#pragma OPENCL FP_CONTRACT OFF

enum { NO_STAGE, FIXED_POINT_STAGE, INTEGER_STAGE, FLOAT_STAGE };

INLINE ints limit_long(const longs x) { return CONVERT(int, min(max(x, (longs)LOWEST), (longs)HIGHEST)); }

INLINE ints output_stage(const ints sum, const ints multiplier, const ints shift) {
    if (STAGE == FIXED_POINT_STAGE) {
        const ints scaled = ONLY_SHRINKS ? shrink(sum, multiplier, -shift) : rescale(sum, multiplier, shift);
        if (STAGE_OFFSET / 65536 == 0)
            return limit(scaled, LOWEST - STAGE_OFFSET, HIGHEST - STAGE_OFFSET) + (int)STAGE_OFFSET;
        return limit_long(CONVERT(long, scaled) + STAGE_OFFSET);
    }
    if (STAGE == INTEGER_STAGE)
        return limit_long(((CONVERT(long, sum) + STAGE_OFFSET) * CONVERT(long, multiplier)) >> CONVERT(long, shift));
    if (STAGE == FLOAT_STAGE) {
        const floats real = CONVERT(float, sum) * JOIN(as_, VECTOR(float))(multiplier) + (float)STAGE_OFFSET;
        return CONVERT(int, round(clamp(real, (floats)LOWEST, (floats)HIGHEST)));
    }
    return sum;
}
