// The inner product in OpenCL C 1.2, for any GPU. It needs no cooperation between work-items.
//
// Weights are packed as [depth / CHUNK][plane][row][CHUNK], so that neighbouring rows read neighbouring memory.

#define CHUNK (16 / (int)sizeof(operand))  // the depth of one turn of the loop: one 16-byte load a session
#define ROW_PARTS TILE_ROWS                // sum_tile_rows leaves every row's part apart

#if FLOATING

typedef float4 chunk;

INLINE chunk load_weights(WEIGHT_SPACE const weight *from) { return LOAD_WEIGHTS(4, from); }

INLINE sums add_chunk(const sums total, const chunk a, const chunk b) {
    return total + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

#else

// The host says which extensions the device has, because some compilers define the macros of others too.
#if KHRONOS_DOT && defined(__opencl_c_integer_dot_product_input_4x8bit)
#define DOT4(a, b) dot(a, b)
#elif ARM_DOT
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#define DOT4(a, b) arm_dot(a, b)
#else
#define DOT4(a, b) ((a).x * (b).x + (a).y * (b).y + (a).z * (b).z + (a).w * (b).w)
#endif

typedef uint4 chunk;

INLINE chunk load_weights(WEIGHT_SPACE const weight *from) { return *(WEIGHT_SPACE const uint4 *)from; }

INLINE sums add_chunk(const sums total, const chunk a, const chunk b) {
    return total + DOT4(as_char4(a.x), as_char4(b.x)) + DOT4(as_char4(a.y), as_char4(b.y)) +
           DOT4(as_char4(a.z), as_char4(b.z)) + DOT4(as_char4(a.w), as_char4(b.w));
}

#endif

// Adds the tile's weights times the block's operands to `total`. Assumes that CHUNK divides `depth`.
INLINE void multiply(sums total[PLANES][SLOTS], WEIGHT_SPACE const weight *tile, SHARED const operand *block,
                     const int stride, const int depth, const int first_plane) {
    for (int k = 0; k < depth; k += CHUNK) {
        chunk b[SLOTS];
        EACH(slot, SLOTS) b[slot] = *(SHARED const chunk *)(block + SLOT_SESSION(slot) * stride + k);
        EACH(plane, PLANES) {
            if (plane < first_plane) continue;
            const chunk a = load_weights(tile + k * TILE_CHANNELS + (plane * TILE_ROWS + TILE_ROW) * CHUNK);
            EACH(slot, SLOTS) total[plane][slot] = add_chunk(total[plane][slot], a, b[slot]);
        }
    }
}

#define sum_tile_rows(value) (value)
