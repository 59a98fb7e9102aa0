"""Says in a line what limits a resident, and which setting would help."""

from collections.abc import Mapping

from gpupool.protocol.stats import FUNCTIONS, ResidentStats

_LONG_QUEUE = "the queue. Add workers with processes=, or shed load with queue_timeout=."


def what_limits(name: str, residents: Mapping[str, ResidentStats]) -> str | None:
    """The end of the sentence "NAME is limited by ...", or None if that resident has had no calls.

    Calls count as queueing when they wait for longer than they are served.
    """
    own = residents[name]
    if not own.model_time.count:
        return "the queue: no call has reached a worker. Add workers with processes=." if own.queued else None
    copies, model = own.copy_time.seconds, own.model_time.seconds
    is_queueing = own.queue_time.mean > own.copy_time.mean + own.model_time.mean
    all_work = sum(each.copy_time.seconds + each.model_time.seconds for each in residents.values())
    if is_queueing and copies + model < all_work / 3:
        return "the queue, behind other work. Raise it with options(priority=), or give it a pool of its own."
    if name == FUNCTIONS:  # which have no model, outputs or batches to tune
        if is_queueing:
            return _LONG_QUEUE
        if copies > model:
            return "copies of arguments and results. Send less, or load a large object once with pool.load."
        return "the time that each call takes. No setting of the pool would help."
    if copies > model:
        return "copies, which take longer than the model. Name only the outputs you need, or reduce them in the worker."
    if not is_queueing:
        return "the model. Try graphs='auto', a faster provider, more threads= or a smaller model."
    if own.max_batch is None:
        return "small batches: calls run singly while others wait. Give it batching=Batching(), or use @batched."
    if own.mean_rows < own.max_batch / 4:
        return (
            f"small batches, of {own.mean_rows:.1f} rows where {own.max_batch} fit. Let lengths merge with pad=, or "
            "raise max_wait=. Beside live calls, bulk batches are short on purpose."
        )
    if own.mean_rows > 0.8 * own.max_batch:
        return "the queue, and its batches are full. Raise max_batch=, or add workers with processes=."
    return _LONG_QUEUE
