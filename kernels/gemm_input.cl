// The rows that a product multiplies. A convolution has several windows of each step, and a dense layer the whole step.

#ifndef WINDOWS
#define WINDOWS 1
#define STEP_INPUTS INPUTS  // the values in a step
#define WINDOW_STRIDE 0     // from the start of one window to the next
#define WINDOW_LEAD 0       // the zeros in front of the step
#define ALIGNMENT INPUTS    // divides all three, and INPUTS
#endif
#define WINDOWS_OVERHANG (WINDOW_LEAD > 0 || (WINDOWS - 1) * WINDOW_STRIDE + INPUTS > STEP_INPUTS)
#define ALL_WINDOWS ((int)(batch.sessions * batch.steps * WINDOWS))

// Where operand k of a window lies in its step, whether that is inside the step, and its place in the input.
#define WINDOW_OFFSET(window, k) ((window) % WINDOWS * WINDOW_STRIDE - WINDOW_LEAD + (k))
#define IN_WINDOW(window, k) \
    ((window) < ALL_WINDOWS && (k) < INPUTS && (!WINDOWS_OVERHANG || (uint)WINDOW_OFFSET(window, k) < STEP_INPUTS))
#define WINDOW_INDEX(window, k) (size_t)((window) / WINDOWS) * STEP_INPUTS + WINDOW_OFFSET(window, k)
