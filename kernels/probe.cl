// The smallest kernel that shows a device can compile, link and run.

kernel void probe(global int *answer) { *answer = 42; }
