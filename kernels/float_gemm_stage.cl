// The output stage of a float product. From the host: ACTIVATION.

INLINE floats output_stage(const floats sum, const floats scale, const floats bias, const float offset) {
    return activate(ACTIVATION, sum * scale + bias);
}
