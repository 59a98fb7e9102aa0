/* libcuda.so.1. Only primary contexts exist, and the handle of device n's is n + 1. */
#include "device.h"

static bool is_initialized;
static __thread int pushed[16], depth;

#define READY LOCKED; if (!is_initialized && !emu_is_active) return NOT_INITIALIZED; CHECK(emu_init())
#define IN_CONTEXT READY; CHECK(emu_context ? emu_fault : NO_CONTEXT)
#define CHECK(call) do { int status = (call); if (status) return status; } while (0)
#define ON(device) READY; if (device < 0 || device >= emu_count) return BAD_DEVICE

int cuInit(unsigned flags) { LOCKED; CHECK(emu_init()); return is_initialized = true, 0; }
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuGetErrorName(int status, const char **text) { return *text = emu_error_text(status, 1), 0; }
int cuGetErrorString(int status, const char **text) { return *text = emu_error_text(status, 2), 0; }

int cuDeviceGetCount(int *count) { READY; return *count = emu_count, 0; }
int cuDeviceGet(int *device, int place) { ON(place); return *device = place, 0; }
int cuDeviceGetName(char *name, int size, int device) { ON(device); return snprintf(name, size, "Emulated GPU"), 0; }
int cuDeviceGetUuid(char *uuid, int device) { ON(device); return memset(uuid, 0xe0 + emu_gpus[device], 16), 0; }
int cuDeviceTotalMem_v2(size_t *total, int device) { ON(device); return emu_memory(total), 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { ON(device); return *value = emu_attribute(attribute), 0; }

int emu_attribute(int attribute) {
    static const int known[][2] = {{1, 1024}, {5, INT32_MAX}, {8, 49152}, {10, 32}, {16, 64}, {39, 1536}, {41, 1}, {75, 8}, {76, 6}, {97, 101376}};
    if (attribute == 20) return emu_setting("CUDA_EMU_COMPUTE_MODE", 0);
    for (size_t n = 0; n < sizeof known / sizeof *known; n++)
        if (known[n][0] == attribute) return known[n][1];
    DIE("the device attribute %d is not emulated", attribute);
}

int cuDevicePrimaryCtxRetain(intptr_t *context, int device) { ON(device); return emu_is_active = true, *context = device + 1, 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { ON(device); return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) { ON(device); return *flags = 0, *is_active = emu_is_active, 0; }
int cuCtxGetCurrent(intptr_t *context) { READY; return *context = emu_context, 0; }
int cuCtxSetCurrent(intptr_t context) { READY; return emu_context = context, 0; }
int cuCtxPushCurrent_v2(intptr_t context) { READY; return pushed[depth++ % 16] = emu_context, emu_context = context, 0; }
int cuCtxPopCurrent_v2(intptr_t *context) {
    READY;
    if (context) *context = emu_context;
    return emu_context = depth ? pushed[--depth % 16] : 0, 0;
}
int cuCtxSynchronize(void) { IN_CONTEXT; return emu_wait(NULL, "context"); }

int cuMemGetInfo_v2(size_t *room, size_t *total) { IN_CONTEXT; return *room = emu_memory(total), 0; }
int cuMemAlloc_v2(void **address, size_t size) { IN_CONTEXT; return emu_allocate(address, size, DEVICE); }
int cuMemFree_v2(void *address) { IN_CONTEXT; return emu_free(address, DEVICE); }
int cuMemHostAlloc(void **address, size_t size, unsigned flags) { IN_CONTEXT; return emu_allocate(address, size, PAGE_LOCKED); }
int cuMemFreeHost(void *address) { IN_CONTEXT; return emu_free(address, PAGE_LOCKED); }
int cuMemHostGetFlags(unsigned *flags, void *address) { IN_CONTEXT; return *flags = 0, emu_kind(address) == PAGE_LOCKED ? 0 : INVALID; }
int cuMemcpyDtoH_v2(void *to, void *from, size_t size) { IN_CONTEXT; return emu_copy(to, from, size, NULL, false); }

/* PTX is not compiled. The one kernel of tests/test_gpu.py is known by its name. */
static void write_answer(void *where) { *(int *)emu_reach(*(void **)where, 4) = 42; }
int cuModuleLoadData(const void **module, const void *image) { IN_CONTEXT; return *module = image, 0; }
int cuModuleGetFunction(void **function, void *module, const char *name) {
    IN_CONTEXT;
    if (strcmp(name, "write_answer")) DIE("the kernel %s is not emulated", name);
    return *function = write_answer, 0;
}
int cuLaunchKernel(void *function, int gx, int gy, int gz, int bx, int by, int bz, int shared, Stream *stream, void **args, void **extra) {
    IN_CONTEXT;
    return emu_launch(stream, "write_answer", function, args[0], sizeof(void *));
}
