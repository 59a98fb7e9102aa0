/* Kernels that normalise each row of a matrix. */
#include "kernel.h"

#include <math.h>

/* The template's last argument, which asks for the logarithm, is false. */
void softmax(const Launch *launch) {
    enum { OUTPUT, INPUT, ROWS, STRIDE, WIDTH };
    Array output = array_argument(launch, OUTPUT);
    Array input = array_argument(launch, INPUT);
    int64_t stride = integer_argument(launch, STRIDE);
    int64_t width = integer_argument(launch, WIDTH);
    for (int64_t row = 0; row < integer_argument(launch, ROWS); row++) {
        int64_t start = row * stride;
        double largest = -INFINITY;
        for (int64_t index = start; index < start + width; index++) {
            largest = fmax(largest, get(input, index));
        }
        double sum = 0;
        for (int64_t index = start; index < start + width; index++) {
            sum += exp(get(input, index) - largest);
        }
        for (int64_t index = start; index < start + width; index++) {
            set(output, index, exp(get(input, index) - largest) / sum);
        }
    }
}

/* Only the plain form: with a scale and a shift for each column, and no other inputs or outputs. */
void layer_norm(const Launch *launch) {
    enum { OUTPUT, MEANS, INVERSE_DEVIATIONS, INPUT, ROWS, WIDTH, EPSILON, SCALE, SHIFT, BROADCAST, SKIP };
    bool gives_statistics = pointer_argument(launch, MEANS) || pointer_argument(launch, INVERSE_DEVIATIONS);
    bool has_plain_inputs =
        pointer_argument(launch, SHIFT) && !pointer_argument(launch, SKIP) && !integer_argument(launch, BROADCAST);
    if (gives_statistics || !has_plain_inputs) {
        emu_die("this use of LayerNormalization is not emulated");
    }
    Array output = array_argument(launch, OUTPUT);
    Array input = array_argument(launch, INPUT);
    Array scale = array_argument(launch, SCALE);
    Array shift = array_argument(launch, SHIFT);
    int64_t width = integer_argument(launch, WIDTH);
    for (int64_t row = 0; row < integer_argument(launch, ROWS); row++) {
        int64_t start = row * width;
        double sum = 0;
        for (int64_t column = 0; column < width; column++) {
            sum += get(input, start + column);
        }
        double mean = sum / width;
        double squares = 0;
        for (int64_t column = 0; column < width; column++) {
            double difference = get(input, start + column) - mean;
            squares += difference * difference;
        }
        double deviation = sqrt(squares / width + number_argument(launch, EPSILON));
        for (int64_t column = 0; column < width; column++) {
            double normalised = (get(input, start + column) - mean) / deviation;
            set(output, start + column, normalised * get(scale, column) + get(shift, column));
        }
    }
}
