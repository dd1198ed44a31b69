// The stages of fused.cl that combine many values: reductions, convolutions and recurrences, into the work memory.
// Their sizes are constants once they are inlined. On a CPU a value is LANES channels, and a load may reach past the
// last channel, since the host pads the work memory and the constants. Those lanes are never stored.

// A convolution sums up to this many positions at once. They share each load of a weight, and hide each other's waits.
#define POSITIONS (LANES == 1 ? 8 : 4)

// A sum's loads of weights start together in runs, and wait for the memory once.
#ifdef DEEP_LOADS  // the group may be alone on its compute unit, with no other work to fill the wait
#define IN_RUNS _Pragma("unroll 16")
#else
#define IN_RUNS _Pragma("unroll 4")
#endif

// Stores the channels from `first` on, of a row that has `size`.
INLINE void store_channels(const floats x, SHARED float *row, const int first, const int size) {
    if (size % LANES == 0 || first + LANES <= size) {
        STORE(x, row + first);
    } else {
        float lanes[LANES];
        STORE(x, lanes);
        for (int lane = 0; lane < size % LANES; ++lane) row[first + lane] = lanes[lane];
    }
}

// Folds each row into `parts` values, of which each takes every `parts`th of the row. LANES must divide `parts`, and
// `parts` the `length`, unless `type` is float.
#define FOLD(apply, type, lanes, load, store, to, from, rows, length, parts) \
    ROLLED EACH_TASK(task, rows * parts / lanes) {                           \
        const int row = task * lanes / parts * length;                       \
        const int part = task * lanes % parts;                               \
        type total = load(from + row + part);                                \
        OVERLAPPED for (int k = part + parts; k < length; k += parts) {      \
            const type next = load(from + row + k);                          \
            total = apply(total, next);                                      \
        }                                                                    \
        store(total, to + task * lanes);                                     \
    }
#define LOAD_ONE(from) (*(from))
#define STORE_ONE(x, to) (*(to) = (x))
#define FOLD_VALUES(apply, to, from, rows, length, parts) \
    FOLD(apply, float, 1, LOAD_ONE, STORE_ONE, to, from, rows, length, parts)
#define FOLD_VECTORS(apply, to, from, rows, length, parts) \
    FOLD(apply, floats, LANES, LOAD, STORE, to, from, rows, length, parts)

// From [row, y, x, group, channel] to [row, height, width, group, output]; `weights` is [tap y, tap x, channel, group,
// output]. The steps and gaps are distances in the input. A `depthwise` one has one group and an input per output.
// Each load takes a `run` of 1 or 4 channels.
INLINE void convolve(SHARED float *to, SHARED const float *from, global const float *weights, global const float *bias,
                     const int activation, const int rows, const int height, const int width, const int groups,
                     const int outputs, const int row_step, const int y_step, const int x_step, const int y_taps,
                     const int x_taps, const int channels, const int y_gap, const int x_gap, const bool depthwise,
                     const int run) {
    const int count = rows * height * width, tiles = DIVIDE_UP(outputs, LANES);
    // Each of a GPU's work-items must still get a task.
    const int spare = LANES == 1 ? count * groups * tiles / GROUP_SIZE : count;
    const int at_once = max(min(spare, min(POSITIONS, count)), 1);
    ROLLED EACH_TASK(task, DIVIDE_UP(count, at_once) * groups * tiles) {
        const int first = (uint)task % tiles * LANES, group = (uint)task / tiles % groups;
        const int channel = group * outputs + first;
        // The last block overlaps the one before it.
        const int block = min((int)((uint)task / (tiles * groups)) * at_once, count - at_once);
        int starts[POSITIONS];
        floats totals[POSITIONS];
        EACH(p, POSITIONS) {
            const uint position = block + min(p, at_once - 1);
            starts[p] = position / (height * width) * row_step + position / width % height * y_step +
                        position % width * x_step + (depthwise ? first : group * channels);
            totals[p] = LOAD(bias + channel);
        }
        ROLLED for (int y = 0; y < y_taps; ++y)
            ROLLED for (int x = 0; x < x_taps; ++x)
                IN_RUNS for (int k = 0; k < channels; k += run) {
                    global const float *tap = weights + ((y * x_taps + x) * channels + k) * groups * outputs + channel;
                    floats factors[4];
                    EACH(index, 4) if (index < run) factors[index] = LOAD(tap + index * groups * outputs);
                    EACH(p, POSITIONS) {
                        SHARED const float *input = from + starts[p] + y * y_gap + x * x_gap + k;
                        if (run == 4) {
                            const float4 four = *(SHARED const float4 *)input;
                            totals[p] = totals[p] + factors[0] * four.x + factors[1] * four.y + factors[2] * four.z +
                                        factors[3] * four.w;
                        } else if (depthwise) {
                            totals[p] += factors[0] * LOAD(input);
                        } else {
                            totals[p] += factors[0] * *input;
                        }
                    }
                }
        EACH(p, POSITIONS) {
            SHARED float *row = to + ((block + p) * groups + group) * outputs;
            if (p < at_once) store_channels(activate(activation, totals[p]), row, first, outputs);
        }
    }
}

