/* libcudart's graphs.
 *
 * - A graph is the work that a stream was given in a capture, with the arguments and addresses that it had then.
 * - A graph is its own executable, and is never freed.
 */
#include "runtime.h"

typedef enum { NOT_CAPTURING, CAPTURING, SPOILT } CaptureStatus; /* numbered as cudaStreamCaptureStatus */

Status cudaStreamBeginCapture(Stream *stream, int mode) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    emu_log("begin-capture mode=%d", mode);
    TRY(stream ? SUCCESS : REFUSED_IN_CAPTURE);
    TRY(stream->capture ? ILLEGAL_STATE : SUCCESS);
    stream->capture = calloc(1, sizeof *stream->capture);
    return SUCCESS;
}

Status cudaStreamEndCapture(Stream *stream, Stream **graph) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    emu_log("end-capture");
    Stream *captured = stream->capture;
    bool is_spoilt = stream->is_spoilt;
    stream->capture = NULL;
    stream->is_spoilt = false;
    *graph = is_spoilt ? NULL : captured;
    TRY(captured ? SUCCESS : ILLEGAL_STATE);
    TRY(is_spoilt ? CAPTURE_SPOILT : SUCCESS);
    return SUCCESS;
}

Status cudaStreamIsCapturing(Stream *handle, CaptureStatus *capture_status) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    const Stream *stream = emu_stream(handle);
    if (stream->is_spoilt) {
        *capture_status = SPOILT;
    } else {
        *capture_status = stream->capture ? CAPTURING : NOT_CAPTURING;
    }
    return SUCCESS;
}

Status cudaGraphInstantiate(Stream **executable, Stream *graph, uint64_t flags) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    *executable = graph;
    return SUCCESS;
}

Status cudaGraphLaunch(Stream *graph, Stream *stream) {
    LOCK_UNTIL_RETURN;
    TRY(emu_enter_runtime());
    emu_log("launch-graph");
    for (const Work *captured = graph->first; captured; captured = captured->next) {
        Work *work = emu_new_work(captured->name, captured->engine, captured->action, captured->data, captured->size);
        work->seconds = captured->seconds;
        TRY(emu_enqueue(stream, work));
    }
    return SUCCESS;
}

Status cudaGraphDestroy(Stream *graph) {
    return SUCCESS;
}

Status cudaGraphExecDestroy(Stream *executable) {
    return SUCCESS;
}
