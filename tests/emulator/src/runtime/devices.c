/* libcudart's calls about devices. All but the wait still work after a sticky error. */
#include "runtime.h"

enum { RUNTIME_VERSION = 13000, REGISTERS_IN_BLOCK = 65536, MOST_BLOCKS_IN_Y_OR_Z = 65535, DEEPEST_BLOCK = 64 };

/* The start of cudaDeviceProp, which CUDA 12 and 13 have in common. */
typedef struct {
    char name[256];
    char uuid[UUID_SIZE];
    char luid[8];
    unsigned luid_node_mask;
    size_t total_memory;
    size_t shared_bytes_in_block;
    int registers_in_block;
    int warp_size;
    size_t pitch;
    int most_threads_in_block;
    int largest_block[3];
    int largest_grid[3];
    int clock_rate; /* padding in CUDA 13 */
    size_t constant_memory;
    int major;
    int minor;
} Properties;

/* The later fields that ONNX Runtime reads, by their offsets in bytes. The others are left at zero. */
enum {
    PROPERTIES_SIZE = 1008, /* in CUDA 13; CUDA 12's is larger */
    CUDA_13_MULTIPROCESSORS = 384,
    CUDA_13_UNIFIED_ADDRESSING = 588,
    CUDA_13_THREADS_IN_MULTIPROCESSOR = 604,
    CUDA_13_SHARED_BYTES_IN_MULTIPROCESSOR = 624,
    CUDA_13_MOST_SHARED_BYTES_IN_BLOCK = 672,
    CUDA_12_MULTIPROCESSORS = 388,
    CUDA_12_THREADS_IN_MULTIPROCESSOR = 624,
};

static Status check_device(int device) {
    Status status = emu_initialise();
    return status != SUCCESS ? status : emu_check_device(device);
}

Status cudaDriverGetVersion(int *version) {
    *version = (int)emu_setting(VERSION);
    return SUCCESS;
}

Status cudaRuntimeGetVersion(int *version) {
    *version = RUNTIME_VERSION;
    return SUCCESS;
}

Status cudaGetDeviceCount(int *count) {
    LOCK_UNTIL_RETURN;
    *count = 0;
    TRY(emu_initialise());
    *count = emu_device_count();
    return SUCCESS;
}

Status cudaGetDevice(int *device) {
    LOCK_UNTIL_RETURN;
    TRY(emu_initialise());
    *device = emu_runtime_device;
    return SUCCESS;
}

Status cudaSetDevice(int device) {
    LOCK_UNTIL_RETURN;
    TRY(check_device(device));
    emu_runtime_device = device;
    emu_current_context = emu_retain_context(device);
    return SUCCESS;
}

Status cudaDeviceGetAttribute(int *value, int attribute, int device) {
    LOCK_UNTIL_RETURN;
    TRY(check_device(device));
    *value = emu_attribute(attribute);
    return SUCCESS;
}

Status cudaDeviceSynchronize(void) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    TRY(emu_wait_for_all("device"));
    return SUCCESS;
}

static void describe(Properties *properties, int device) {
    memset(properties, 0, PROPERTIES_SIZE);
    *properties = (Properties){
        .total_memory = emu_capacity(DEVICE),
        .shared_bytes_in_block = SHARED_BYTES_IN_BLOCK,
        .registers_in_block = REGISTERS_IN_BLOCK,
        .warp_size = WARP_SIZE,
        .most_threads_in_block = MOST_THREADS_IN_BLOCK,
        .largest_block = {MOST_THREADS_IN_BLOCK, MOST_THREADS_IN_BLOCK, DEEPEST_BLOCK},
        .largest_grid = {INT32_MAX, MOST_BLOCKS_IN_Y_OR_Z, MOST_BLOCKS_IN_Y_OR_Z},
        .major = (int)emu_setting(CAPABILITY) / 10,
        .minor = (int)emu_setting(CAPABILITY) % 10,
    };
    emu_device_name(device, properties->name, sizeof properties->name);
    emu_device_uuid(device, properties->uuid);
}

static void set_field(Properties *properties, size_t offset, int value) {
    memcpy((char *)properties + offset, &value, sizeof value);
}

/* CUDA 13's */
Status cudaGetDeviceProperties(Properties *properties, int device) {
    LOCK_UNTIL_RETURN;
    TRY(check_device(device));
    describe(properties, device);
    set_field(properties, CUDA_13_MULTIPROCESSORS, MULTIPROCESSORS);
    set_field(properties, CUDA_13_UNIFIED_ADDRESSING, true);
    set_field(properties, CUDA_13_THREADS_IN_MULTIPROCESSOR, THREADS_IN_MULTIPROCESSOR);
    set_field(properties, CUDA_13_SHARED_BYTES_IN_MULTIPROCESSOR, 100 << 10);
    set_field(properties, CUDA_13_MOST_SHARED_BYTES_IN_BLOCK, MOST_SHARED_BYTES_IN_BLOCK);
    return SUCCESS;
}

/* CUDA 12's */
Status cudaGetDeviceProperties_v2(Properties *properties, int device) {
    LOCK_UNTIL_RETURN;
    TRY(check_device(device));
    describe(properties, device);
    set_field(properties, CUDA_12_MULTIPROCESSORS, MULTIPROCESSORS);
    set_field(properties, CUDA_12_THREADS_IN_MULTIPROCESSOR, THREADS_IN_MULTIPROCESSOR);
    return SUCCESS;
}
