/* Products and sums of matrices, in float32 whatever their type.
 *
 * - An element's terms are summed in order, so its value does not depend on the size of the matrix round it.
 * - With a beta of zero, what beta would scale is never read, and may be NaN.
 * - Nearly all of a model's time is spent here. So a product is made in tiles whose sums fit in registers.
 */
#include "matrices.h"

enum { LANES = 8, TILE_ROWS = 2 * LANES, TILE_COLUMNS = 4 };

typedef float Vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));

/* One matrix, as the operation sees it. */
typedef struct {
    Array array;
    int64_t row_step;
    int64_t column_step;
} View;

static View view_of(const Operands *operands, Matrices matrices, int position) {
    const char *address = matrices.address;
    if (operands->is_listed) {
        address = *(char **)emu_reach(address + position * sizeof(char *), sizeof(char *));
    } else {
        address += position * matrices.stride * size_of(operands->type);
    }
    return (View){
        .array = array_at(address, operands->type),
        .row_step = matrices.is_transposed ? matrices.leading : 1,
        .column_step = matrices.is_transposed ? 1 : matrices.leading,
    };
}

static inline float read_cell(View view, int64_t row, int64_t column) {
    const void *cell = element(view.array, row * view.row_step + column * view.column_step);
    return view.array.type == F32 ? *(const float *)cell : (float)load(view.array.type, cell);
}

static inline void write_cell(View view, int64_t row, int64_t column, float value) {
    set(view.array, row * view.row_step + column * view.column_step, value);
}

static int at_most(int value, int limit) {
    return value < limit ? value : limit;
}

/* Copies `rows` rows of A, column by column, with zeros for those that a tile has beyond them. */
static void pack_rows(float *packed, View a, int first_row, int rows, int depth) {
    for (int64_t column = 0; column < depth; column++) {
        for (int row = 0; row < TILE_ROWS; row++) {
            packed[column * TILE_ROWS + row] = row < rows ? read_cell(a, first_row + row, column) : 0;
        }
    }
}

/* A copy of B, column by column, with columns of zeros that fill its last tile. */
static float *pack_columns(View b, int columns, int depth) {
    float *packed = calloc((size_t)(columns + TILE_COLUMNS) * depth + 1, sizeof(float));
    for (int64_t column = 0; column < columns; column++) {
        for (int row = 0; row < depth; row++) {
            packed[column * depth + row] = read_cell(b, row, column);
        }
    }
    return packed;
}

#ifdef __x86_64__
__attribute__((target_clones("fma", "default")))
#endif
static void multiply_tile(float tile[TILE_COLUMNS][TILE_ROWS], const float *a, const float *b, int64_t depth) {
    Vector upper[TILE_COLUMNS] = {0};
    Vector lower[TILE_COLUMNS] = {0};
    for (int64_t term = 0; term < depth; term++) {
        const Vector *of_a = (const Vector *)&a[term * TILE_ROWS];
        for (int column = 0; column < TILE_COLUMNS; column++) {
            float of_b = b[column * depth + term];
            upper[column] += of_a[0] * of_b;
            lower[column] += of_a[1] * of_b;
        }
    }
    for (int column = 0; column < TILE_COLUMNS; column++) {
        *(Vector *)&tile[column][0] = upper[column];
        *(Vector *)&tile[column][LANES] = lower[column];
    }
}

static void store_tile(const Operands *operands, View c, int top, int left, float tile[TILE_COLUMNS][TILE_ROWS]) {
    for (int column = left; column < at_most(left + TILE_COLUMNS, operands->columns); column++) {
        for (int row = top; row < at_most(top + TILE_ROWS, operands->rows); row++) {
            float kept = operands->beta ? operands->beta * read_cell(c, row, column) : 0;
            write_cell(c, row, column, operands->alpha * tile[column - left][row - top] + kept);
        }
    }
}

static void multiply(const Operands *operands, View a, View b, View c) {
    int64_t depth = operands->depth;
    float *rows_of_a = calloc(TILE_ROWS * depth + 1, sizeof(float));
    float *columns_of_b = pack_columns(b, operands->columns, depth);
    for (int top = 0; top < operands->rows; top += TILE_ROWS) {
        pack_rows(rows_of_a, a, top, at_most(TILE_ROWS, operands->rows - top), depth);
        for (int left = 0; left < operands->columns; left += TILE_COLUMNS) {
            float tile[TILE_COLUMNS][TILE_ROWS];
            multiply_tile(tile, rows_of_a, &columns_of_b[left * depth], depth);
            store_tile(operands, c, top, left, tile);
        }
    }
    free(rows_of_a);
    free(columns_of_b);
}

void multiply_matrices(void *data) {
    const Operands *operands = data;
    for (int position = 0; position < operands->count; position++) {
        View a = view_of(operands, operands->a, position);
        View b = view_of(operands, operands->b, position);
        View c = view_of(operands, operands->c, position);
        multiply(operands, a, b, c);
    }
}

void add_matrices(void *data) {
    const Operands *operands = data;
    View a = view_of(operands, operands->a, 0);
    View b = view_of(operands, operands->b, 0);
    View c = view_of(operands, operands->c, 0);
    for (int column = 0; column < operands->columns; column++) {
        for (int row = 0; row < operands->rows; row++) {
            float of_b = operands->beta ? operands->beta * read_cell(b, row, column) : 0;
            write_cell(c, row, column, operands->alpha * read_cell(a, row, column) + of_b);
        }
    }
}
