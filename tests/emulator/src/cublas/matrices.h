/* Arithmetic on matrices that are stored by column, as cuBLAS has them. */
#pragma once

#include "numbers.h"

/* A batch of matrices on the device. */
typedef struct {
    const void *address;
    int64_t leading; /* the elements from one stored column to the next */
    int64_t stride;  /* the elements from one matrix to the next */
    bool is_transposed;
} Matrices;

/* C has `rows` and `columns`. In a product, A has `depth` columns and B has `depth` rows. */
typedef struct {
    Type type;
    int rows;
    int columns;
    int depth;
    int count;      /* of the matrices in each batch */
    bool is_listed; /* each address is that of a table on the device, which has the matrices' addresses */
    float alpha;
    float beta;
    Matrices a;
    Matrices b;
    Matrices c;
} Operands;

Action multiply_matrices; /* C = alpha A B + beta C */
Action add_matrices;      /* C = alpha A + beta B */
