"""Says in a line what limits a resident, and which setting would help, if the numbers show that.

A queue is blamed only while calls wait for busy workers, and the model or the copies only after ten runs.
"""

from collections.abc import Mapping
from typing import NamedTuple

from gpupool.protocol.stats import FUNCTIONS, ResidentStats

_FEWEST_RUNS = 10  # with fewer runs, a slow first call would decide the means
_SHORTEST_COPY = 1e-3  # seconds; a shorter copy is the fixed cost of any call, whatever it sends
_LONG_QUEUE = "the queue. Add workers with processes=, or shed load with queue_timeout=."


class Watched(NamedTuple):
    """What a pool did while it was being watched."""

    seconds: float
    workers: int
    busy_share: float  # of the workers' time
    residents: Mapping[str, ResidentStats]


def what_limits(name: str, whole_life: ResidentStats, watched: Watched) -> str | None:
    """Returns the end of the sentence "NAME is limited by ...", or None if the numbers show no limit."""
    recent = watched.residents[name]
    own = recent if recent.model_time.count >= _FEWEST_RUNS else whole_life
    copies, model = own.copy_time.mean, own.model_time.mean
    waits_longest = own.queue_time.mean > copies + model

    if recent.reload_time.count > 1 and recent.reload_time.seconds > recent.model_time.seconds:
        return "reloads, which take longer than its runs. Serve fewer models on each GPU, or raise unload_after=."

    # Queue time includes a worker's waking up, its loading and any `max_wait`. So the workers must also be busy.
    is_waiting = recent.queue_time.mean > copies + model if recent.model_time.count else recent.queued > 0
    is_queueing = is_waiting and watched.busy_share > 0.5
    others_work = sum(_work(each, watched) for other, each in watched.residents.items() if other != name)
    half_of_all_time = watched.seconds * watched.workers / 2
    if is_queueing and others_work > max(2 * _work(recent, watched), half_of_all_time):
        return "the queue, behind other work. Raise it with options(priority=), or give it a pool of its own."

    has_means = own.model_time.count >= _FEWEST_RUNS
    has_queue = is_queueing and (recent.queued > 0 or recent.queue_time.seconds > watched.seconds)
    if has_means and copies > max(model, _SHORTEST_COPY) and (has_queue or not waits_longest):
        if name == FUNCTIONS:  # which have no model, outputs or batches to tune
            return "copies of arguments and results. Send less, or load a large object once with pool.load."
        return "copies, which take longer than the model. Name only the outputs you need, or reduce them in the worker."
    if has_queue:
        return _advise_on_queue(own) if has_means and name != FUNCTIONS else _LONG_QUEUE
    if not has_means or model < own.queue_time.mean + copies:
        return None
    if name == FUNCTIONS:
        return "the time that each call takes. No setting of the pool would help."
    return "the model. Try graphs='auto', a faster provider, more threads= or a smaller model."


def _work(recent: ResidentStats, watched: Watched) -> float:
    """The seconds that workers have spent on a resident. If no run has ended, the runs under way count."""
    if recent.model_time.count:
        return recent.copy_time.seconds + recent.model_time.seconds + recent.reload_time.seconds
    return min(recent.running, watched.workers) * watched.seconds


def _advise_on_queue(own: ResidentStats) -> str:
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
