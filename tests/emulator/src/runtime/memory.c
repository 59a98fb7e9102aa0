/* libcudart's calls that allocate, copy and fill memory. */
#include "runtime.h"

/* Numbered as cudaMemcpyKind. */
typedef enum { HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE, ANY_DIRECTION } Direction;

/* cudaPointerAttributes */
typedef struct {
    Memory kind;
    int device;
    const void *on_device;
    const void *on_host;
} PointerAttributes;

typedef struct {
    void *start;
    int byte;
    size_t size;
} Fill;

Status cudaMemGetInfo(size_t *room, size_t *total) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    *room = emu_room(DEVICE);
    *total = emu_capacity(DEVICE);
    return SUCCESS;
}

Status cudaMalloc(void **address, size_t size) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    TRY(emu_allocate(address, size, DEVICE));
    return SUCCESS;
}

Status cudaMallocHost(void **address, size_t size) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    TRY(emu_allocate(address, size, PAGE_LOCKED));
    return SUCCESS;
}

Status cudaHostAlloc(void **address, size_t size, unsigned flags) {
    return cudaMallocHost(address, size);
}

Status cudaFree(void *address) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    TRY(emu_free(address, DEVICE));
    return SUCCESS;
}

Status cudaFreeHost(void *address) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    TRY(emu_free(address, PAGE_LOCKED));
    return SUCCESS;
}

Status cudaPointerGetAttributes(PointerAttributes *attributes, const void *address) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    Memory kind = emu_kind_of(address);
    *attributes = (PointerAttributes){
        .kind = kind,
        .device = emu_runtime_device,
        .on_device = kind == PAGEABLE ? NULL : address,
        .on_host = kind == DEVICE ? NULL : address,
    };
    return SUCCESS;
}

static Direction direction_of(const void *to, const void *from) {
    if (emu_kind_of(from) == DEVICE) {
        return emu_kind_of(to) == DEVICE ? DEVICE_TO_DEVICE : DEVICE_TO_HOST;
    }
    return emu_kind_of(to) == DEVICE ? HOST_TO_DEVICE : HOST_TO_HOST;
}

/* CUDA leaves undefined what a copy does whose direction is wrong. */
static void require_direction(Direction direction, const void *to, const void *from, size_t size) {
    if (size && to && from && direction != ANY_DIRECTION && direction != direction_of(to, from)) {
        emu_die("a copy of kind %d was called kind %d", direction_of(to, from), direction);
    }
}

Status cudaMemcpy(void *to, const void *from, size_t size, Direction direction) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    require_direction(direction, to, from, size);
    TRY(emu_copy(to, from, size, NULL, false));
    return SUCCESS;
}

Status cudaMemcpyAsync(void *to, const void *from, size_t size, Direction direction, Stream *stream) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    require_direction(direction, to, from, size);
    TRY(emu_copy(to, from, size, stream, true));
    return SUCCESS;
}

static void run_fill(void *data) {
    const Fill *fill = data;
    if (fill->size) {
        memset(emu_reach(fill->start, fill->size), fill->byte, fill->size);
    }
}

Status cudaMemsetAsync(void *start, int byte, size_t size, Stream *stream) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    Fill fill = {.start = start, .byte = byte, .size = size};
    TRY(emu_enqueue(stream, emu_new_work("memset", COMPUTE, run_fill, &fill, sizeof fill)));
    return SUCCESS;
}

Status cudaMemset(void *start, int byte, size_t size) {
    return cudaMemsetAsync(start, byte, size, NULL);
}
