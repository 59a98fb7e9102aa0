/* A stand-in for the NVIDIA driver. It computes nothing. It logs who calls cuInit, reads
 * CUDA_VISIBLE_DEVICES by CUDA's rules, and refuses a child that was forked after cuInit, as the real one does.
 *
 * STANDIN_LOG: the log. STANDIN_GPUS: how many GPUs there are. STANDIN_INIT_STATUS: what cuInit returns.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pid_t initialised_by;
static int sticky_error;

static int setting(const char *name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

static int visible(void) {
    int installed = setting("STANDIN_GPUS", 8), count = 0;
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    if (!entry) return installed;
    for (; entry && *entry; count++) {
        int is_index = *entry >= '0' && *entry <= '9' && atoi(entry) < installed;
        if (!is_index && strncmp(entry, "GPU-", 4) && strncmp(entry, "MIG-", 4)) break;
        if ((entry = strchr(entry, ','))) entry++;
    }
    return count;
}

int cuInit(unsigned flags) {
    FILE *log = fopen(getenv("STANDIN_LOG"), "a");
    fprintf(log, "%d\n", getpid());
    fclose(log);
    if (setting("STANDIN_INIT_STATUS", 0) < 0) pause();
    if (initialised_by && initialised_by != getpid()) return 3;
    initialised_by = getpid();
    return setting("STANDIN_INIT_STATUS", visible() ? 0 : 100);
}

int cuDeviceGetCount(int *count) {
    *count = visible();
    return initialised_by == getpid() ? 0 : 3;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return initialised_by != getpid() ? 3 : ordinal < visible() ? 0 : 101;
}

int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "Stand-in %s", getenv("CUDA_VISIBLE_DEVICES") ? getenv("CUDA_VISIBLE_DEVICES") : "0");
    return 0;
}

int cuDriverGetVersion(int *version) {
    *version = setting("STANDIN_VERSION", 13000);
    return 0;
}

int cuGetErrorName(int status, const char **name) {
    *name = status == 100 ? "CUDA_ERROR_NO_DEVICE" : status == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : NULL;
    return !*name;
}

int cuCtxSynchronize(void) { return initialised_by == getpid() ? sticky_error : 3; }

/* Not in the real driver: stands for a kernel that has faulted. */
void standinFault(int status) { sticky_error = status; }
