/* ONNX Runtime's kernels, written again for the host. Each is known by its C++ signature, which also gives the types
 * of its arguments.
 *
 * A kernel's function does the work of the whole grid. It starts with an enum that names its arguments in their order.
 */
#pragma once

#include "numbers.h"

enum { MOST_PARAMETERS = 16, LARGEST_ARGUMENT = 400, LONGEST_TABLE = 32 };

typedef struct {
    unsigned x;
    unsigned y;
    unsigned z;
} Dim3;

/* ONNX Runtime's DivMod<int>, which divides by multiplying. */
typedef struct {
    int divisor;
    unsigned multiplier;
    unsigned shift;
} DivMod;

/* Its TArray<long, n>, or one of pointers: a table that is passed by value. */
typedef struct {
    int size;
    int64_t at[LONGEST_TABLE];
} Table;

/* Its TArray<DivMod<int>, n>. */
typedef struct {
    int size;
    DivMod at[LONGEST_TABLE];
} DivModTable;

typedef struct {
    size_t size; /* of the argument */
    Type type;   /* of the argument, or of what it points at */
} Parameter;

typedef struct Launch Launch;
typedef void KernelFunction(const Launch *launch);

typedef struct {
    const char *name; /* one word, for the log */
    const char *signature;
    KernelFunction *run;
    int parameter_count;
    Parameter parameters[MOST_PARAMETERS];
} Kernel;

struct Launch {
    const Kernel *kernel;
    Dim3 grid;
    Dim3 block;
    _Alignas(16) char arguments[MOST_PARAMETERS][LARGEST_ARGUMENT];
};

/* signatures.c */
const Kernel *kernel_named(const char *mangled_name);

/* elementwise.c */
KernelFunction unary, binary_simple, binary_by_channel, binary_by_channel_in_batch, binary_broadcast, fill;
KernelFunction broadcast_bias, bias_gelu;

/* rows.c */
KernelFunction softmax, layer_norm;

/* indexing.c */
KernelFunction gather, slice, transpose, transpose_3d, transpose_4d;

/* parts.c */
KernelFunction split, split_evenly, split_rows, split_rows_in_three, concat, concat_evenly, concat_by_output;

/* non_zero.c */
KernelFunction count_non_zero, prepare_scan, scan, list_non_zero;

/* Reading a launch's arguments, by their positions */

static inline bool signature_has(const Launch *launch, const char *text) {
    return strstr(launch->kernel->signature, text) != NULL;
}

static inline int last_position(const Launch *launch) {
    return launch->kernel->parameter_count - 1;
}

static inline Number number_argument(const Launch *launch, int position) {
    return load(launch->kernel->parameters[position].type, launch->arguments[position]);
}

static inline int64_t integer_argument(const Launch *launch, int position) {
    return (int64_t)number_argument(launch, position);
}

static inline void *pointer_argument(const Launch *launch, int position) {
    return *(void *const *)launch->arguments[position];
}

static inline Array array_argument(const Launch *launch, int position) {
    return array_at(pointer_argument(launch, position), launch->kernel->parameters[position].type);
}

/* Of a DivMod<int> or a DivMod<long>, which both start with it. */
static inline int64_t divisor_argument(const Launch *launch, int position) {
    const void *argument = launch->arguments[position];
    bool is_int = launch->kernel->parameters[position].size == sizeof(DivMod);
    return is_int ? *(const int *)argument : *(const int64_t *)argument;
}

static inline const Table *table_argument(const Launch *launch, int position) {
    return (const Table *)launch->arguments[position];
}

static inline const DivModTable *div_mod_table_argument(const Launch *launch, int position) {
    return (const DivModTable *)launch->arguments[position];
}

/* Where an input with these strides has the element for an output's `index`. */
static inline int64_t input_index(int64_t index, int rank, const DivModTable *output_strides, const Table *strides) {
    int64_t found = 0;
    for (int axis = 0; axis < rank; axis++) {
        int output_stride = output_strides->at[axis].divisor;
        found += index / output_stride * strides->at[axis];
        index %= output_stride;
    }
    return found;
}
