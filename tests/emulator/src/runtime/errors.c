/* libcudart's errors. Each thread has a last one. */
#include "runtime.h"

static const char UNKNOWN[] = "unrecognized error code";

static __thread Status last_error;

Status runtime_failure(Status status, const char *entry_point) {
    emu_log("error %d %s", status, entry_point);
    last_error = status;
    return status;
}

Status cudaGetLastError(void) {
    Status status = last_error;
    last_error = SUCCESS;
    return status;
}

Status cudaPeekAtLastError(void) {
    return last_error;
}

const char *cudaGetErrorName(Status status) {
    const ErrorText *text = emu_error_text(status);
    return text ? text->runtime_name : UNKNOWN;
}

const char *cudaGetErrorString(Status status) {
    const ErrorText *text = emu_error_text(status);
    return text ? text->description : UNKNOWN;
}
