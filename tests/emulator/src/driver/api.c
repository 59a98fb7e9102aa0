/* The entry points of libcuda.so.1. All but the first few need cuInit, and those that use the device need a context. */
#include "device.h"

enum { MOST_PUSHED_CONTEXTS = 16, ANSWER = 42 };

/* No real driver has this symbol. scripts/gpu-check and benchmarks/gpu.py look for it. */
const bool is_cuda_emulator = true;

static __thread Context pushed[MOST_PUSHED_CONTEXTS];
static __thread int pushed_count;

/* Logs the status of a call that fails, and returns it from the entry point. */
#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        Status status = (call);                                                                                        \
        if (status != SUCCESS) {                                                                                       \
            emu_log("error %d %s", status, __func__);                                                                  \
            return status;                                                                                             \
        }                                                                                                              \
    } while (false)

static Status check_context(void) {
    if (emu_check_initialised() != SUCCESS) {
        return NOT_INITIALIZED;
    }
    return emu_current_context == NO_CONTEXT ? INVALID_CONTEXT : emu_sticky_error();
}

Status cuInit(unsigned flags) {
    LOCK_UNTIL_RETURN;
    TRY(emu_initialise());
    return SUCCESS;
}

Status cuDriverGetVersion(int *version) {
    *version = (int)emu_setting(VERSION);
    return SUCCESS;
}

Status cuGetErrorName(Status status, const char **name) {
    const ErrorText *text = emu_error_text(status);
    *name = text ? text->driver_name : NULL;
    return text ? SUCCESS : INVALID_VALUE;
}

Status cuGetErrorString(Status status, const char **description) {
    const ErrorText *text = emu_error_text(status);
    *description = text ? text->description : NULL;
    return text ? SUCCESS : INVALID_VALUE;
}

/* Devices */

Status cuDeviceGetCount(int *count) {
    LOCK_UNTIL_RETURN;
    TRY(emu_check_initialised());
    *count = emu_device_count();
    return SUCCESS;
}

Status cuDeviceGet(int *device, int position) {
    LOCK_UNTIL_RETURN;
    TRY(emu_check_device(position));
    *device = position;
    return SUCCESS;
}

Status cuDeviceGetName(char *name, int size, int device) {
    LOCK_UNTIL_RETURN;
    TRY(emu_check_device(device));
    emu_device_name(device, name, size);
    return SUCCESS;
}

Status cuDeviceGetUuid(char uuid[UUID_SIZE], int device) {
    LOCK_UNTIL_RETURN;
    TRY(emu_check_device(device));
    emu_device_uuid(device, uuid);
    return SUCCESS;
}

Status cuDeviceTotalMem_v2(size_t *total, int device) {
    LOCK_UNTIL_RETURN;
    TRY(emu_check_device(device));
    *total = emu_capacity(DEVICE);
    return SUCCESS;
}

Status cuDeviceGetAttribute(int *value, int attribute, int device) {
    LOCK_UNTIL_RETURN;
    TRY(emu_check_device(device));
    *value = emu_attribute(attribute);
    return SUCCESS;
}

/* Contexts */

Status cuDevicePrimaryCtxRetain(Context *context, int device) {
    LOCK_UNTIL_RETURN;
    TRY(emu_check_device(device));
    *context = emu_retain_context(device);
    return SUCCESS;
}

Status cuDevicePrimaryCtxRelease_v2(int device) {
    LOCK_UNTIL_RETURN;
    TRY(emu_check_device(device));
    return SUCCESS;
}

Status cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    LOCK_UNTIL_RETURN;
    TRY(emu_check_device(device));
    *flags = 0;
    *is_active = emu_has_context();
    return SUCCESS;
}

Status cuCtxGetCurrent(Context *context) {
    LOCK_UNTIL_RETURN;
    TRY(emu_check_initialised());
    *context = emu_current_context;
    return SUCCESS;
}

