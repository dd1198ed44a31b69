// What chain.cl and team_chain.cl share: a link's modes follow from where it reads and writes.

#define MODES_THE_INPUT (batch.modes & NARROW_INPUT)
#define MODES_THE_OUTPUT (batch.modes & NARROW_OUTPUT)
#define MODES_IN_ARENA(place) 0
#define CONSTANTS(offset) ((global const void *)(constants + (offset)))
