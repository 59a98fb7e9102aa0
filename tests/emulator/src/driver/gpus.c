/* Which GPUs a process sees, and what they say of themselves.
 *
 * - CUDA_VISIBLE_DEVICES lists indices, starts of UUIDs and MIG slices. A bad entry ends the list.
 * - GPU n has the UUID GPU-e0e0e0e0-e0e0-e0e0-e0e0-e0e0e0e0e0e0, with n in place of each 0.
 * - Any entry that starts with "MIG-" is a slice of GPU 0. An old driver shows only that one slice.
 */
#include "device.h"

enum {
    MOST_GPUS = 8,
    NO_GPU = -1,
    FIRST_UUID_BYTE = 0xe0,
    FIRST_VERSION_WITH_MANY_SLICES = 12080,
};

/* Numbered as CUdevice_attribute and cudaDeviceAttr. */
enum {
    ATTRIBUTE_MAX_THREADS_PER_BLOCK = 1,
    ATTRIBUTE_MAX_GRID_DIM_X = 5,
    ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK = 8,
    ATTRIBUTE_WARP_SIZE = 10,
    ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    ATTRIBUTE_COMPUTE_MODE = 20,
    ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR = 39,
    ATTRIBUTE_UNIFIED_ADDRESSING = 41,
    ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
};

static int visible[MOST_GPUS]; /* each device's index among the installed GPUs */
static int visible_count;

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static bool is_start_of_uuid(const char *entry, int gpu) {
    char uuid[] = "GPU-e0e0e0e0-e0e0-e0e0-e0e0-e0e0e0e0e0e0";
    for (char *at = uuid; *at; at++) {
        if (*at == '0') {
            *at += gpu;
        }
    }
    return strlen(entry) >= strlen("GPU-e0") && starts_with(uuid, entry);
}

static int gpu_named_by(const char *entry) {
    char *after_number;
    long index = strtol(entry, &after_number, 10);
    for (int gpu = 0; gpu < emu_setting(GPUS) && gpu < MOST_GPUS; gpu++) {
        bool has_index = after_number != entry && index == gpu;
        if (has_index || is_start_of_uuid(entry, gpu) || starts_with(entry, "MIG-")) {
            return gpu;
        }
    }
    return NO_GPU;
}

void emu_find_gpus(void) {
    const char *listed = getenv("CUDA_VISIBLE_DEVICES");
    char *list = strdup(listed ? listed : "0,1,2,3,4,5,6,7");
    char *rest = list;
    while (rest && visible_count < MOST_GPUS) {
        const char *entry = strsep(&rest, ",");
        int gpu = gpu_named_by(entry);
        if (gpu == NO_GPU) {
            break;
        }
        if (starts_with(entry, "MIG-") && emu_setting(VERSION) < FIRST_VERSION_WITH_MANY_SLICES) {
            visible[0] = gpu;
            visible_count = 1;
            break;
        }
        visible[visible_count++] = gpu;
    }
    free(list);
}

int emu_device_count(void) {
    return visible_count;
}

void emu_device_name(int device, char *name, size_t size) {
    snprintf(name, size, "Emulated GPU %d", visible[device]);
}

void emu_device_uuid(int device, char uuid[UUID_SIZE]) {
    memset(uuid, FIRST_UUID_BYTE + visible[device], UUID_SIZE);
}

int emu_attribute(int attribute) {
    switch (attribute) {
    case ATTRIBUTE_MAX_THREADS_PER_BLOCK:
        return MOST_THREADS_IN_BLOCK;
    case ATTRIBUTE_MAX_GRID_DIM_X:
        return INT32_MAX;
    case ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
        return SHARED_BYTES_IN_BLOCK;
    case ATTRIBUTE_WARP_SIZE:
        return WARP_SIZE;
    case ATTRIBUTE_MULTIPROCESSOR_COUNT:
        return MULTIPROCESSORS;
    case ATTRIBUTE_COMPUTE_MODE:
        return (int)emu_setting(COMPUTE_MODE);
    case ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
        return THREADS_IN_MULTIPROCESSOR;
    case ATTRIBUTE_UNIFIED_ADDRESSING:
        return true;
    case ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return (int)emu_setting(CAPABILITY) / 10;
    case ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        return (int)emu_setting(CAPABILITY) % 10;
    case ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
        return MOST_SHARED_BYTES_IN_BLOCK;
    default:
        emu_die("the device attribute %d is not emulated", attribute);
    }
}
