// Lays out eight rows for a wide product. An LSTM's rows are its input, its last output and room for its hidden state.

// The staging macros see each chunk of each row as a place of its own.
#define OWN_ROW min(8 * GROUP_INDEX + COLUMN_ROW(place % 8), ALL_WINDOWS - 1)
#define OWN_K (place / 8 * CHUNK + k)
#define PLACES(depth) (8 * (depth) / CHUNK)

KERNEL wide_operands(BATCH_ARGUMENTS, global const short *RESTRICT tables, global operand *operands) {
    if (batch.sessions == 0 || FOUND_STALL()) return;
    global operand *first = OPERAND(8 * GROUP_INDEX, 0);
    STAGE_INPUT(first, CHUNK, PLACES(INPUT_DEPTH), CHUNK, PIECE(ALIGNMENT), IN_WINDOW(OWN_ROW, OWN_K),
                WINDOW_INDEX(OWN_ROW, OWN_K));
#ifdef STATE_DEPTH
    STAGE_ROWS(first + 8 * INPUT_DEPTH, CHUNK, PLACES(STATE_DEPTH), CHUNK, PIECE(OUTPUTS), OWN_K < OUTPUTS,
               (global const signal *)(SOURCE_STATE(OWN_ROW) + STATE_OFFSET) + OWN_K);
    EACH_VALUE(place, 8) COUNT_IDLE_STEPS(OWN_ROW, 1);
    // The padding after the last cell must be finite.
    if (PROJECTION && CELLS < HIDDEN_DEPTH) EACH_VALUE(k, 8 * CHUNK) first[8 * (OPERAND_DEPTH - CHUNK) + k] = 0;
#endif
}
