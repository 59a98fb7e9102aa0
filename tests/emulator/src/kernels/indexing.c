/* Kernels that pick or reorder the elements of one tensor. */
#include "kernel.h"

enum { VECTOR_BYTES = 16 };

/* The input has the shape [outer, axis, inner], and the output [outer, indices, inner]. A block is all of one outer
 * position. An index that is out of range gives zeros. */
void gather(const Launch *launch) {
    enum { INPUT_BLOCK, AXIS_SIZE, OUTPUT_BLOCK, INNER, INDICES, INDEX_BYTES, INPUT, OUTPUT, COUNT };
    Type index_type = integer_argument(launch, INDEX_BYTES) == sizeof(int32_t) ? I32 : I64;
    Array indices = array_at(pointer_argument(launch, INDICES), index_type);
    Array input = array_argument(launch, INPUT);
    Array output = array_argument(launch, OUTPUT);
    int64_t input_block = integer_argument(launch, INPUT_BLOCK);
    int64_t axis_size = integer_argument(launch, AXIS_SIZE);
    int64_t output_block = divisor_argument(launch, OUTPUT_BLOCK);
    int64_t inner = divisor_argument(launch, INNER);
    int64_t count = integer_argument(launch, COUNT);
    for (int64_t index = 0; index < count; index++) {
        int64_t chosen = get(indices, index % output_block / inner);
        if (chosen < 0) {
            chosen += axis_size;
        }
        if (chosen < 0 || chosen >= axis_size) {
            set(output, index, 0);
        } else {
            move(output, index, input, index / output_block * input_block + chosen * inner + index % inner);
        }
    }
}

void slice(const Launch *launch) {
    enum { STARTS, STEPS, INPUT_STRIDES, OUTPUT_STRIDES, INPUT, OUTPUT, COUNT };
    Array input = array_argument(launch, INPUT);
    Array output = array_argument(launch, OUTPUT);
    const Table *starts = table_argument(launch, STARTS);
    const Table *steps = table_argument(launch, STEPS);
    const Table *input_strides = table_argument(launch, INPUT_STRIDES);
    const DivModTable *output_strides = div_mod_table_argument(launch, OUTPUT_STRIDES);
    int64_t count = integer_argument(launch, COUNT);
    int rank = steps->size;
    int64_t first = 0;
    Table strides = {.size = rank};
    for (int axis = 0; axis < rank; axis++) {
        first += starts->at[axis] * input_strides->at[axis];
        strides.at[axis] = steps->at[axis] * input_strides->at[axis];
    }
    for (int64_t index = 0; index < count; index++) {
        move(output, index, input, first + input_index(index, rank, output_strides, &strides));
    }
}

/* The input's strides come in the order of the output's axes. */
void transpose(const Launch *launch) {
    enum { RANK, INPUT_STRIDES, INPUT, OUTPUT_STRIDES, OUTPUT, COUNT };
    Array input = array_argument(launch, INPUT);
    Array output = array_argument(launch, OUTPUT);
    const Table *input_strides = table_argument(launch, INPUT_STRIDES);
    const DivModTable *output_strides = div_mod_table_argument(launch, OUTPUT_STRIDES);
    int rank = integer_argument(launch, RANK);
    int64_t count = integer_argument(launch, COUNT);
    for (int64_t index = 0; index < count; index++) {
        move(output, index, input, input_index(index, rank, output_strides, input_strides));
    }
}

/* Transposes each matrix of a batch, whose size is the grid's depth. */
void transpose_3d(const Launch *launch) {
    enum { ROWS, COLUMNS, MATRIX_SIZE, INPUT, OUTPUT };
    Array input = array_argument(launch, INPUT);
    Array output = array_argument(launch, OUTPUT);
    int64_t rows = integer_argument(launch, ROWS);
    int64_t columns = integer_argument(launch, COLUMNS);
    for (int64_t matrix = 0; matrix < launch->grid.z; matrix++) {
        int64_t start = matrix * integer_argument(launch, MATRIX_SIZE);
        for (int64_t row = 0; row < rows; row++) {
            for (int64_t column = 0; column < columns; column++) {
                move(output, start + column * rows + row, input, start + row * columns + column);
            }
        }
    }
}

/* The strides are in the order of the input's axes, whose sizes are the grid's depth, the grid's height, ROWS, and a
 * vector for each thread across a block. The template's argument is an element's size. */
void transpose_4d(const Launch *launch) {
    enum { INPUT_STRIDES, INPUT, OUTPUT_STRIDES, OUTPUT, ROWS, COUNT };
    size_t element_size = atoi(strchr(launch->kernel->signature, '<') + 1);
    Array input = untyped_array_at(pointer_argument(launch, INPUT), element_size);
    Array output = untyped_array_at(pointer_argument(launch, OUTPUT), element_size);
    const int64_t *from = table_argument(launch, INPUT_STRIDES)->at;
    const int64_t *to = table_argument(launch, OUTPUT_STRIDES)->at;
    int64_t rows = integer_argument(launch, ROWS);
    int64_t columns = launch->block.x * VECTOR_BYTES / element_size;
    for (int64_t z = 0; z < launch->grid.z; z++) {
        for (int64_t y = 0; y < launch->grid.y; y++) {
            for (int64_t row = 0; row < rows; row++) {
                int64_t source = z * from[0] + y * from[1] + row * from[2];
                int64_t target = z * to[0] + y * to[1] + row * to[2];
                for (int64_t column = 0; column < columns; column++) {
                    move(output, target + column * to[3], input, source + column * from[3]);
                }
            }
        }
    }
}
