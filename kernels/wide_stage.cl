// A stage of a wide product: 128 bytes of its depth.
//
// The weights lie as [eight channels][chunk][part][quarter][channel][16 bytes], in blocks that tensor cores read whole.
// float32 weights have two parts, as product_tensor_core.cl splits them, and the others have one.

#define STAGE_CHUNKS 2
#define HELD_STAGES 3  // in local memory
#define WEIGHT_PARTS (sizeof(operand) == 4 ? 2 : 1)
#define PART_PIECES 32  // of 16 bytes
#define EIGHT_PIECES (STAGE_CHUNKS * WEIGHT_PARTS * PART_PIECES)
#define STAGE_PIECES (GROUP_CHANNELS / 8 * EIGHT_PIECES)
#define PART_OF(weights, eight, chunk, part) \
    ((weights) + (eight) * EIGHT_PIECES + ((chunk) * WEIGHT_PARTS + (part)) * PART_PIECES)

// A work-item has two planes of a tile in each eight channels.
#define OWN_TILES (GROUP_CHANNELS / 16)
#define EACH_TILE(own) EACH(own, OWN_TILES)
typedef sums wide_sums[OWN_TILES][PLANES][SLOTS];
