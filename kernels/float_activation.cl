// From the host: ACTIVATION. Each one keeps a finite value finite.

KERNEL float_activation(BATCH_ARGUMENTS) {
    EACH_STEP(step)
        EACH_VALUE(k, OUTPUTS) STEP_OUTPUT(step)[k] = activate(ACTIVATION, STEP_INPUT(step)[k]);
}