Status cuCtxSetCurrent(Context context) {
    LOCK_UNTIL_RETURN;
    TRY(emu_check_initialised());
    emu_current_context = context;
    return SUCCESS;
}

Status cuCtxPushCurrent_v2(Context context) {
    LOCK_UNTIL_RETURN;
    TRY(emu_check_initialised());
    TRY(context == NO_CONTEXT ? INVALID_CONTEXT : SUCCESS);
    if (pushed_count == MOST_PUSHED_CONTEXTS) {
        emu_die("a stack of more than %d contexts is not emulated", MOST_PUSHED_CONTEXTS);
    }
    pushed[pushed_count++] = emu_current_context;
    emu_current_context = context;
    return SUCCESS;
}

Status cuCtxPopCurrent_v2(Context *context) {
    LOCK_UNTIL_RETURN;
    TRY(emu_check_initialised());
    TRY(emu_current_context == NO_CONTEXT ? INVALID_CONTEXT : SUCCESS);
    if (context) {
        *context = emu_current_context;
    }
    emu_current_context = pushed_count ? pushed[--pushed_count] : NO_CONTEXT;
    return SUCCESS;
}

Status cuCtxSynchronize(void) {
    LOCK_UNTIL_RETURN;
    TRY(check_context());
    TRY(emu_wait_for_all("context"));
    return SUCCESS;
}

/* Memory */

Status cuMemGetInfo_v2(size_t *room, size_t *total) {
    LOCK_UNTIL_RETURN;
    TRY(check_context());
    *room = emu_room(DEVICE);
    *total = emu_capacity(DEVICE);
    return SUCCESS;
}

Status cuMemAlloc_v2(void **address, size_t size) {
    LOCK_UNTIL_RETURN;
    TRY(check_context());
    TRY(emu_allocate(address, size, DEVICE));
    return SUCCESS;
}

Status cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    LOCK_UNTIL_RETURN;
    TRY(check_context());
    TRY(emu_allocate(address, size, PAGE_LOCKED));
    return SUCCESS;
}

Status cuMemFreeHost(void *address) {
    LOCK_UNTIL_RETURN;
    TRY(check_context());
    TRY(emu_free(address, PAGE_LOCKED));
    return SUCCESS;
}

/* This is how a program asks whether memory is page-locked, so a "no" is not logged as an error. */
Status cuMemHostGetFlags(unsigned *flags, void *address) {
    LOCK_UNTIL_RETURN;
    TRY(check_context());
    *flags = 0;
    return emu_kind_of(address) == PAGE_LOCKED ? SUCCESS : INVALID_VALUE;
}

Status cuMemcpyDtoH_v2(void *to, const void *from, size_t size) {
    LOCK_UNTIL_RETURN;
    TRY(check_context());
    TRY(emu_copy(to, from, size, NULL, false));
    return SUCCESS;
}

/* Modules. PTX is not compiled: the one kernel of tests/test_gpu.py is known by its name. */

/* write_answer(int *destination) */
static void write_answer(void *data) {
    const void *destination = *(void **)data;
    int *answer = emu_reach(destination, sizeof *answer);
    *answer = ANSWER;
}

Status cuModuleLoadData(const void **module, const void *image) {
    LOCK_UNTIL_RETURN;
    TRY(check_context());
    *module = image;
    return SUCCESS;
}

Status cuModuleGetFunction(Action **function, void *module, const char *name) {
    LOCK_UNTIL_RETURN;
    TRY(check_context());
    if (strcmp(name, "write_answer") != 0) {
        emu_die("the kernel %s is not emulated", name);
    }
    *function = write_answer;
    return SUCCESS;
}

Status cuLaunchKernel(Action *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                      unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream *stream, void **arguments,
                      void **extra) {
    LOCK_UNTIL_RETURN;
    TRY(check_context());
    TRY(emu_launch(stream, "write_answer", function, arguments[0], sizeof(void *)));
    return SUCCESS;
}
