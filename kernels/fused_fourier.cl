// One stage of a complex Fourier transform of 2 * HALF points, for fused.cl. engine/fourier.py strings them together.
//
// A row is its real parts and then its imaginary ones, and so are the `twiddles`. Every stage pairs the same places,
// which keeps its loads in runs, and leaves the result in bit-reversed order.

#define BUTTERFLIES(to, from, twiddles, rows, HALF) \
    EACH_POINT(1, 1, rows, HALF, butterfly((to) + 4 * HALF * c, (from) + 4 * HALF * c, twiddles, HALF, d))

INLINE void butterfly(SHARED float *to, SHARED const float *from, global const float *twiddles, const int pairs,
                      const int k) {
    const float a_real = from[k], a_imaginary = from[2 * pairs + k];
    const float b_real = from[pairs + k], b_imaginary = from[3 * pairs + k];
    const float real = a_real - b_real, imaginary = a_imaginary - b_imaginary;
    const float cosine = twiddles[k], sine = twiddles[pairs + k];
    to[2 * k] = a_real + b_real;
    to[2 * k + 1] = real * cosine - imaginary * sine;
    to[2 * pairs + 2 * k] = a_imaginary + b_imaginary;
    to[2 * pairs + 2 * k + 1] = real * sine + imaginary * cosine;
}

// One part of p * x + q * conjugate(y), which turns a real signal's spectrum into a complex one's, and back.
#define WEIGHTED_SUM(a, a_weight, b, b_weight, c, c_weight, d, d_weight) \
    ((a * a_weight + b * b_weight) + (c * c_weight + d * d_weight))
