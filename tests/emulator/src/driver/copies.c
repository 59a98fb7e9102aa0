/* Copies, by the rules that CUDA's manual gives under "API synchronization behavior".
 *
 * - Pageable memory is read or written before the call returns, though an upload from it may land later.
 * - Page-locked memory is touched only when the work runs.
 * - A captured copy keeps its addresses, even a pageable one, and uses them at each replay.
 */
#include "device.h"

enum { LARGEST_INLINE_UPLOAD = 64 << 10 }; /* a larger one from pageable memory holds its caller up */

/* How fast a copy is beside CUDA_EMU_GB_PER_S, by the kind of its end that is not the device. */
static const double speeds[] = {[PAGEABLE] = 0.5, [PAGE_LOCKED] = 1, [DEVICE] = 20};

typedef struct {
    char *to;
    const char *from;
    size_t size;
    Memory target;
    Memory source;
    bool has_snapshot;
    char snapshot[]; /* of pageable memory, as it was at the call */
} Copy;

static void run_copy(void *data) {
    const Copy *copy = data;
    const char *from = copy->from;
    if (copy->has_snapshot) {
        from = copy->snapshot;
    } else if (copy->source != PAGEABLE) {
        from = emu_reach(copy->from, copy->size);
    }
    char *to = copy->target == PAGEABLE ? copy->to : emu_reach(copy->to, copy->size);
    memmove(to, from, copy->size);
}

static Memory host_end(const Copy *copy) {
    return copy->source == DEVICE ? copy->target : copy->source;
}

static Work *work_for(const Copy *copy) {
    Memory host = host_end(copy);
    Engine engine = UPLOAD;
    if (copy->source == DEVICE) {
        engine = copy->target == DEVICE ? COMPUTE : DOWNLOAD;
    }
    size_t snapshot_size = copy->has_snapshot ? copy->size : 0;
    Work *work = emu_new_work(emu_memory_name(host), engine, run_copy, NULL, sizeof *copy + snapshot_size);
    Copy *queued = (Copy *)work->data;
    *queued = *copy;
    memcpy(queued->snapshot, copy->from, snapshot_size);
    double bytes_a_second = emu_setting(GB_PER_S) * 1e9 * speeds[host];
    work->seconds = bytes_a_second ? copy->size / bytes_a_second : 0;
    return work;
}

Status emu_copy(void *to, const void *from, size_t size, Stream *handle, bool is_async) {
    if (size == 0) {
        return SUCCESS;
    }
    if (!to || !from) {
        return INVALID_VALUE;
    }
    Stream *stream = emu_stream(handle);
    Copy copy = {.to = to, .from = from, .size = size, .target = emu_kind_of(to), .source = emu_kind_of(from)};
    copy.has_snapshot = copy.source == PAGEABLE && !stream->capture;
    const char *manner = is_async ? "async" : "sync";
    emu_log("copy %s %s %zu %s", emu_memory_name(copy.source), emu_memory_name(copy.target), size, manner);
    Status status = emu_enqueue(stream, work_for(&copy));
    if (status != SUCCESS || stream->capture) {
        return status;
    }
    if (copy.target == PAGEABLE || (!is_async && host_end(&copy) == PAGE_LOCKED)) {
        return emu_wait(stream, "in-copy");
    }
    if (copy.has_snapshot && size > LARGEST_INLINE_UPLOAD) {
        emu_sleep_until(stream->ends);
    }
    return SUCCESS;
}
