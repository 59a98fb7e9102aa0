/* Reads and writes the elements of tensors. A Number holds a value of any of their types exactly. */
#pragma once

#include "device.h"

typedef long double Number;
typedef enum { F32, F64, F16, BF16, I8, U8, I16, U16, I32, U32, I64, U64, BOOL, TYPE_COUNT } Type;

static inline size_t size_of(Type type) {
    static const size_t sizes[TYPE_COUNT] = {
        [F32] = 4, [F64] = 8, [F16] = 2, [BF16] = 2, [I8] = 1,  [U8] = 1,   [I16] = 2,
        [U16] = 2, [I32] = 4, [U32] = 4, [I64] = 8,  [U64] = 8, [BOOL] = 1,
    };
    return sizes[type];
}

/* A bfloat16 is the upper half of a float. */
typedef union {
    float value;
    uint32_t bits;
} Float;

static inline float from_bfloat16(uint16_t bits) {
    return (Float){.bits = (uint32_t)bits << 16}.value;
}

/* Rounds to the nearest, and a tie to the even one. */
static inline uint16_t to_bfloat16(float value) {
    uint32_t bits = (Float){.value = value}.bits;
    uint32_t is_odd = (bits >> 16) & 1;
    return (bits + 0x7fff + is_odd) >> 16;
}

static inline Number load(Type type, const void *element) {
    switch (type) {
    case F32:
        return *(const float *)element;
    case F64:
        return *(const double *)element;
    case F16:
        return *(const _Float16 *)element;
    case BF16:
        return from_bfloat16(*(const uint16_t *)element);
    case I8:
        return *(const int8_t *)element;
    case U8:
        return *(const uint8_t *)element;
    case I16:
        return *(const int16_t *)element;
    case U16:
        return *(const uint16_t *)element;
    case I32:
        return *(const int32_t *)element;
    case U32:
        return *(const uint32_t *)element;
    case I64:
        return *(const int64_t *)element;
    case U64:
        return *(const uint64_t *)element;
    default:
        return *(const uint8_t *)element != 0;
    }
}

static inline void store(Type type, void *element, Number value) {
    switch (type) {
    case F32:
        *(float *)element = value;
        break;
    case F64:
        *(double *)element = value;
        break;
    case F16:
        *(_Float16 *)element = value;
        break;
    case BF16:
        *(uint16_t *)element = to_bfloat16(value);
        break;
    case I8:
        *(int8_t *)element = value;
        break;
    case U8:
        *(uint8_t *)element = value;
        break;
    case I16:
        *(int16_t *)element = value;
        break;
    case U16:
        *(uint16_t *)element = value;
        break;
    case I32:
        *(int32_t *)element = value;
        break;
    case U32:
        *(uint32_t *)element = value;
        break;
    case I64:
        *(int64_t *)element = value;
        break;
    case U64:
        *(uint64_t *)element = value;
        break;
    default:
        *(bool *)element = value != 0;
        break;
    }
}

/* Elements on the device, as running work sees them. Using one beyond their block ends that work with error 700. */
typedef struct {
    char *bytes;
    size_t element_size;
    uint64_t most_elements;
    Type type;
} Array;

/* An array whose elements are only moved, so that their type does not matter. */
static inline Array untyped_array_at(const void *address, size_t element_size) {
    Span span = emu_span_from(address);
    return (Array){.bytes = span.bytes, .element_size = element_size, .most_elements = span.size / element_size};
}

static inline Array array_at(const void *address, Type type) {
    Array array = untyped_array_at(address, size_of(type));
    array.type = type;
    return array;
}

static inline void *element(Array array, int64_t index) {
    if ((uint64_t)index >= array.most_elements) {
        emu_go_astray();
    }
    return array.bytes + index * array.element_size;
}

static inline Number get(Array array, int64_t index) {
    return load(array.type, element(array, index));
}

static inline void set(Array array, int64_t index, Number value) {
    store(array.type, element(array, index), value);
}

static inline void move(Array to, int64_t to_index, Array from, int64_t from_index) {
    memcpy(element(to, to_index), element(from, from_index), to.element_size);
}
