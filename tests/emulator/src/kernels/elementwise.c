/* Kernels that compute each element of their output by itself. Most have a functor that names their operator. */
#include "kernel.h"

#include <math.h>

typedef enum {
    ADD, SUB, MUL, DIV, POW, MAX, MIN, GREATER, LESS, EQUAL, AND, OR,
    NOT, CAST, NEG, ABS, RELU, SQRT, EXP, ERF, TANH, SIGMOID, GELU,
    OPERATOR_COUNT,
} Operator;

static const char *functors[OPERATOR_COUNT] = {
    [ADD] = "OP_Add<",     [SUB] = "OP_Sub<",         [MUL] = "OP_Mul<",         [DIV] = "OP_Div<",
    [POW] = "OP_Pow<",     [MAX] = "OP_Max<",         [MIN] = "OP_Min<",         [GREATER] = "OP_Greater<",
    [LESS] = "OP_Less<",   [EQUAL] = "OP_Equal<",     [AND] = "OP_And<",         [OR] = "OP_Or<",
    [NOT] = "OP_Not<",     [CAST] = "OP_Cast<",       [NEG] = "OP_Neg<",         [ABS] = "OP_Abs<",
    [RELU] = "OP_Relu<",   [SQRT] = "OP_Sqrt<",       [EXP] = "OP_Exp<",         [ERF] = "OP_Erf<",
    [TANH] = "OP_Tanh<",   [SIGMOID] = "OP_Sigmoid<", [GELU] = "OP_Gelu<",
};

static Operator operator_of(const Launch *launch) {
    for (Operator each = 0; each < OPERATOR_COUNT; each++) {
        if (signature_has(launch, functors[each])) {
            return each;
        }
    }
    emu_die("the operator of %s is not emulated", launch->kernel->signature);
}

static Number apply_unary(Operator operation, Number x) {
    switch (operation) {
    case NOT:
        return !x;
    case CAST:
        return x;
    case NEG:
        return -x;
    case ABS:
        return fabsl(x);
    case RELU:
        return x < 0 ? 0 : x;
    case SQRT:
        return sqrt(x);
    case EXP:
        return exp(x);
    case ERF:
        return erf(x);
    case TANH:
        return tanh(x);
    case SIGMOID:
        return 1 / (1 + exp(-x));
    case GELU:
        return x / 2 * (1 + erf(x * M_SQRT1_2));
    default:
        emu_die("%s...> takes two inputs", functors[operation]);
    }
}

static Number apply_binary(Operator operation, Number left, Number right) {
    switch (operation) {
    case ADD:
        return left + right;
    case SUB:
        return left - right;
    case MUL:
        return left * right;
    case DIV:
        return left / right;
    case POW:
        return pow(left, right);
    case MAX:
        return left > right ? left : right;
    case MIN:
        return left < right ? left : right;
    case GREATER:
        return left > right;
    case LESS:
        return left < right;
    case EQUAL:
        return left == right;
    case AND:
        return left && right;
    case OR:
        return left || right;
    default:
        emu_die("%s...> takes one input", functors[operation]);
    }
}

void unary(const Launch *launch) {
    enum { INPUT, OUTPUT, FUNCTOR, COUNT };
    Array input = array_argument(launch, INPUT);
    Array output = array_argument(launch, OUTPUT);
    int64_t count = integer_argument(launch, COUNT);
    Operator operation = operator_of(launch);
    for (int64_t index = 0; index < count; index++) {
        set(output, index, apply_unary(operation, get(input, index)));
    }
}

/* The template's first two arguments say whether the left and the right have the output's shape, or are one value. */
void binary_simple(const Launch *launch) {
    enum { LEFT, RIGHT, OUTPUT, FUNCTOR, COUNT };
    Array left = array_argument(launch, LEFT);
    Array right = array_argument(launch, RIGHT);
    Array output = array_argument(launch, OUTPUT);
    int64_t count = integer_argument(launch, COUNT);
    int64_t left_step = signature_has(launch, "Simple<false") ? 0 : 1;
    int64_t right_step = signature_has(launch, "Simple<true, false") ? 0 : 1;
    Operator operation = operator_of(launch);
    for (int64_t index = 0; index < count; index++) {
        set(output, index, apply_binary(operation, get(left, index * left_step), get(right, index * right_step)));
    }
}

