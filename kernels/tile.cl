// How a matrix product is shared among work-items, and the types that let one source serve scalars and vectors.
//
// A warp multiplies one tile of weights by one block of sessions. A tile is PLANES x TILE_ROWS channels. In an LSTM the
// planes are the four gates, so a work-item ends with every gate of its cell, for each of its SLOTS sessions.
// On a GPU a warp is 32 work-items with scalar values. On a CPU it is one work-item with vectors of TILE_ROWS cells.

#ifndef LANES
#define LANES 1  // cells in one value; above 1 only on a CPU
#endif
#ifndef SLOTS
#define SLOTS 1  // sessions that a work-item holds sums for
#endif
#ifndef SPILL
#define SPILL 0  // the group's workspace is too large for local memory and lies in global memory
#endif

#define PLANES 4

#if LANES == 1

#define WARP_SIZE 32
#define LANE ((int)get_local_id(0) % WARP_SIZE)
#define WARP ((int)get_local_id(0) / WARP_SIZE)
#ifdef GROUP_CHANNELS  // In a wide product, a work-item has many tiles of one row, for a few sessions.
#define TILE_ROWS 1
#define BLOCK (8 * SLOTS)
#define TILE_ROW 0
#define SLOT_SESSION(slot) (8 * (slot) + LANE / 4)
#else
#define TILE_ROWS 8
#define BLOCK (4 * SLOTS)
#define TILE_ROW (LANE / 4)
#define SLOT_SESSION(slot) (4 * (slot) + LANE % 4)
#endif
#define PADDED_ROWS 8
#define TILE_CHANNEL(plane) (PLANES * TILE_ROW + (plane))
#define LANE_INDEX 0

#define VECTOR(type) type
#define CONVERT(type, value) ((type)(value))
#define LOAD(pointer) (*(pointer))
#define STORE(value, pointer) (*(pointer) = (value))
// A work-item's planes are neighbours, so one access moves all four.
#define LOAD_PLANES(values, type, from_type, tile)                                              \
    do {                                                                                        \
        const JOIN(from_type, 4) four = ((global const JOIN(from_type, 4) *)(tile))[TILE_ROW];  \
        (values)[0] = four.x, (values)[1] = four.y, (values)[2] = four.z, (values)[3] = four.w; \
    } while (0)

#else

#define WARP_SIZE 1
#define TILE_ROWS LANES
#define PADDED_ROWS LANES
#define BLOCK SLOTS
#define LANE 0
#define WARP 0
#define TILE_ROW 0
#define SLOT_SESSION(slot) (slot)
#define TILE_CHANNEL(plane) ((plane) * LANES)
#if LANES == 16
#define LANE_INDEX (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
#else
#define LANE_INDEX (int8)(0, 1, 2, 3, 4, 5, 6, 7)
#endif

#define VECTOR(type) JOIN(type, LANES)
#ifdef __clang__
#define CONVERT(type, value) __builtin_convertvector(value, VECTOR(type))  // PoCL's own narrows lane by lane
#else
#define CONVERT(type, value) JOIN(convert_, VECTOR(type))(value)
#endif
#define LOAD(pointer) JOIN(vload, LANES)(0, pointer)
#define STORE(value, pointer) JOIN(vstore, LANES)(value, 0, pointer)
#define LOAD_PLANES(values, type, from_type, tile) \
    EACH(loaded, PLANES) (values)[loaded] = CONVERT(type, LOAD((global const from_type *)(tile) + loaded * LANES))

#endif

#define TILE_CHANNELS (PLANES * TILE_ROWS)
// The host pads each array of channels to PADDED_ROWS of each plane.
#define TILES_FOR(channels) (ROUND_UP(channels, PLANES * PADDED_ROWS) / TILE_CHANNELS)
#define WARPS (GROUP_SIZE / WARP_SIZE)

typedef VECTOR(int) ints;
typedef VECTOR(long) longs;
typedef VECTOR(float) floats;

#if SPILL
#define SHARED global
#else
#define SHARED local
#endif

#if GROUP_SIZE == 1
#define SYNC() ((void)0)
#else
#define SYNC() barrier(SPILL ? CLK_GLOBAL_MEM_FENCE : CLK_LOCAL_MEM_FENCE)
#endif

// The most elements, up to 16 bytes of them, that one aligned access can move along rows of `size`.
#define PIECE(size) ((size) % 16 == 0 && sizeof(signal) == 1 ? 16 : (size) % 4 == 0 ? 4 : 1)
