// The stages of fused.cl that compute each value by itself: operators, and the copies that wires need.
// From the host: a macro APPLY_Name for each operator in use, from its row in model/operators.py.

#if GROUP_SIZE == 1
#define NEXT_STAGE ((void)0)
#else
#define NEXT_STAGE barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#endif

#ifndef HIDE_PLACE
#define HIDE_PLACE 0  // PoCL 3.1 makes wrong code once it sees the same test of a work-item on both sides of a barrier
#endif
INLINE uint place_in_group(void) {
#if GROUP_SIZE == 1
    return 0;
#elif HIDE_PLACE
    volatile uint place = get_local_id(0) % GROUP_SIZE;
    return place;
#else
    return LINKED ? get_local_id(0) % GROUP_SIZE : get_local_id(0);
#endif
}

// Shares a stage's tasks among the group's work-items.
#define EACH_TASK(index, count) for (int index = place_in_group(); index < (count); index += GROUP_SIZE)

// A model has hundreds of loops, and unrolling them all would take the compiler minutes.
#if UNROLL  // the kernel is short, so a work-item may start several loads before it waits for the first
#define OVERLAPPED _Pragma("unroll 4")
#else
#define OVERLAPPED ROLLED
#endif

// EACH_POINT runs a statement at each point (a, b, c, d) of a box. No stage reads what it writes.
#if GROUP_SIZE == 1
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety) interleave_count(1) unroll(disable)")
#define EACH_POINT(A, B, C, D, statement)      \
    ROLLED for (int a = 0; a < A; ++a)         \
        ROLLED for (int b = 0; b < B; ++b)     \
            ROLLED for (int c = 0; c < C; ++c) \
                INDEPENDENT for (int d = 0; d < D; ++d) statement
#else
#define EACH_POINT(A, B, C, D, statement)                                                             \
    OVERLAPPED for (uint point = place_in_group(); point < A * B * C * D; point += GROUP_SIZE) {      \
        const int a = point / (B * C * D), b = point / (C * D) % B, c = point / D % C, d = point % D; \
        statement;                                                                                    \
    }

// Several stages in one loop. A work-item first LOADS the operands of a few points, since the compiler would not move a
// load past a store. The STEPS then pass each RESULT on in a register.
#define BURST_POINTS (UNROLL ? 4 : 1)
#define EACH_MERGED_POINT(A, B, C, D, loads, results, LOADS, STEPS)                                           \
    ROLLED for (uint first = place_in_group(); first < A * B * C * D; first += BURST_POINTS * GROUP_SIZE) {   \
        float loaded[BURST_POINTS][loads + 1], own_results[results];                                          \
        EACH(computing, 2)                                                                                    \
            EACH(turn, BURST_POINTS) {                                                                        \
                if (turn * GROUP_SIZE >= A * B * C * D) continue;                                             \
                const uint wanted = first + turn * GROUP_SIZE;                                                \
                const uint point = turn == 0 ? wanted : min(wanted, (uint)(A * B * C * D - 1));               \
                const int a = point / (B * C * D), b = point / (C * D) % B, c = point / D % C, d = point % D; \
                if (!computing) {                                                                             \
                    LOADS;                                                                                    \
                } else if (wanted == point) {                                                                 \
                    STEPS;                                                                                    \
                }                                                                                             \
            }                                                                                                 \
    }
#define LOADED(index) loaded[turn][index]
#define RESULT(index) own_results[index]
#define SET(name, x) name = (x)
#define THEN(first, second) \
    first;                  \
    second
#endif

// The element of a vector that belongs to the point. A box that needs a table has only the axis d.
#define STRIDED(vector, first, A, B, C, D) (vector)[first + a * A + b * B + c * C + d * D]
#define LISTED(vector, table) (vector)[(table)[d]]
#define REAL(x) ((float)(x))

// NaN and infinity may pass between stages. Where they must not arrive, the session is reported.
INLINE float checked(const float x, int *faults) {
    *faults |= !(fabs(x) <= FLT_MAX);
    return x;
}
#define CHECKED(x) checked(x, &faults)
#define PUT(place, x) place = (x)
#define PUT_STATE(place, x) \
    if (!stalled) place = CHECKED(x)

// A CPU's compiler does not vectorise a loop that calls exp or the like, so those operators get whole vectors.
// The last one may reach into the padding that follows each value in the work memory.
#define EACH_VECTOR(to, size, x) ROLLED for (int k = 0; k < size; k += LANES) STORE(x, to + k)
#define VECTOR_OF(from) LOAD(from + k)
#define SPREAD(x) ((floats)(x))

INLINE float round_to_half(const float x) {
    ushort bits;
    vstore_half_rte(x, 0, (private half *)&bits);
    return vload_half(0, (private half *)&bits);
}

INLINE float quantize(const float real, const float scale, const float zero_point, const float lowest,
                      const float highest) {
    const float x = fmin(fmax(real, -512 * scale), 512 * scale), estimate = x / scale;
    // OpenCL's division may be off in the last places; one correction gives the quotient that the host has.
    const float steps = estimate + fma(-estimate, scale, x) / scale;
    return clamp(round(steps) + zero_point, lowest, highest);
}
INLINE float counted(const float x, const float low, const float high, int *clipped) {
    *clipped += (x < low) | (x > high);
    return x;
}
#define QUANTIZE(scale, zero_point, lowest, highest, low, high, x) \
    quantize(counted(CHECKED(x), low, high, &clipped), scale, zero_point, lowest, highest)
#define DEQUANTIZE(scale, zero_point, code) ((code - zero_point) * scale)
#define LOOK_UP(table, code) (table)[(int)code & 255]

// The host checks ids too, but a read outside the table would end every session on the device.
#define IS_ID(id, vocabulary) (id >= 0 && id < vocabulary && id == (int)id)
#define ROW_OF(id, vocabulary) (IS_ID(id, vocabulary) ? (size_t)id : 0)
#define EMBED(read, table, scales, vocabulary, width, id, column)              \
    ((IS_ID(id, vocabulary) ? 1.0f : NAN) * (scales)[ROW_OF(id, vocabulary)] * \
     read(ROW_OF(id, vocabulary) * width + (int)column, table))
#define READ_PLAIN(index, table) (table)[index]

#define COPY(x) x
#define SQUARE(x) (x * x)
#define MAGNITUDE(epsilon, real, imaginary) sqrt(real * real + imaginary * imaginary + epsilon)
#define SCALED_DIFFERENCE(factor, x, y) (factor * (x - y))
#define SQUARED_DIFFERENCE(x, y) ((x - y) * (x - y))
// A variance that overflowed would scale everything to 0, which looks like an answer.
#define INVERSE_DEVIATION(size, epsilon, squares) (isfinite(squares) ? rsqrt(squares / size + epsilon) : NAN)
#define NORMALISE(x, mean, scale, weight, bias) (weight * ((x - mean) * scale) + bias)
