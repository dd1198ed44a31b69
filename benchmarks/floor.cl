// The device's limits: an empty launch, and the family's own inner product with nothing to wait for.

kernel void nothing(void) {}

KERNEL products(global int *result, const int turns) {
    sums total[CHAINS][2];
    EACH(chain, CHAINS) total[chain][0] = total[chain][1] = (sums)(chain + result[1]);
    for (int turn = 0; turn < turns; ++turn) {
#if TENSOR_CORES
        EACH(pair, CHAINS / 2) mma(total[2 * pair], total[2 * pair + 1], (uint4)(turn), turn, turns);
#else
        EACH(chain, CHAINS) EACH(side, 2) {
            const chunk operands = (chunk)(turn + side);
            total[chain][side] = add_chunk(total[chain][side], (chunk)(turns + chain), operands);
        }
#endif
    }
    sums all = 0;
    EACH(chain, CHAINS) all += total[chain][0] + total[chain][1];
    STORE(all, result + LANES * (1 + get_global_id(0)) + 1);
}
