// What the two kernels of a model with a window share. They take the real batch, in which each step has a window.
// The layers run between them, on SPAN steps of every window at a time: all WINDOW, or one if a loop is too heavy.

#define FIRST_TIME ((int)batch.last_tag)  // of this round
#define ALL_WINDOWS (batch.sessions * batch.steps)
#define ENTRY(window) WINDOW_ENTRY(arena, ALL_WINDOWS, window)
