// Shows whether a device builds and runs a local array of LOCAL_BYTES, which may be more than it reports.

kernel void probe_local(global uint *sums) {
    local uint words[LOCAL_BYTES / 4] __attribute__((aligned(64)));
    const int count = LOCAL_BYTES / 4, first = get_local_id(0), stride = get_local_size(0);
    for (int index = first; index < count; index += stride) words[index] = index;
    barrier(CLK_LOCAL_MEM_FENCE);
    // Each reads what others wrote, so that the compiler cannot do without the array.
    uint sum = 0;
    for (int index = first; index < count; index += stride) sum += words[count - 1 - index];
    sums[first] = sum;
}
