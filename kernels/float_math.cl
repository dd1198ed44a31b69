// The types of a float product, and the activations. Signals and sums are float32.

#ifndef WEIGHT_BITS
#define WEIGHT_BITS 32  // float32; 16 is float16; 8 is int8
#endif
#ifndef HALF_OPERANDS
#define HALF_OPERANDS 0  // the product takes float16 operands, as tensor cores do
#endif

#ifndef NATIVE_CURVES
#define NATIVE_CURVES 0  // the device's native_exp2 and native_recip are known to be right to 2^-22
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

// A function, so that both values are loaded before the choice. With the loads inside `?:`, the compiler chooses between
// their addresses and gathers, which is slow, and crashes LLVM 15 (PoCL 3.1) for AVX-512.
INLINE float choose(const bool first, const float x, const float y) { return first ? x : y; }

// OpenCL's own exp and tanh take several times as long as these, which are within 4e-7.
#if NATIVE_CURVES

INLINE floats logistic(const floats x) { return native_recip(1.0f + native_exp2(-M_LOG2E_F * x)); }

INLINE floats hyperbolic_tangent(const floats x) {
    const floats s = x * x, series = fma(fma(fma(62.0f / 2835, s, -17.0f / 315), s, 2.0f / 15), s, -1.0f / 3);
    return s < 0.0625f ? fma(series * s, x, x) : fma(-2.0f, logistic(-2.0f * x), 1.0f);
}

#else

// For |x| <= 87. It splits x into n ln(2) + r, and sums Taylor's series for r.
INLINE floats exp_minus_one(const floats x) {
    const floats shifted = x * M_LOG2E_F + 0x1.8p23f, n = shifted - 0x1.8p23f;  // its lowest bits are n
    const floats r = (x - n * 0x1.62e4p-1f) - n * 0x1.7f7d1cp-20f;
    const floats tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    const floats power = JOIN(as_, VECTOR(float))((JOIN(as_, VECTOR(uint))(shifted) << 23) + 0x3f800000u);
    return power * (r + r * r * (0.5f + r * (1.0f / 6 + r * tail))) + (power - 1.0f);
}

INLINE floats logistic(const floats x) {
    const floats y = 1.0f / (2.0f + exp_minus_one(clip(-x, -87.0f, 87.0f)));
    return x < -87.0f ? (floats)0.0f : y;
}

INLINE floats hyperbolic_tangent(const floats x) {
    const floats grown = exp_minus_one(clip(x + x, -40.0f, 40.0f));
    return grown / (grown + 2.0f);
}

#endif

INLINE floats activate(const int function, const floats x) {
    if (function == RELU) return clip(x, 0.0f, INFINITY);
    if (function == RELU6) return clip(x, 0.0f, 6.0f);
    if (function == SIGMOID) return logistic(x);
    return function == TANH ? hyperbolic_tangent(x) : x;
}

typedef float4 piece_value;

INLINE piece_value load_piece(global const signal *from, const int piece) {
    return piece == 4 ? *(global const float4 *)from : (float4)(*from);
}

// NVIDIA's vloada_half4 and vstorea_half4 move each value by itself. Over a bus, that is twenty times slower.
INLINE float4 four_from_halves(const uint2 bits) { return vloada_half4(0, (private const half *)&bits); }

INLINE uint2 four_to_halves(const float4 x) {
    ushort4 bits;
    vstorea_half4(x, 0, (private half *)&bits);
    return as_uint2(bits);
}

#if HALF_OPERANDS

typedef ushort operand;

// What float16 cannot hold becomes NaN, so that the step is refused and not answered from an infinity.
INLINE float in_half_range(const float x) { return fabs(x) > 65504.0f ? NAN : x; }

INLINE void store_operands(SHARED operand *to, const float x) { vstore_half(in_half_range(x), 0, (SHARED half *)to); }

INLINE void store_piece(SHARED operand *to, const piece_value x, const int piece) {
    if (piece == 4) {
        const float4 held = {in_half_range(x.x), in_half_range(x.y), in_half_range(x.z), in_half_range(x.w)};
        *(SHARED uint2 *)to = four_to_halves(held);
    } else {
        store_operands(to, x.x);
    }
}

#define LOAD_OPERAND(from) vload_half(0, (SHARED const half *)(from))
#define LOAD_FOUR_OPERANDS(from) four_from_halves(*(SHARED const uint2 *)(from))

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

// On a GPU, a narrow input or output of a product is float16.
#define HALVES (LANES == 1)
#if HALVES

// The bits as they are, since converting them would wait for the load.
INLINE piece_value load_half_piece(global const ushort *from, const int piece) {
    return as_float4((uint4)(piece == 4 ? *(global const uint2 *)from : (uint2)(*from), 0, 0));
}

INLINE void store_half_piece(SHARED operand *to, const piece_value loaded, const int piece) {
    const uint2 bits = as_uint4(loaded).xy;
#if HALF_OPERANDS
    if (piece == 4)
        *(SHARED uint2 *)to = bits;
    else
        *to = bits.x;
#else
    store_piece(to, four_from_halves(bits), piece);
#endif
}

// What float16 cannot hold becomes its largest value.
INLINE void store_halves(global half *to, const float4 x, const int piece) {
    if (piece == 4)
        *(global uint2 *)to = four_to_halves(clamp(x, -65504.0f, 65504.0f));
    else
        vstore_half(clamp(x.x, -65504.0f, 65504.0f), 0, to);
}

INLINE bool halve_from_operands(global half *to, SHARED const operand *from, const int piece) {
    const float4 x = piece == 4 ? LOAD_FOUR_OPERANDS(from) : (float4)(LOAD_OPERAND(from));
    store_halves(to, x, piece);
    return all(isfinite(x));
}

#endif
