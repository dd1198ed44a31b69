// The arithmetic of one float LSTM cell, as docs/numerics.md defines it. lstm.cl decides who computes what.
// From the host: ACTIVATION, CELL_CLIP and PROJECTION_CLIP.

#define CELL_TYPE float
#define HOISTED_TYPE float
#define NORM_PASSES 2  // the second measures from the first one's mean, so that the variance comes from centred values

typedef float moment;
typedef floats moments;
typedef struct {
    float mean, inverse_deviation;
} statistics;

INLINE floats input_term(const int gate, const floats sum) { return sum; }
INLINE floats add_recurrent_term(const int gate, const floats a, const floats sum) { return a + sum; }

INLINE floats add_peephole_term(const int gate, const floats a, const floats peephole, const floats cell) {
    return a + peephole * cell;
}

INLINE floats gate_value(const int gate, const floats gates[PLANES]) {
    if (gate == INPUT_GATE && CIFG) return 1.0f - activate(SIGMOID, gates[FORGET_GATE]);
    return activate(gate == CELL_GATE ? ACTIVATION : SIGMOID, gates[gate]);
}

INLINE floats next_cell(global const short *tables, const floats gates[PLANES], const floats cell) {
    const floats next =
        gate_value(FORGET_GATE, gates) * cell + gate_value(INPUT_GATE, gates) * gate_value(CELL_GATE, gates);
    return CELL_CLIP > 0 ? clip(next, -CELL_CLIP, CELL_CLIP) : next;
}

INLINE floats hidden_state(global const short *tables, const floats output_gate, const floats cell) {
    return activate(SIGMOID, output_gate) * activate(ACTIVATION, cell);
}

INLINE floats projected_state(const floats sum) {
    return PROJECTION_CLIP > 0 ? clip(sum, -PROJECTION_CLIP, PROJECTION_CLIP) : sum;
}

// The value whose sum and sum of squares layer norm needs; 0 in the padding after the last cell.
INLINE moments moment_of(const floats a, SHARED const statistics *earlier, const int pass, const ints is_cell) {
    // Not ?:, which PoCL 3.1 turns into wrong code here.
    return select((floats)0.0f, a - (pass == 0 ? 0.0f : earlier->mean), is_cell);
}

INLINE moments square(const moments a) { return a * a; }

INLINE void finish_statistics(SHARED statistics *result, const int gate, const float sum, const float squares,
                              const int pass) {
    if (pass == 0)
        result->mean = sum / CELLS;
    else
        result->inverse_deviation = isfinite(squares) ? rsqrt(squares / CELLS + 1e-8f) : NAN;
}

INLINE floats normalise(const int gate, const floats a, SHARED const statistics *of, const floats scale,
                        const floats bias) {
    return scale * ((a - of->mean) * of->inverse_deviation) + bias;
}
