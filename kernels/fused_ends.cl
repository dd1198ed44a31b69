// How the stages of fused.cl read the model's input and write its output, which a launch may have narrow.
// From the host: NARROW_INPUT_TYPE and NARROW_OUTPUT_TYPE, short or half, for each end that can be.

#define WIDEN_short(index, from) ((from)[index] * 0x1p-15f)
#define WIDEN_half vload_half
#define NARROW_short(x, index, to) (to)[index] = (int)rint(fmin(fmax((x) * 0x1p15f, -32768.0f), 32767.0f))
#define NARROW_half(x, index, to) vstore_half(clamp(x, -65504.0f, 65504.0f), index, to)

// `place` is where the value would lie as float32.
#ifdef NARROW_INPUT_TYPE
#define FROM_INPUT(place)                                                                                 \
    (batch.modes & NARROW_INPUT                                                                           \
         ? JOIN(WIDEN_, NARROW_INPUT_TYPE)(&(place) - BATCH_INPUT(float), BATCH_INPUT(NARROW_INPUT_TYPE)) \
         : (place))
#else
#define FROM_INPUT(place) (place)
#endif

#ifdef NARROW_OUTPUT_TYPE
#define PUT_OUTPUT(place, x)                                                          \
    {                                                                                 \
        const float result = CHECKED(x);                                              \
        if (batch.modes & NARROW_OUTPUT)                                              \
            JOIN(NARROW_, NARROW_OUTPUT_TYPE)(result, &(place) - BATCH_OUTPUT(float), \
                                              BATCH_OUTPUT(NARROW_OUTPUT_TYPE));      \
        else                                                                          \
            place = result;                                                           \
    }
#else
#define PUT_OUTPUT(place, x) place = CHECKED(x)
#endif
