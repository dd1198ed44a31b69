// gemmlowp's 16-bit sigmoid and tanh, from int16 with `bits` integer bits to Q0.15. docs/numerics.md defines them.

// Sigmoid, tanh with 3 bits, and tanh with the cell's bits, each for 0..32768. One spare entry follows the last.
#define TABLE_SIZE 32769

INLINE ints look_up(global const short *table, const ints a) {
    const ints index = max(a, -a);
#if LANES == 1
    return table[index];
#elif LANES == 16 && defined(__AVX512F__)
    ints pairs = 0;  // the instruction loads 32 bits, and the entry is the lower half
    __asm__("kxnorw %%k0, %%k0, %%k1; vpgatherdd (%1, %2, 2), %0 %{%%k1%}"
            : "+&v"(pairs)
            : "r"(table), "v"(index)
            : "k1");
    return pairs << 16 >> 16;
#else
    int indices[LANES], found[LANES];
    STORE(index, indices);
    EACH(lane, LANES) found[lane] = table[indices[lane]];
    return LOAD(found);
#endif
}

INLINE ints sigmoid16(global const short *tables, const ints a) {
    const ints positive = look_up(tables, a);
    return a < 0 ? 32767 - positive : positive;
}

INLINE ints tanh16(global const short *tables, const ints a, const int bits) {
    const ints positive = look_up(tables + (bits == 3 ? 1 : 2) * TABLE_SIZE, a);
    return a < 0 ? -positive : positive;
}
