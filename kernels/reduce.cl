// A sum or maximum over a group, in a fixed order. From the host: REDUCED, the type. GROUP_SIZE is a power of two.

enum { SUM, MAXIMUM };

// Every work-item must call it, and every one gets the result.
INLINE REDUCED reduce(local REDUCED *parts, const int operation, const REDUCED value) {
#if GROUP_SIZE == 1
    return value;
#else
    const int own = get_local_id(0);
    barrier(CLK_LOCAL_MEM_FENCE);
    parts[own] = value;
    for (int distance = GROUP_SIZE / 2; distance > 0; distance /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (own < distance) {
            const REDUCED mine = parts[own], other = parts[own + distance];
            parts[own] = operation == SUM ? mine + other : max(mine, other);
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return parts[0];
#endif
}
