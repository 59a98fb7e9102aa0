/* A stand-in for the NVIDIA driver. It computes nothing. It logs who calls cuInit, reads
 * CUDA_VISIBLE_DEVICES by CUDA's rules, and refuses a child that was forked after cuInit, as the real one does.
 * It also hands out "page-locked" memory, and logs each misuse of it that a real driver might let pass.
 *
 * STANDIN_LOG: the log. Misuses go to a file of that name with ".misuse" added.
 * STANDIN_GPUS: how many GPUs there are. STANDIN_INIT_STATUS: what cuInit returns.
 * STANDIN_VERSION: the CUDA version. STANDIN_CAPABILITY: the compute capability, as in 86.
 * STANDIN_LOCKABLE: how many bytes can be page-locked.
 */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_CONTEXT = 201 };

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
        if (!strncmp(entry, "MIG-", 4) && setting("STANDIN_VERSION", 13000) < 12080) return 1; /* one slice at most */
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

/* Its last byte is the GPU's index among all that are installed. */
int cuDeviceGetUuid(char uuid[16], int device) {
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    for (int skipped = 0; entry && skipped < device; skipped++) entry = strchr(entry, ',') + 1;
    memset(uuid, 0, 16);
    uuid[15] = entry ? atoi(entry) : device;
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

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    int capability = setting("STANDIN_CAPABILITY", 90);
    *value = attribute == 75 ? capability / 10 : capability % 10;
    return initialised_by != getpid() ? NOT_INITIALIZED : attribute == 75 || attribute == 76 ? 0 : INVALID_VALUE;
}

/* Contexts. There is only the primary one, and each thread has a stack of it. */

static int retained, passing_error;
static __thread int depth;

int cuDevicePrimaryCtxRetain(void **context, int device) {
    if (initialised_by != getpid()) return NOT_INITIALIZED;
    *context = &retained;
    retained = 1;
    return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = retained;
    return initialised_by == getpid() ? 0 : NOT_INITIALIZED;
}

int cuCtxGetCurrent(void **context) {
    *context = depth ? &retained : NULL;
    return initialised_by == getpid() ? 0 : NOT_INITIALIZED;
}

int cuCtxPushCurrent_v2(void *context) {
    if (initialised_by != getpid()) return NOT_INITIALIZED;
    if (context != &retained) return INVALID_CONTEXT;
    depth++;
    return 0;
}

int cuCtxPopCurrent_v2(void **context) {
    if (!depth) return INVALID_CONTEXT;
    *context = &retained;
    depth--;
    return 0;
}

int cuCtxSynchronize(void) {
    if (initialised_by != getpid()) return NOT_INITIALIZED;
    if (!depth) return INVALID_CONTEXT;
    int status = sticky_error ? sticky_error : passing_error;
    passing_error = 0;
    return status;
}

/* Page-locked memory */

enum { MOST = 4096 };
struct range {
    char *start;
    size_t size;
    int is_written;
    uint64_t digest;
};
static struct range blocks[MOST], uses[MOST];
static int block_count, use_count, is_running;
static size_t locked_bytes;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static int misuse(const char *what, int status) {
    char path[4096];
    snprintf(path, sizeof path, "%s.misuse", getenv("STANDIN_LOG"));
    FILE *log = fopen(path, "a");
    fprintf(log, "%s\n", what);
    fclose(log);
    return status;
}

static int overlap(struct range a, struct range b) { return a.start < b.start + b.size && b.start < a.start + a.size; }

/* Of the first page and of a byte in each other. That is quick, and whoever reuses a block writes to its start. */
static uint64_t digest(struct range range) {
    uint64_t sum = 0;
    for (size_t at = 0; at < range.size; at += at < 4096 ? 1 : 4099) sum = sum * 1099511628211u + range.start[at];
    return sum;
}

static int check_call(void) {
    if (initialised_by != getpid()) return NOT_INITIALIZED;
    if (!depth) return misuse("no-current-context", INVALID_CONTEXT);
    if (is_running) misuse("driver-call-during-a-run", 0);
    return sticky_error;
}

int cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    pthread_mutex_lock(&mutex);
    int status = check_call();
    if (!status && (!size || size >> 40)) status = misuse("bad-size", INVALID_VALUE);
    if (!status && (block_count == MOST || locked_bytes + size > (size_t)setting("STANDIN_LOCKABLE", INT32_MAX)))
        status = OUT_OF_MEMORY;
    if (!status) {
        *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
        blocks[block_count++] = (struct range){*address, size};
        locked_bytes += size;
    }
    pthread_mutex_unlock(&mutex);
    return status;
}

int cuMemFreeHost(void *address) {
    pthread_mutex_lock(&mutex);
    int status = check_call(), at = 0;
    while (at < block_count && blocks[at].start != address) at++;
    if (!status && at == block_count) status = misuse("free-of-no-block", INVALID_VALUE);
    for (int use = 0; !status && use < use_count; use++)
        if (overlap(uses[use], blocks[at])) status = misuse("free-of-a-block-in-use", INVALID_VALUE);
    if (!status) {
        /* The addresses stay reserved, so that any later use of them crashes. */
        mmap(address, blocks[at].size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0);
        locked_bytes -= blocks[at].size;
        blocks[at] = blocks[--block_count];
    }
    pthread_mutex_unlock(&mutex);
    return status;
}

/* The rest is not in the real driver. */

/* Stands for a kernel that has faulted. */
void standinFault(int status) { sticky_error = status; }

/* Stands for an error that is reported once, and leaves the context usable. */
void standinStumble(int status) { passing_error = status; }

size_t standinLockedBytes(void) { return locked_bytes; }

void standinBeginRun(void) {
    pthread_mutex_lock(&mutex);
    if (is_running++) misuse("two-runs-at-once", 0);
    pthread_mutex_unlock(&mutex);
}

/* The run reads these bytes, or has written them, and nothing else may change them until it ends.
 * Returns whether they are page-locked. */
int standinUse(char *start, size_t size, int is_written) {
    struct range range = {start, size, is_written};
    int is_locked = 0;
    pthread_mutex_lock(&mutex);
    for (int at = 0; at < block_count; at++) {
        if (!overlap(range, blocks[at])) continue;
        is_locked = start >= blocks[at].start && start + size <= blocks[at].start + blocks[at].size;
        if (!is_locked) misuse("past-the-end-of-a-block", 0);
    }
    for (int at = 0; at < use_count; at++)
        if (overlap(range, uses[at]) && (is_written || uses[at].is_written)) misuse("one-buffer-for-two-uses", 0);
    range.digest = digest(range);
    if (use_count < MOST) uses[use_count++] = range;
    pthread_mutex_unlock(&mutex);
    return is_locked;
}

void standinEndRun(void) {
    pthread_mutex_lock(&mutex);
    for (; use_count; use_count--)
        if (digest(uses[use_count - 1]) != uses[use_count - 1].digest) misuse("changed-during-a-run", 0);
    is_running--;
    pthread_mutex_unlock(&mutex);
}

/* Not in the real driver: waits for a run that ends at `end` on the monotonic clock. The real one spins all the
 * while. This spins only for the last moment, as a sleeper wakes late, and leaves the core to others until then. */
void standinWaitUntil(double end) {
    double nearly = end - 300e-6;
    struct timespec now = {(time_t)nearly, (long)((nearly - (time_t)nearly) * 1e9)};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &now, NULL);
    do clock_gettime(CLOCK_MONOTONIC, &now);
    while (now.tv_sec + now.tv_nsec / 1e9 < end);
}
