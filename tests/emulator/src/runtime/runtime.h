/* What the entry points of libcudart share. */
#pragma once

#include "device.h"

/* Logs a failure, and keeps it for cudaGetLastError. */
Status runtime_failure(Status status, const char *entry_point);

/* Returns from the entry point if a call fails. */
#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        Status status = (call);                                                                                        \
        if (status != SUCCESS) {                                                                                       \
            return runtime_failure(status, __func__);                                                                  \
        }                                                                                                              \
    } while (false)