/* The left has the shape [channels, channel size], and the right has a value for each channel. */
void binary_by_channel(const Launch *launch) {
    enum { LEFT, RIGHT, CHANNEL_SIZE, OUTPUT, FUNCTOR, COUNT };
    Array left = array_argument(launch, LEFT);
    Array right = array_argument(launch, RIGHT);
    Array output = array_argument(launch, OUTPUT);
    int64_t channel_size = divisor_argument(launch, CHANNEL_SIZE);
    int64_t count = integer_argument(launch, COUNT);
    Operator operation = operator_of(launch);
    for (int64_t index = 0; index < count; index++) {
        set(output, index, apply_binary(operation, get(left, index), get(right, index / channel_size)));
    }
}

/* The same, where the left has the shape [batch, channels, channel size]. */
void binary_by_channel_in_batch(const Launch *launch) {
    enum { LEFT, RIGHT, CHANNEL_SIZE, CHANNELS, OUTPUT, FUNCTOR, COUNT };
    Array left = array_argument(launch, LEFT);
    Array right = array_argument(launch, RIGHT);
    Array output = array_argument(launch, OUTPUT);
    int64_t channel_size = divisor_argument(launch, CHANNEL_SIZE);
    int64_t channels = divisor_argument(launch, CHANNELS);
    int64_t count = integer_argument(launch, COUNT);
    Operator operation = operator_of(launch);
    for (int64_t index = 0; index < count; index++) {
        int64_t channel = index / channel_size % channels;
        set(output, index, apply_binary(operation, get(left, index), get(right, channel)));
    }
}

/* Two flags after the template's functor say which sides are broadcast. Only those have strides. */
void binary_broadcast(const Launch *launch) {
    enum { RANK, LEFT_STRIDES, LEFT, RIGHT_STRIDES, RIGHT, OUTPUT_STRIDES, OUTPUT, FUNCTOR, COUNT };
    Array left = array_argument(launch, LEFT);
    Array right = array_argument(launch, RIGHT);
    Array output = array_argument(launch, OUTPUT);
    const Table *left_strides = table_argument(launch, LEFT_STRIDES);
    const Table *right_strides = table_argument(launch, RIGHT_STRIDES);
    const DivModTable *output_strides = div_mod_table_argument(launch, OUTPUT_STRIDES);
    int rank = integer_argument(launch, RANK);
    int64_t count = integer_argument(launch, COUNT);
    bool is_left_whole = signature_has(launch, ">, false, true");
    bool is_right_whole = signature_has(launch, ">, true, false");
    Operator operation = operator_of(launch);
    for (int64_t index = 0; index < count; index++) {
        int64_t left_index = is_left_whole ? index : input_index(index, rank, output_strides, left_strides);
        int64_t right_index = is_right_whole ? index : input_index(index, rank, output_strides, right_strides);
        set(output, index, apply_binary(operation, get(left, left_index), get(right, right_index)));
    }
}

void fill(const Launch *launch) {
    enum { OUTPUT, VALUE, COUNT };
    Array output = array_argument(launch, OUTPUT);
    int64_t count = integer_argument(launch, COUNT);
    for (int64_t index = 0; index < count; index++) {
        memcpy(element(output, index), launch->arguments[VALUE], output.element_size);
    }
}

/* Spreads Gemm's bias over its output. The template's last argument says whether the bias is scaled. */
void broadcast_bias(const Launch *launch) {
    enum { BIAS, OUTPUT, COUNT, COLUMNS, ROW_STRIDE, COLUMN_STRIDE, SCALE };
    Array bias = array_argument(launch, BIAS);
    Array output = array_argument(launch, OUTPUT);
    int64_t count = integer_argument(launch, COUNT);
    int64_t columns = divisor_argument(launch, COLUMNS);
    int64_t row_stride = integer_argument(launch, ROW_STRIDE);
    int64_t column_stride = integer_argument(launch, COLUMN_STRIDE);
    Number scale = signature_has(launch, ", true>") ? number_argument(launch, SCALE) : 1;
    for (int64_t index = 0; index < count; index++) {
        set(output, index, scale * get(bias, index / columns * row_stride + index % columns * column_stride));
    }
}

/* The grid has a block for each row. */
void bias_gelu(const Launch *launch) {
    enum { WIDTH, INPUT, BIAS, OUTPUT };
    Array input = array_argument(launch, INPUT);
    Array bias = array_argument(launch, BIAS);
    Array output = array_argument(launch, OUTPUT);
    int64_t width = integer_argument(launch, WIDTH);
    for (int64_t index = 0; index < width * launch->grid.x; index++) {
        set(output, index, apply_unary(GELU, get(input, index) + get(bias, index % width)));
    }
}
