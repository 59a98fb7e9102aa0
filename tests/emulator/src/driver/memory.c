/* Device memory and page-locked memory.
 *
 * - A device address lies in a range that the host cannot touch. Its bytes lie at the same offset of another range.
 * - Addresses are never reused, and blocks have gaps between them, so a stale or stray address always faults.
 * - New memory reads as NaN.
 * - Allocating and freeing are illegal in a capture, and freeing waits for the whole device.
 */
#include "device.h"

#include <sys/mman.h>
#include <unistd.h>

#define RANGE_SIZE ((size_t)256 << 30)

enum {
    MOST_BLOCKS = 1 << 16,
    NAN_BYTE = 0xff,
    MOST_NAN_BYTES = 4 << 20, /* of one block; filling all of a large arena would be slow */
    RESERVED = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
};

typedef struct {
    char *address; /* which the program was given */
    char *bytes;
    size_t size;
    Memory kind;
} Block;

static char *device_range;
static char *byte_range;
static size_t next_offset;
static Block blocks[MOST_BLOCKS];
static size_t block_count;
static size_t bytes_used[DEVICE + 1];

void emu_reserve_addresses(void) {
    device_range = mmap(NULL, RANGE_SIZE, PROT_NONE, RESERVED, -1, 0);
    byte_range = mmap(NULL, RANGE_SIZE, PROT_NONE, RESERVED, -1, 0);
    if (device_range == MAP_FAILED || byte_range == MAP_FAILED) {
        emu_die("there is no address space for the device");
    }
}

const char *emu_memory_name(Memory kind) {
    static const char *names[] = {[PAGEABLE] = "pageable", [PAGE_LOCKED] = "page-locked", [DEVICE] = "device"};
    return names[kind];
}

size_t emu_capacity(Memory kind) {
    return (size_t)(emu_setting(kind == DEVICE ? MIB : LOCKED_MIB) * (1 << 20));
}

size_t emu_room(Memory kind) {
    size_t capacity = emu_capacity(kind);
    return capacity > bytes_used[kind] ? capacity - bytes_used[kind] : 0;
}

/* Tests call this through ctypes. */
size_t emu_page_locked_bytes(void) {
    return bytes_used[PAGE_LOCKED];
}

static Block *block_at(const void *address) {
    for (size_t n = 0; n < block_count; n++) {
        if ((uintptr_t)address - (uintptr_t)blocks[n].address < blocks[n].size) {
            return &blocks[n];
        }
    }
    return NULL;
}

Status emu_allocate(void **address, size_t size, Memory kind) {
    emu_log("allocate %s %zu", emu_memory_name(kind), size);
    if (emu_refuse_in_capture() != SUCCESS) {
        return REFUSED_IN_CAPTURE;
    }
    size_t page = getpagesize();
    size_t whole_pages = (size + page - 1) / page * page;
    if (size > emu_room(kind) || next_offset + whole_pages > RANGE_SIZE || block_count == MOST_BLOCKS) {
        return OUT_OF_MEMORY;
    }
    if (size == 0) {
        *address = NULL;
        return SUCCESS;
    }
    char *bytes = byte_range + next_offset;
    mprotect(bytes, whole_pages, PROT_READ | PROT_WRITE);
    memset(bytes, NAN_BYTE, size < MOST_NAN_BYTES ? size : MOST_NAN_BYTES);
    *address = kind == DEVICE ? device_range + next_offset : bytes;
    blocks[block_count++] = (Block){.address = *address, .bytes = bytes, .size = size, .kind = kind};
    next_offset += whole_pages + page;
    bytes_used[kind] += size;
    return SUCCESS;
}

Status emu_free(void *address, Memory kind) {
    if (!address) {
        return SUCCESS;
    }
    Status status = emu_wait_for_all(kind == DEVICE ? "free-device" : "free-page-locked");
    if (status != SUCCESS) {
        return status;
    }
    Block *block = block_at(address);
    if (!block || block->address != address || block->kind != kind) {
        return INVALID_VALUE;
    }
    emu_log("free %s %zu", emu_memory_name(kind), block->size);
    mmap(block->bytes, block->size, PROT_NONE, RESERVED | MAP_FIXED, -1, 0);
    bytes_used[kind] -= block->size;
    *block = blocks[--block_count];
    return SUCCESS;
}

Memory emu_kind_of(const void *address) {
    if ((uintptr_t)address - (uintptr_t)device_range < RANGE_SIZE) {
        return DEVICE;
    }
    return block_at(address) ? PAGE_LOCKED : PAGEABLE;
}

/* The bytes from an address to the end of its block. There are none if no block holds it. */
Span emu_span_from(const void *address) {
    const Block *block = block_at(address);
    if (!block) {
        return (Span){.bytes = NULL, .size = 0};
    }
    size_t offset = (const char *)address - block->address;
    return (Span){.bytes = block->bytes + offset, .size = block->size - offset};
}

/* The bytes at an address, for work that is running. If they do not lie in one block, that work ends with error 700. */
void *emu_reach(const void *address, size_t size) {
    Span span = emu_span_from(address);
    if (size > span.size) {
        emu_go_astray();
    }
    return span.bytes;
}
