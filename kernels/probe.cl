// The smallest kernel that shows a device can compile, link and run, and reach the memory that it is given.

kernel void probe(global int *number) { *number += 42; }
