// The arithmetic of one integer LSTM cell, as docs/numerics.md defines it. lstm.cl decides who computes what.
//
// From the host: a multiplier for each gate in INPUT_MULTIPLIERS, RECURRENT_MULTIPLIERS, PEEPHOLE_MULTIPLIERS and
// NORM_MULTIPLIERS; VARIANCE_FLOORS; HIDDEN_MULTIPLIER, PROJECTION_MULTIPLIER, CELL_SHIFT, the clips and the zero
// points.

#define CELL_TYPE short
#define HOISTED_TYPE short
#define NORM_PASSES 1

typedef long moment;
typedef longs moments;
typedef struct {
    int2 inverse_deviation;
    int mean;
} statistics;

#define PICK(gate, a, b, c, d) ((gate) == 0 ? (a) : (gate) == 1 ? (b) : (gate) == 2 ? (c) : (d))
#define OF_GATE(gate, values) PICK(gate, values)

INLINE ints input_term(global const short *tables, const int gate, const ints sum) {
    return saturate16(rescale_term(sum, OF_GATE(gate, INPUT_MULTIPLIERS)));
}

INLINE ints add_recurrent_term(global const short *tables, const int gate, const ints a, const ints sum) {
    return saturate16(a + rescale_term(sum, OF_GATE(gate, RECURRENT_MULTIPLIERS)));
}

INLINE ints add_peephole_term(const int gate, const ints a, const ints peephole, const ints cell) {
    return saturate16(a + rescale_term(peephole * cell, OF_GATE(gate, PEEPHOLE_MULTIPLIERS)));
}

INLINE ints next_cell(global const short *tables, const ints gates[PLANES], const ints cell) {
    const ints forget = sigmoid16(tables, gates[FORGET_GATE]);
    const ints admit = CIFG ? 32767 - forget : sigmoid16(tables, gates[INPUT_GATE]);
    const ints update = tanh16(tables, gates[CELL_GATE], 3);
    const ints next = rounding_shift(forget * cell, 15) + rounding_shift(admit * update, 30 + CELL_SHIFT);
    return CELL_CLIP > 0 ? limit(next, -CELL_CLIP, CELL_CLIP) : saturate16(next);
}

INLINE ints hidden_state(global const short *tables, const ints output_gate, const ints cell) {
    const ints product = sigmoid16(tables, output_gate) * tanh16(tables, cell, 15 + CELL_SHIFT);
    return saturate8(rescale_term(product, HIDDEN_MULTIPLIER) + HIDDEN_ZERO_POINT);
}

INLINE ints projected_state(global const short *tables, const ints sum) {
    const ints state = rescale_term(sum, PROJECTION_MULTIPLIER) + OUTPUT_ZERO_POINT;
    return PROJECTION_CLIP > 0 ? limit(state, -PROJECTION_CLIP, PROJECTION_CLIP) : saturate8(state);
}

#if LAYER_NORM

// The value whose sum and sum of squares layer norm needs; 0 in the padding after the last cell.
INLINE moments moment_of(const ints a, SHARED const statistics *earlier, const int pass, const ints is_cell) {
    return CONVERT(long, is_cell ? a : (ints)0);
}

INLINE moments square(const moments a) { return CONVERT(long, CONVERT(int, a) * CONVERT(int, a)); }

INLINE int multiply32(const int a, const int b) { return (int)(((long)a * b + (1 << 30)) >> 31); }

// 1 / sqrt(v) as a multiplier, by gemmlowp's five Newton steps.
INLINE int2 inverse_square_root(long v) {
    if (v <= 1) return (int2)(INT_MAX, 0);
    // The even shift that brings v into [2^27, 2^29).
    const int pairs = (64 - (int)clz(v) - 28) >> 1;
    v = pairs >= 0 ? v >> (2 * pairs) : v << (-2 * pairs);
    const int shift = 11 + pairs, half_v = (int)((v >> 1) + 1) >> 1;
    int y = 1 << 28;
    EACH(turn, 5) {
        // y stays near [1, 2] in Q3.28, so of the definition's two saturations only the cube's can happen.
        const int cube = multiply32(multiply32(y, y), y);
        y = 8 * (multiply32(3 << 27, y) - multiply32(half_v, cube < 1 << 25 ? 64 * cube : INT_MAX));
    }
    y = multiply32(y, 1518500250);
    return shift < 0 ? (int2)(y << -shift, 0) : (int2)(y, -shift);
}

INLINE void finish_statistics(SHARED statistics *result, const int gate, const long sum, const long squares,
                              const int pass) {
    const long mean = 1024 * sum / CELLS;
    const long variance = (squares * ((1 << 20) / CELLS) - mean * mean) / (1 << 20);
    result->mean = (int)mean;
    result->inverse_deviation = inverse_square_root(variance < 1 ? OF_GATE(gate, VARIANCE_FLOORS) : variance);
}

INLINE ints normalise(const int gate, const ints a, SHARED const statistics *of, const ints scale, const ints bias) {
    const int2 inverse = of->inverse_deviation;
    const ints unit = multiply_and_shift(1024 * a - of->mean, (ints)inverse.x, (ints)-inverse.y);
    const longs wide = CONVERT(long, unit) * CONVERT(long, scale) + CONVERT(long, bias);
    // |unit| <= 2^26 and |scale| <= 2^15, so only the very ends of this can leave 32 bits.
    const longs rounded = (wide + 512 + (wide >> 63)) >> 10;
    const ints narrow = CONVERT(int, min(max(rounded, (longs)INT_MIN), (longs)INT_MAX));
    return saturate16(rescale_term(narrow, OF_GATE(gate, NORM_MULTIPLIERS)));
}

#endif
