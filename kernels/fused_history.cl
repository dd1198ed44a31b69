// The stages of fused.cl that look at earlier steps of the batch. So `input`, which points at this step's, must come
// from an earlier kernel. Each step checks what it would keep if it were the last, so faults do not depend on chunking.

// Where a state's value `k` lies. A delay line's values may be anywhere among those of the model's `state` layers.
#define IN_TURN(table, k) (k)
#define BY_TABLE(table, k) (table)[k]

// A session's kept values and its inputs form one stream. The output is the window that starts `kept` values before
// this step's input, and the end of the stream is kept.
#define RECALL(read, to, outputs, input, inputs, before, after, kept, order, table)           \
    {                                                                                         \
        const int start = time * inputs, from_state = max(kept - start, 0);                   \
        COPY_STREAM(read, to, IN_TURN, outputs, 0, before, order, table, input - kept);       \
        EACH_TASK(k, min(kept, inputs)) CHECKED(read((input)[inputs - 1 - k]));               \
        if (time + 1 == batch.steps && !stalled)                                              \
            COPY_STREAM(read, after, order, kept, inputs, before, order, table, input - kept) \
    }

// Copies `count` values of that window from `first` on. Those before `from_state` lie in `early`, the rest in `late`.
#define COPY_STREAM(read, to, to_order, count, first, early, early_order, table, late)                  \
    {                                                                                                   \
        const int split = clamp(from_state - first, 0, count);                                          \
        EACH_TASK(k, split) (to)[to_order(table, k)] = (early)[early_order(table, start + first + k)];  \
        EACH_TASK(k, count - split) (to)[to_order(table, split + k)] = read((late)[first + split + k]); \
    }

// What the state and the blocks so far add up to, oldest first, `k` values after the start of this step's block.
INLINE float overlapped(global const float *block, global const float *old, const int size, const int hop,
                        const int time, const int k) {
    float total = time * hop + k < size - hop ? old[time * hop + k] : 0.0f;
    for (int age = min(time, (size - 1 - k) / hop); age >= 0; --age) total += block[k - age * (size - hop)];
    return total;
}

#define OVERLAP_ADD(to, hop, input, size, before, after)                                      \
    {                                                                                         \
        EACH_TASK(k, hop) (to)[k] = overlapped(input, before, size, hop, time, k);            \
        EACH_TASK(k, size - hop) {                                                            \
            const float total = CHECKED(overlapped(input, before, size, hop, time, hop + k)); \
            if (time + 1 == batch.steps && !stalled) (after)[k] = total;                      \
        }                                                                                     \
    }

// A kernel that runs IN_ORDER passes its state from step to step in `carried`, which is in the work memory.
#define RESUME(to, size, carried, before, order, table)                         \
    {                                                                           \
        EACH_TASK(k, time == 0 ? size : 0) (to)[k] = (before)[order(table, k)]; \
        EACH_TASK(k, time == 0 ? 0 : size) (to)[k] = (carried)[k];              \
    }
#define CARRY(from, size, carried, after, order, table)                                                    \
    {                                                                                                      \
        EACH_TASK(k, size) (carried)[k] = CHECKED((from)[k]);                                              \
        EACH_TASK(k, time + 1 == batch.steps && !stalled ? size : 0) (after)[order(table, k)] = (from)[k]; \
    }
