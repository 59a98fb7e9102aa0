/* The kernels of NonZero. It counts the hits of each block and sums the counts. The host then reads the total, to
 * allocate the output, and passes it to the last kernel. */
#include "kernel.h"

void count_non_zero(const Launch *launch) {
    enum { INPUT, COUNT, HITS_OF_BLOCKS };
    Array input = array_argument(launch, INPUT);
    Array hits_of_blocks = array_argument(launch, HITS_OF_BLOCKS);
    int64_t count = integer_argument(launch, COUNT);
    for (int64_t block = 0; block < launch->grid.x; block++) {
        int64_t start = block * launch->block.x;
        int64_t hits = 0;
        for (int64_t index = start; index < start + launch->block.x && index < count; index++) {
            hits += get(input, index) != 0;
        }
        set(hits_of_blocks, block, hits);
    }
}

/* It sets up the state that the blocks of a parallel scan share, which `scan` does not need. */
void prepare_scan(const Launch *launch) {}

/* CUB's running sum. */
void scan(const Launch *launch) {
    enum { INPUT, OUTPUT, STATE, FIRST_TILE, FUNCTOR, NO_INITIAL_VALUE, COUNT };
    Array input = array_argument(launch, INPUT);
    Array output = array_argument(launch, OUTPUT);
    Number sum = 0;
    for (int64_t index = 0; index < integer_argument(launch, COUNT); index++) {
        sum += get(input, index);
        set(output, index, sum);
    }
}

/* The output has a row for each axis, and a column for each of the hits that the host has counted. */
void list_non_zero(const Launch *launch) {
    enum { INPUT, COUNT, RANK, STRIDES, RUNNING_SUMS, HITS, OUTPUT };
    Array input = array_argument(launch, INPUT);
    Array output = array_argument(launch, OUTPUT);
    const DivModTable *strides = div_mod_table_argument(launch, STRIDES);
    int64_t count = integer_argument(launch, COUNT);
    int64_t hits = integer_argument(launch, HITS);
    int64_t hit = 0;
    for (int64_t index = 0; index < count && hit < hits; index++) {
        if (get(input, index) == 0) {
            continue;
        }
        int64_t rest = index;
        for (int axis = 0; axis < integer_argument(launch, RANK); axis++) {
            set(output, axis * hits + hit, rest / strides->at[axis].divisor);
            rest %= strides->at[axis].divisor;
        }
        hit++;
    }
}
