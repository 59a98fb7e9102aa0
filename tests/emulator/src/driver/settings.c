/* The environment variables that README.md describes. Each is read when it is used, so a process can change one. */
#include "device.h"

static const struct {
    const char *variable;
    double otherwise;
} settings[] = {
    [GPUS] = {"CUDA_EMU_GPUS", 1},
    [MIB] = {"CUDA_EMU_MIB", 4096},
    [LOCKED_MIB] = {"CUDA_EMU_LOCKED_MIB", 4096},
    [KERNEL_US] = {"CUDA_EMU_KERNEL_US", 0},
    [GB_PER_S] = {"CUDA_EMU_GB_PER_S", 0},
    [ON_TIME] = {"CUDA_EMU_ON_TIME", 0},
    [INIT_STATUS] = {"CUDA_EMU_INIT_STATUS", SUCCESS},
    [VERSION] = {"CUDA_EMU_VERSION", 13000},
    [CAPABILITY] = {"CUDA_EMU_CAPABILITY", 86},
    [COMPUTE_MODE] = {"CUDA_EMU_COMPUTE_MODE", 0},
};

double emu_setting(Setting setting) {
    const char *text = getenv(settings[setting].variable);
    return text ? atof(text) : settings[setting].otherwise;
}

const char *emu_log_path(void) {
    return getenv("CUDA_EMU_LOG");
}

const char *emu_fault_path(void) {
    return getenv("CUDA_EMU_FAULT_FILE");
}
