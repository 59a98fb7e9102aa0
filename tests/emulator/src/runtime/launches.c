/* The calls by which code from nvcc registers its kernels and launches them. A launch takes a copy of its arguments. */
#include "kernels/kernel.h"
#include "runtime.h"

enum { MOST_KERNELS = 1 << 17, REGISTERS_OF_KERNEL = 32, BLOCKS_IN_MULTIPROCESSOR = 4 };

typedef struct {
    const void *stub; /* the function on the host that stands for it */
    const char *mangled_name;
    const Kernel *kernel; /* NULL until its first launch */
} Registration;

/* What stands between <<< and >>>. */
typedef struct {
    Dim3 grid;
    Dim3 block;
    size_t shared_bytes;
    Stream *stream;
} Configuration;

/* The start of cudaFuncAttributes. */
typedef struct {
    size_t shared_bytes;
    size_t constant_bytes;
    size_t local_bytes;
    int most_threads_in_block;
    int registers;
    int ptx_version;
    int binary_version;
} FunctionAttributes;

static Registration registrations[MOST_KERNELS];
static size_t registration_count;
static __thread Configuration configuration;

/* Registering. The compiled kernels themselves are never read. */

void *__cudaRegisterFatBinary(void *binary) {
    return binary;
}

void __cudaRegisterFatBinaryEnd(void *binary) {}

void __cudaUnregisterFatBinary(void *binary) {}

void __cudaRegisterVar(void *binary) {}

void __cudaRegisterFunction(void *binary, const void *stub, char *function, const char *mangled_name) {
    if (registration_count == MOST_KERNELS) {
        emu_die("there are too many kernels");
    }
    registrations[registration_count++] = (Registration){.stub = stub, .mangled_name = mangled_name};
}

Status __cudaGetKernel(Registration **registration, const void *stub) {
    for (size_t n = 0; n < registration_count; n++) {
        if (registrations[n].stub == stub) {
            *registration = &registrations[n];
            return SUCCESS;
        }
    }
    emu_die("a kernel was never registered");
}

Status cudaFuncGetAttributes(FunctionAttributes *attributes, const void *stub) {
    *attributes = (FunctionAttributes){
        .most_threads_in_block = MOST_THREADS_IN_BLOCK,
        .registers = REGISTERS_OF_KERNEL,
        .ptx_version = (int)emu_setting(CAPABILITY),
        .binary_version = (int)emu_setting(CAPABILITY),
    };
    return SUCCESS;
}

Status cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *stub, int block_size,
                                                              size_t shared_bytes, unsigned flags) {
    *blocks = BLOCKS_IN_MULTIPROCESSOR;
    return SUCCESS;
}

/* Launching */

Status __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t shared_bytes, Stream *stream) {
    configuration = (Configuration){.grid = grid, .block = block, .shared_bytes = shared_bytes, .stream = stream};
    return SUCCESS;
}

Status __cudaPopCallConfiguration(Dim3 *grid, Dim3 *block, size_t *shared_bytes, Stream **stream) {
    *grid = configuration.grid;
    *block = configuration.block;
    *shared_bytes = configuration.shared_bytes;
    *stream = configuration.stream;
    return SUCCESS;
}

static void run_launch(void *data) {
    const Launch *launch = data;
    launch->kernel->run(launch);
}

/* CUDA 13's */
Status __cudaLaunchKernel(Registration *registration, Dim3 grid, Dim3 block, void **arguments, size_t shared_bytes,
                          Stream *stream) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    bool is_empty = !grid.x || !grid.y || !grid.z || !block.x;
    TRY(is_empty ? INVALID_VALUE : SUCCESS);
    if (!registration->kernel) {
        registration->kernel = kernel_named(registration->mangled_name);
    }
    const Kernel *kernel = registration->kernel;
    Launch launch = {.kernel = kernel, .grid = grid, .block = block};
    for (int n = 0; n < kernel->parameter_count; n++) {
        memcpy(launch.arguments[n], arguments[n], kernel->parameters[n].size);
    }
    TRY(emu_launch(stream, kernel->name, run_launch, &launch, sizeof launch));
    return SUCCESS;
}

/* CUDA 12's */
Status cudaLaunchKernel(const void *stub, Dim3 grid, Dim3 block, void **arguments, size_t shared_bytes,
                        Stream *stream) {
    Registration *registration;
    __cudaGetKernel(&registration, stub);
    return __cudaLaunchKernel(registration, grid, block, arguments, shared_bytes, stream);
}
