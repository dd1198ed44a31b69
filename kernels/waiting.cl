// OpenCL does not promise that groups run at the same time, so one that waits for others does so for a bounded time.
// A group that gives up marks the pipeline as stalled. From then on no kernel stores state, and the host runs the
// batches again with kernels that do not wait.

#ifndef PATIENCE
#define PATIENCE (1 << 18)  // looks before giving up: about a tenth of a second on a GPU
#endif

INLINE bool keeps_waiting(global uchar *team_memory, global uchar *flags, const int looks) {
    if (looks % 64 != 0 || (looks < PATIENCE && !STALL_MARK(team_memory))) return true;
    STALL_MARK(team_memory) = flags[STALL_FLAG] = 1;
    return false;
}
