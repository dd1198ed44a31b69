// The types of a float product, and the activations. Signals and sums are float32.

#ifndef WEIGHT_BITS
#define WEIGHT_BITS 32  // float32; 16 is float16; 8 is int8
#endif
#ifndef HALF_OPERANDS
#define HALF_OPERANDS 0  // the product takes float16 operands, as tensor cores do
#endif

#define FLOATING 1
#define NUMBER float
typedef float signal;
typedef floats sums;

#if WEIGHT_BITS == 32
typedef float weight;
#define LOAD_WEIGHT(from) (*(from))
#define LOAD_WEIGHTS(count, from) (*(WEIGHT_SPACE const JOIN(float, count) *)(from))
#elif WEIGHT_BITS == 16
typedef ushort weight;
#define LOAD_WEIGHT(from) vload_half(0, (global const half *)(from))
#define LOAD_WEIGHTS(count, from) JOIN(vload_half, count)(0, (WEIGHT_SPACE const half *)(from))
#else
typedef char weight;
#define LOAD_WEIGHT(from) ((float)*(from))
#define LOAD_WEIGHTS(count, from) JOIN(convert_float, count)(*(WEIGHT_SPACE const JOIN(char, count) *)(from))
#endif

#if LANES == 1
#define ALL_FINITE(x) isfinite(x)
#else
#define ALL_FINITE(x) all(isfinite(x))
#endif

enum { IDENTITY, RELU, RELU6, SIGMOID, TANH };

// Comparisons, not fmin and fmax: those would turn NaN into a number and hide it.
INLINE floats clip(const floats x, const float low, const float high) {
    return x < low ? (floats)low : x > high ? (floats)high : x;
}

INLINE floats activate(const int function, const floats x) {
    if (function == RELU) return clip(x, 0.0f, INFINITY);
    if (function == RELU6) return clip(x, 0.0f, 6.0f);
    if (function == SIGMOID) return 1.0f / (1.0f + exp(-x));
    return function == TANH ? tanh(x) : x;
}

typedef float4 piece_value;

INLINE piece_value load_piece(global const signal *from, const int piece) {
    return piece == 4 ? *(global const float4 *)from : (float4)(*from);
}

#if HALF_OPERANDS

typedef ushort operand;

// What float16 cannot hold becomes NaN, so that the step is refused and not answered from an infinity.
INLINE float in_half_range(const float x) { return fabs(x) > 65504.0f ? NAN : x; }

INLINE void store_operands(SHARED operand *to, const float x) { vstore_half(in_half_range(x), 0, (SHARED half *)to); }

INLINE void store_piece(SHARED operand *to, const piece_value x, const int piece) {
    if (piece == 4) {
        const float4 held = {in_half_range(x.x), in_half_range(x.y), in_half_range(x.z), in_half_range(x.w)};
        vstorea_half4(held, 0, (SHARED half *)to);
    } else {
        store_operands(to, x.x);
    }
}

#define LOAD_OPERAND(from) vload_half(0, (SHARED const half *)(from))
#define LOAD_FOUR_OPERANDS(from) vloada_half4(0, (SHARED const half *)(from))

#else

typedef float operand;

INLINE void store_operands(SHARED operand *to, const floats x) { STORE(x, to); }

INLINE void store_piece(SHARED operand *to, const piece_value x, const int piece) {
    if (piece == 4)
        *(SHARED float4 *)to = x;
    else
        *to = x.x;
}

#define LOAD_OPERAND(from) (*(from))
#define LOAD_FOUR_OPERANDS(from) (*(SHARED const float4 *)(from))

#endif

// Returns whether all were finite.
INLINE bool copy_from_operands(global signal *to, SHARED const operand *from, const int piece) {
    if (piece == 4) return all(isfinite(*(global float4 *)to = LOAD_FOUR_OPERANDS(from)));
    return isfinite(*to = LOAD_OPERAND(from));
}
