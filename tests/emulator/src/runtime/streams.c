/* libcudart's streams and events. Asking whether work is done runs it, if its simulated time has passed. */
#include "runtime.h"

enum { NON_BLOCKING = 1 }; /* cudaStreamNonBlocking */

/* A place in a stream. */
typedef struct {
    Stream *stream; /* NULL until it is recorded */
    uint64_t serial;
    double ends;
} Event;

typedef struct {
    void (*function)(void *argument);
    void *argument;
} HostCall;

Status cudaStreamCreateWithFlags(Stream **stream, unsigned flags) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    *stream = emu_new_stream(!(flags & NON_BLOCKING));
    return SUCCESS;
}

Status cudaStreamCreate(Stream **stream) {
    return cudaStreamCreateWithFlags(stream, 0);
}

Status cudaStreamDestroy(Stream *stream) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    emu_drop_stream(stream);
    return SUCCESS;
}

Status cudaStreamSynchronize(Stream *handle) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    TRY(emu_wait(emu_stream(handle), handle ? "stream" : "default-stream"));
    return SUCCESS;
}

Status cudaStreamQuery(Stream *handle) {
    return emu_stream(handle)->ends > emu_now() ? NOT_READY : cudaStreamSynchronize(handle);
}

static void run_host_call(void *data) {
    const HostCall *call = data;
    call->function(call->argument);
}

Status cudaLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    HostCall call = {.function = function, .argument = argument};
    TRY(emu_enqueue(stream, emu_new_work("callback", NO_ENGINE, run_host_call, &call, sizeof call)));
    return SUCCESS;
}

/* Events */

static void run_until_event(void *data) {
    const Event *event = data;
    if (event->stream) {
        emu_run_until(event->stream, event->serial);
    }
}

static bool is_in_capture(const Event *event) {
    return event->stream && event->stream->capture;
}

Status cudaEventCreateWithFlags(Event **event, unsigned flags) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    *event = calloc(1, sizeof **event);
    return SUCCESS;
}

Status cudaEventCreate(Event **event) {
    return cudaEventCreateWithFlags(event, 0);
}

Status cudaEventDestroy(Event *event) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    free(event);
    return SUCCESS;
}

Status cudaEventRecord(Event *event, Stream *handle) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    Stream *stream = emu_stream(handle);
    *event = (Event){.stream = stream, .serial = stream->first ? stream->last->serial : 0, .ends = stream->ends};
    return SUCCESS;
}

Status cudaEventQuery(Event *event) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    if (event->ends > emu_now()) {
        return NOT_READY;
    }
    run_until_event(event);
    return emu_sticky_error();
}

Status cudaEventSynchronize(Event *event) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    emu_log("wait event");
    if (is_in_capture(event)) {
        TRY(emu_refuse_in_capture());
    }
    run_until_event(event);
    emu_sleep_until(event->ends);
    TRY(emu_take_error());
    return SUCCESS;
}

Status cudaStreamWaitEvent(Stream *handle, Event *event, unsigned flags) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    Stream *stream = emu_stream(handle);
    if (stream == event->stream) {
        return SUCCESS;
    }
    if (stream->capture || is_in_capture(event)) {
        emu_die("a capture of several streams is not emulated");
    }
    if (event->ends > stream->ends) {
        stream->ends = event->ends;
    }
    TRY(emu_enqueue(stream, emu_new_work("wait", NO_ENGINE, run_until_event, event, sizeof *event)));
    return SUCCESS;
}
