/* The log of events. A line is one appending write, so the lines of several processes never mix. */
#include "device.h"

#include <fcntl.h>
#include <stdarg.h>
#include <unistd.h>

enum { LONGEST_EVENT = 200 };

static int log_file = -1;

void emu_open_log(void) {
    const char *path = emu_log_path();
    if (path) {
        log_file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    }
}

void emu_log(const char *format, ...) {
    if (log_file < 0) {
        return;
    }
    char event[LONGEST_EVENT];
    va_list values;
    va_start(values, format);
    vsnprintf(event, sizeof event, format, values);
    va_end(values);
    dprintf(log_file, "%.6f %d %d %s\n", emu_now(), getpid(), gettid(), event);
}