enum { LSTM_CELL, GRU_CELL, GRU_RESET_BEFORE_CELL, PLAIN_CELL };

INLINE floats open_gate(const float slope, const floats x) {
    if (slope > 0) return clip(slope * x + 0.5f, 0.0f, 1.0f);
    return activate(SIGMOID, x);
}

// Adds `h` times the weights of `count` gates to their totals. `weights` is [cell of h, gate, cell].
INLINE void add_recurrent(floats *totals, const int count, SHARED const float *h, global const float *weights,
                          const int gates, const int cells) {
    IN_RUNS for (int k = 0; k < cells; ++k)
        EACH(gate, 4) if (gate < count) totals[gate] += h[k] * LOAD(weights + (k * gates + gate) * cells);
}

// An Rnn, as docs/numerics.md defines it. `terms` is the input's product with its bias, [row, position, gate, cell].
// `extra` is a GRU's recurrent bias or an LSTM's peepholes. Only GRU_RESET_BEFORE_CELL uses `reset`, [row, cell].
INLINE void recur(SHARED float *to, SHARED const float *terms, SHARED const float *start, SHARED const float *mask,
                  SHARED float *reset, global const float *weights, global const float *extra, const int kind,
                  const int activation, const float slope, const int rows, const int length, const int cells,
                  const bool reverse, const bool masked) {
    const int gates = kind == LSTM_CELL ? 4 : kind == PLAIN_CELL ? 1 : 3, tiles = DIVIDE_UP(cells, LANES);
    const int state_size = kind == LSTM_CELL ? 2 * cells : cells, row_size = (length - 1) * cells + state_size;
    ROLLED for (int turn = 0; turn < length; ++turn) {
        const int position = reverse ? length - 1 - turn : turn;
        SHARED const float *earlier = turn == 0 ? start : to + (reverse ? position + 1 : position - 1) * cells;
        const int earlier_step = turn == 0 ? state_size : row_size;
        if (kind == GRU_RESET_BEFORE_CELL) {
            ROLLED EACH_TASK(task, rows * tiles) {
                const int row = (uint)task / tiles, first = (uint)task % tiles * LANES;
                SHARED const float *h = earlier + row * earlier_step;
                floats total[4] = {LOAD(terms + ((row * length + position) * gates + 1) * cells + first)};
                add_recurrent(total, 1, h, weights + cells + first, gates, cells);
                store_channels(open_gate(slope, total[0]) * LOAD(h + first), reset + row * cells, first, cells);
            }
            NEXT_STAGE;
        }
        ROLLED EACH_TASK(task, rows * tiles) {
            const int row = (uint)task / tiles, first = (uint)task % tiles * LANES;
            SHARED const float *h = earlier + row * earlier_step;
            SHARED const float *term = terms + (row * length + position) * gates * cells + first;
            const bool skipped = masked && mask[row * length + position] == 0.0f;
            floats total[4], next;
            EACH(gate, 4) if (gate < gates) total[gate] = LOAD(term + gate * cells);
            if (kind == GRU_CELL) total[2] = LOAD(extra + first);
            add_recurrent(total, kind == GRU_RESET_BEFORE_CELL ? 1 : gates, h, weights + first, gates, cells);
            if (kind == PLAIN_CELL) {
                next = activate(activation, total[0]);
            } else if (kind == LSTM_CELL) {
                SHARED float *last = to + row * row_size + length * cells;
                SHARED const float *before = turn == 0 ? h + cells : last;
                const floats old = LOAD(before + first);
                floats c = open_gate(slope, total[1] + LOAD(extra + cells + first) * old) * old +
                           open_gate(slope, total[0] + LOAD(extra + first) * old) * activate(activation, total[2]);
                next = open_gate(slope, total[3] + LOAD(extra + 2 * cells + first) * c) * activate(activation, c);
                if (skipped) c = old;
                store_channels(c, last, first, cells);
            } else {
                if (kind == GRU_CELL)
                    total[2] = LOAD(term + 2 * cells) + open_gate(slope, total[1]) * total[2];
                else
                    add_recurrent(total + 2, 1, reset + row * cells, weights + 2 * cells + first, gates, cells);
                const floats keep = open_gate(slope, total[0]);
                next = keep * LOAD(h + first) + (1.0f - keep) * activate(activation, total[2]);
            }
            if (skipped) next = LOAD(h + first);
            store_channels(next, to + row * row_size + position * cells, first, cells);
        }
        NEXT_STAGE;
    }
}
