// The arithmetic of one float cell, as docs/numerics.md defines it. lstm.cl decides who computes what.
// From the host: ACTIVATION, CELL_CLIP and PROJECTION_CLIP, and GATE_SLOPE if the gates are hard sigmoids.

#define CELL_TYPE float
#define HOISTED_TYPE float
#define NORM_PASSES 2  // the second measures from the first one's mean, so that the variance comes from centred values

typedef float moment;
typedef floats moments;
typedef struct {
    float mean, inverse_deviation;
} statistics;

INLINE floats input_term(global const short *tables, const int gate, const floats sum) { return sum; }

INLINE floats add_recurrent_term(global const short *tables, const int gate, const floats a, const floats sum) {
    return CELL_KIND == GRU_CELL && gate == CANDIDATE_INPUT ? a : a + sum;
}

INLINE floats add_peephole_term(const int gate, const floats a, const floats peephole, const floats cell) {
    return a + peephole * cell;
}

#ifdef GATE_SLOPE
#define GATE_CURVE(x) clip(GATE_SLOPE * (x) + 0.5f, 0.0f, 1.0f)
#else
#define GATE_CURVE(x) activate(SIGMOID, x)
#endif

#if CELL_KIND == LSTM_CELL

INLINE floats gate_value(const int gate, const floats gates[PLANES]) {
    if (gate == INPUT_GATE && CIFG) return 1.0f - GATE_CURVE(gates[FORGET_GATE]);
    return gate == CELL_GATE ? activate(ACTIVATION, gates[gate]) : GATE_CURVE(gates[gate]);
}

INLINE floats next_cell(global const short *tables, const floats gates[PLANES], const floats cell) {
    const floats next =
        gate_value(FORGET_GATE, gates) * cell + gate_value(INPUT_GATE, gates) * gate_value(CELL_GATE, gates);
    return CELL_CLIP > 0 ? clip(next, -CELL_CLIP, CELL_CLIP) : next;
}

INLINE floats hidden_state(global const short *tables, const floats output_gate, const floats cell) {
    return GATE_CURVE(output_gate) * activate(ACTIVATION, cell);
}

#else

// These cells have h alone. It is kept as an LSTM's cell is, so it stays float32 whatever the operands' type.
INLINE floats next_cell(global const short *tables, const floats gates[PLANES], const floats h) {
    if (CELL_KIND == PLAIN_CELL) return activate(ACTIVATION, gates[PLAIN_SUM]);
    const floats keep = GATE_CURVE(gates[UPDATE_GATE]);
    const floats sum = gates[CANDIDATE_INPUT] + GATE_CURVE(gates[RESET_GATE]) * gates[CANDIDATE_RECURRENT];
    return keep * h + (1.0f - keep) * activate(ACTIVATION, sum);
}

INLINE floats hidden_state(global const short *tables, const floats output_gate, const floats h) { return h; }

#endif

INLINE floats projected_state(global const short *tables, const floats sum) {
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
