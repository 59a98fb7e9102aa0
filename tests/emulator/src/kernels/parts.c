/* The kernels of Split and Concat, which move elements between a whole tensor and its parts.
 *
 * The whole has the shape [outer, axis, inner], and a part [outer, its length, inner]. A block is all of the whole
 * at one outer position.
 */
#include "kernel.h"

typedef enum { TO_PARTS, TO_WHOLE } Way;

/* The kernels that go through `move_elements` start with these arguments, and their PartFinder names the next. */
enum { BLOCK, INNER };

/* Which part holds a position of the axis, and the stretch of the axis that it covers. */
typedef struct {
    int64_t number;
    int64_t start;
    int64_t length;
} Part;

typedef Part PartFinder(const Launch *launch, int64_t along);

/* An entry of a table that is passed by value, or else lies on the device. */
static int64_t entry(const Launch *launch, int position, int64_t index) {
    if (launch->kernel->parameters[position].size > sizeof(void *)) {
        return table_argument(launch, position)->at[index];
    }
    return *(int64_t *)element(array_at(pointer_argument(launch, position), I64), index);
}

/* These kernels end with the whole, a table of the parts' addresses, and the number of elements. */
static void move_elements(const Launch *launch, Way way, PartFinder *find_part) {
    int last = last_position(launch);
    Array whole = array_argument(launch, last - 2);
    int addresses = last - 1;
    int64_t count = integer_argument(launch, last);
    int64_t block = divisor_argument(launch, BLOCK);
    int64_t inner = divisor_argument(launch, INNER);
    for (int64_t start = 0; start < count; start += inner) {
        int64_t outer = start / block;
        int64_t along = start % block / inner;
        Part part = find_part(launch, along);
        Array of_part = array_at((void *)entry(launch, addresses, part.number), whole.type);
        int64_t start_in_part = (outer * part.length + along - part.start) * inner;
        for (int64_t offset = 0; offset < inner; offset++) {
            if (way == TO_PARTS) {
                move(of_part, start_in_part + offset, whole, start + offset);
            } else {
                move(whole, start + offset, of_part, start_in_part + offset);
            }
        }
    }
}

/* Three tables on the device give the parts' lengths, their ends, and the part at each position of the axis. */
static Part find_listed_part(const Launch *launch, int64_t along) {
    enum { LENGTHS = INNER + 1, ENDS, PART_NUMBERS };
    int64_t number = entry(launch, PART_NUMBERS, along);
    int64_t start = number ? entry(launch, ENDS, number - 1) : 0;
    return (Part){.number = number, .start = start, .length = entry(launch, LENGTHS, number)};
}

/* All parts have one length. */
static Part find_even_part(const Launch *launch, int64_t along) {
    enum { LENGTH = INNER + 1 };
    int64_t length = divisor_argument(launch, LENGTH);
    return (Part){.number = along / length, .start = along - along % length, .length = length};
}

/* One table, passed by value, gives the parts' ends. */
static Part find_part_by_end(const Launch *launch, int64_t along) {
    enum { ENDS = INNER + 1 };
    Part part = {.number = 0, .start = 0};
    while (along >= entry(launch, ENDS, part.number)) {
        part.start = entry(launch, ENDS, part.number);
        part.number++;
    }
    part.length = entry(launch, ENDS, part.number) - part.start;
    return part;
}

void split(const Launch *launch) {
    move_elements(launch, TO_PARTS, find_listed_part);
}

void split_evenly(const Launch *launch) {
    move_elements(launch, TO_PARTS, find_even_part);
}

void concat(const Launch *launch) {
    move_elements(launch, TO_WHOLE, find_listed_part);
}

void concat_evenly(const Launch *launch) {
    move_elements(launch, TO_WHOLE, find_even_part);
}

void concat_by_output(const Launch *launch) {
    move_elements(launch, TO_WHOLE, find_part_by_end);
}

/* Splits of the last axis, whose widths are in bytes */

/* Copies the `width` bytes at `offset` of each row to the rows of a part. */
static void take_columns(char *part, const char *whole, int64_t rows, int64_t row_width, int64_t offset,
                         int64_t width) {
    for (int64_t row = 0; row < rows && width > 0; row++) {
        const void *from = emu_reach(whole + row * row_width + offset, width);
        memcpy(emu_reach(part + row * width, width), from, width);
    }
}

/* The size of the template's argument, in whose units the kernel counts. */
static int64_t unit_of(const Launch *launch) {
    static const struct {
        const char *type;
        int64_t size;
    } units[] = {{"<int4>", 16}, {"<long>", 8}, {"<int>", 4}, {"<short>", 2}};
    for (size_t n = 0; n < COUNT_OF(units); n++) {
        if (signature_has(launch, units[n].type)) {
            return units[n].size;
        }
    }
    return 1;
}

void split_rows(const Launch *launch) {
    enum { WIDTHS, WHOLE, ADDRESSES, ROW_WIDTH, COUNT };
    const Table *widths = table_argument(launch, WIDTHS);
    int64_t row_width = integer_argument(launch, ROW_WIDTH);
    int64_t rows = integer_argument(launch, COUNT) * unit_of(launch) / row_width;
    int64_t offset = 0;
    for (int number = 0; number < widths->size; number++) {
        void *part = (void *)entry(launch, ADDRESSES, number);
        take_columns(part, pointer_argument(launch, WHOLE), rows, row_width, offset, widths->at[number]);
        offset += widths->at[number];
    }
}

/* The grid has a block for each row. */
void split_rows_in_three(const Launch *launch) {
    enum { WIDTH_0, WIDTH_1, WIDTH_2, WHOLE, PART_0, PART_1, PART_2, ROW_WIDTH };
    int64_t row_width = integer_argument(launch, ROW_WIDTH);
    int64_t offset = 0;
    for (int number = 0; number < 3; number++) {
        void *part = pointer_argument(launch, PART_0 + number);
        int64_t width = integer_argument(launch, WIDTH_0 + number);
        take_columns(part, pointer_argument(launch, WHOLE), launch->grid.x, row_width, offset, width);
        offset += width;
    }
}
