// For kernels in which a group takes one step at a time, and its work-items share that step's values.
// From the host: INPUTS and INPUT_TYPE, OUTPUTS and OUTPUT_TYPE.

#define EACH_STEP(step) EACH_ITEM(step, batch.sessions * batch.steps)
#define STEP_INPUT(step) (BATCH_INPUT(INPUT_TYPE) + (size_t)(step) * INPUTS)
#define STEP_OUTPUT(step) (BATCH_OUTPUT(OUTPUT_TYPE) + (size_t)(step) * OUTPUTS)

// Stores a float that was computed, and so might not be finite.
#define STORE_RESULT(step, k, value)                                                       \
    do {                                                                                   \
        if (!isfinite(STEP_OUTPUT(step)[k] = (value))) REPORT_FAULT((step) / batch.steps); \
    } while (0)
