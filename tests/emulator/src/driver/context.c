/* A process's initialisation of CUDA, its context, and the errors that a context can hold.
 *
 * - A child that was forked after the initialisation gets error 3 from every call, and cannot initialise again.
 * - The runtime initialises CUDA and makes a context current by itself. The driver's API does neither.
 * - A sticky error lasts as long as the process. A passing one is reported by one wait.
 */
#include "device.h"

#include <pthread.h>
#include <unistd.h>

enum { NEVER_ANSWER = -1 }; /* as CUDA_EMU_INIT_STATUS */

__thread Context emu_current_context;
__thread int emu_runtime_device;

static bool has_started;
static bool is_forked;
static bool has_context;
static Status outcome_of_start;
static Status sticky_error;
static Status passing_error;

static void after_fork(void) {
    is_forked = true;
    emu_reset_lock();
}

static Status start(void) {
    pthread_atfork(NULL, NULL, after_fork);
    emu_open_log();
    emu_find_gpus();
    emu_reserve_addresses();
    emu_log("init gpus=%d", emu_device_count());
    int wanted = (int)emu_setting(INIT_STATUS);
    while (wanted == NEVER_ANSWER) {
        pause();
    }
    if (wanted != SUCCESS) {
        return wanted;
    }
    return emu_device_count() ? SUCCESS : NO_DEVICE;
}

Status emu_initialise(void) {
    if (!has_started) {
        has_started = true;
        outcome_of_start = start();
    }
    return is_forked ? NOT_INITIALIZED : outcome_of_start;
}

Status emu_check_initialised(void) {
    return has_started && outcome_of_start == SUCCESS && !is_forked ? SUCCESS : NOT_INITIALIZED;
}

Status emu_check_device(int device) {
    if (emu_check_initialised() != SUCCESS) {
        return NOT_INITIALIZED;
    }
    return device >= 0 && device < emu_device_count() ? SUCCESS : INVALID_DEVICE;
}

/* What a call of the runtime or of cuBLAS does before it uses the device. */
Status emu_enter_runtime(void) {
    Status status = emu_initialise();
    if (status != SUCCESS) {
        return status;
    }
    if (emu_current_context == NO_CONTEXT) {
        emu_current_context = emu_retain_context(emu_runtime_device);
    }
    return sticky_error;
}

Context emu_retain_context(int device) {
    has_context = true;
    return device + 1;
}

bool emu_has_context(void) {
    return has_context;
}

Status emu_sticky_error(void) {
    return sticky_error;
}

/* What a wait reports. */
Status emu_take_error(void) {
    Status status = sticky_error != SUCCESS ? sticky_error : passing_error;
    passing_error = SUCCESS;
    return status;
}

/* Tests call these two through ctypes. */

void emu_break_context(Status status) {
    sticky_error = status;
}

void emu_fail_next_wait(Status status) {
    passing_error = status;
}
