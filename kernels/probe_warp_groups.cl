// Shows whether a driver assembles Hopper's wgmma instructions, which wide_wgmma.cl would use.

kernel void probe_warp_groups(void) {
    __asm__ __volatile__(".target sm_90a\n");
    __asm__ __volatile__("wgmma.fence.sync.aligned;");
}
