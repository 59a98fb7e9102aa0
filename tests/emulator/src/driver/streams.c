/* Streams, and when their work runs.
 *
 * - Work runs as late as CUDA allows: when somebody waits for it, on the waiting thread. So a missing wait gives a
 *   wrong answer. With CUDA_EMU_ON_TIME it also runs once its simulated time has passed.
 * - Work has a simulated start and end, which are fixed when it is queued. A wait lasts until that end.
 * - The default stream and the blocking streams wait for each other.
 * - Every capture is in the global mode: an illegal call on any thread spoils it.
 * - After a sticky error, no more work runs.
 */
#include "device.h"

#include <setjmp.h>
#include <unistd.h>

#define ALL_WORK UINT64_MAX

enum { LAST_DEFAULT_HANDLE = 2 }; /* 0, cudaStreamLegacy and cudaStreamPerThread */

static const char *engine_names[] = {[COMPUTE] = "compute", [UPLOAD] = "upload", [DOWNLOAD] = "download"};

static Stream default_stream;
static Stream *streams = &default_stream;
static uint64_t last_serial;
static double engine_ends[ENGINE_COUNT];
static jmp_buf *way_out; /* of the work that is running */

static double later(double one, double other) {
    return one > other ? one : other;
}

Stream *emu_stream(Stream *handle) {
    return (uintptr_t)handle <= LAST_DEFAULT_HANDLE ? &default_stream : handle;
}

Stream *emu_new_stream(bool is_blocking) {
    Stream *stream = calloc(1, sizeof *stream);
    stream->is_blocking = is_blocking;
    stream->next = streams;
    streams = stream;
    return stream;
}

/* The stream is not freed, as an event may still name it. */
void emu_drop_stream(Stream *stream) {
    emu_run_until(stream, ALL_WORK);
    for (Stream **link = &streams; *link; link = &(*link)->next) {
        if (*link == stream) {
            *link = stream->next;
            return;
        }
    }
}

/* Running */

/* Ends the work that is running, as a stray address does. */
void emu_go_astray(void) {
    longjmp(*way_out, 1);
}

static void run(Work *work) {
    jmp_buf here;
    way_out = &here;
    if (setjmp(here) == 0) {
        work->action(work->data);
    } else {
        fprintf(stderr, "CUDA emulator: illegal memory access in %s\n", work->name);
        emu_break_context(ILLEGAL_ADDRESS);
    }
}

void emu_run_until(Stream *stream, uint64_t serial) {
    while (stream->first && stream->first->serial <= serial) {
        Work *work = stream->first;
        stream->first = work->next;
        if (emu_sticky_error() == SUCCESS) {
            run(work);
        }
        free(work);
    }
}

/* The stream whose next work ends first, if that is by `time`. */
static Stream *first_due(double time) {
    Stream *due = NULL;
    for (Stream *each = streams; each; each = each->next) {
        if (each->first && each->first->ends <= time) {
            due = each;
            time = each->first->ends;
        }
    }
    return due;
}

static void run_work_due_by(double time) {
    if (!emu_setting(ON_TIME)) {
        return;
    }
    for (Stream *due = first_due(time); due; due = first_due(time)) {
        emu_run_until(due, due->first->serial);
    }
}

/* Runs the work of the streams that this one waits for by default. */
static void follow_others(Stream *stream) {
    for (Stream *other = streams; other; other = other->next) {
        bool is_default_after_blocking = stream == &default_stream && other->is_blocking;
        bool is_blocking_after_default = stream->is_blocking && other == &default_stream;
        if (is_default_after_blocking || is_blocking_after_default) {
            emu_run_until(other, ALL_WORK);
            stream->ends = later(stream->ends, other->ends);
        }
    }
}

/* Queueing */

/* Work that takes no time. It gets a copy of `data`, or with NULL that many bytes for the caller to fill. */
Work *emu_new_work(const char *name, Engine engine, Action *action, const void *data, size_t size) {
    Work *work = malloc(sizeof *work + size);
    *work = (Work){.name = name, .engine = engine, .action = action, .size = size};
    if (data) {
        memcpy(work->data, data, size);
    }
    return work;
}

static void append(Stream *stream, Work *work) {
    work->serial = ++last_serial;
    if (stream->first) {
        stream->last->next = work;
    } else {
        stream->first = work;
    }
    stream->last = work;
}

static void schedule(Stream *stream, Work *work) {
    double starts = later(emu_now(), stream->ends);
    if (work->engine != NO_ENGINE) {
        starts = later(starts, engine_ends[work->engine]);
        engine_ends[work->engine] = starts + work->seconds;
        emu_log("%s %.6f %.6f %s", engine_names[work->engine], starts, starts + work->seconds, work->name);
    }
    work->ends = starts + work->seconds;
    stream->ends = work->ends;
}

/* Of all the processes that look, only one can delete the file. */
static bool takes_injected_fault(void) {
    const char *path = emu_fault_path();
    return path && unlink(path) == 0;
}

static void use_stray_address(void *data) {
    emu_go_astray();
}

/* The stream, or the graph that it is capturing, takes the work over. */
Status emu_enqueue(Stream *handle, Work *work) {
    Stream *stream = emu_stream(handle);
    if (stream->is_spoilt) {
        free(work);
        return CAPTURE_SPOILT;
    }
    if (stream->capture) {
        emu_log("captured %s", work->name);
        append(stream->capture, work);
        return SUCCESS;
    }
    if (work->engine == COMPUTE && takes_injected_fault()) {
        work->action = use_stray_address;
    }
    follow_others(stream);
    schedule(stream, work);
    append(stream, work);
    run_work_due_by(emu_now());
    return SUCCESS;
}

/* Queues a kernel. */
Status emu_launch(Stream *handle, const char *name, Action *action, const void *data, size_t size) {
    Work *work = emu_new_work(name, COMPUTE, action, data, size);
    work->seconds = emu_setting(KERNEL_US) * 1e-6;
    return emu_enqueue(handle, work);
}

/* Waiting */

/* For a call that is illegal while any stream captures. It spoils each such capture. */
Status emu_refuse_in_capture(void) {
    Status status = SUCCESS;
    for (Stream *each = streams; each; each = each->next) {
        if (each->capture) {
            each->is_spoilt = true;
            status = REFUSED_IN_CAPTURE;
        }
    }
    return status;
}

Status emu_wait(Stream *stream, const char *reason) {
    emu_log("wait %s", reason);
    if (emu_refuse_in_capture() != SUCCESS) {
        return REFUSED_IN_CAPTURE;
    }
    run_work_due_by(later(emu_now(), stream->ends));
    follow_others(stream);
    emu_run_until(stream, ALL_WORK);
    emu_sleep_until(stream->ends);
    return emu_take_error();
}

Status emu_wait_for_all(const char *reason) {
    emu_log("wait %s", reason);
    if (emu_refuse_in_capture() != SUCCESS) {
        return REFUSED_IN_CAPTURE;
    }
    run_work_due_by(emu_now());
    double ends = 0;
    for (Stream *each = streams; each; each = each->next) {
        emu_run_until(each, ALL_WORK);
        ends = later(ends, each->ends);
    }
    emu_sleep_until(ends);
    return emu_take_error();
}
