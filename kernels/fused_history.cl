// The stages of fused.cl that look at earlier steps of the batch. So `input`, which points at this step's, must come
// from an earlier kernel. Each step checks what it would keep if it were the last, so faults do not depend on chunking.

// A session's kept values and its inputs form one stream. The output is the window that starts `kept` values before
// this step's input, and the end of the stream is kept.
#define RECALL(read, to, outputs, input, inputs, before, after, kept)                        \
    {                                                                                        \
        const int start = time * inputs, from_state = max(kept - start, 0);                  \
        COPY_STREAM(read, to, outputs, 0, before + start, from_state, input - kept);         \
        EACH_TASK(k, min(kept, inputs)) CHECKED(read((input)[inputs - 1 - k]));              \
        if (time + 1 == batch.steps && !stalled)                                             \
            COPY_STREAM(read, after, kept, inputs, before + start, from_state, input - kept) \
    }

// Copies `count` values from `first` on. Those before `boundary` lie in `early`, and the rest in `late`.
#define COPY_STREAM(read, to, count, first, early, boundary, late)                     \
    {                                                                                  \
        const int split = clamp(boundary - first, 0, count);                           \
        EACH_TASK(k, split) (to)[k] = (early)[first + k];                              \
        EACH_TASK(k, count - split) (to)[split + k] = read((late)[first + split + k]); \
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

// For a kernel that runs IN_ORDER, in which every step stores its state.
#define RESUME(to, size, before, after) EACH_TASK(k, size) (to)[k] = (time == 0 ? before : after)[k]
