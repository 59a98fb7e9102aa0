"""The ways in which `benchmarks.gpu` runs a model, but for the HTTP servers. Each is set up in a process of its own."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

import gpupool
from benchmarks.apps.gpu_models import Feed, Model
from benchmarks.common import CORES, Floats

_DISTINCT_BYTES = 20_000_000  # of requests, after which they repeat: 133 images, or 80 MB as floats


class Work(NamedTuple):
    model: Model
    device: str
    feeds: int  # in one turn
    rows: int = 1  # in each feed
    in_turn: bool = False  # each feed waits for the answer to the last

    def distinct_feeds(self) -> list[Feed]:
        most = max(1, _DISTINCT_BYTES // len(self.model.make_requests(1)[0]) // self.rows)
        requests = self.model.make_requests(min(self.feeds, most) * self.rows)
        return [self.model.feed(requests[at : at + self.rows]) for at in range(0, len(requests), self.rows)]

    def repeated(self, distinct: Sequence[Any]) -> list[Any]:
        return list(islice(cycle(distinct), self.feeds))


class Trial(NamedTuple):
    rate: float  # rows a second
    samples: Floats  # the last values of each feed's output, which a wrong order or cut would change


Turn = Callable[[], Trial]


def _sample(output: Floats) -> Floats:
    return output.ravel()[-32:].copy()


def _timed(work: Work, run_all: Callable[[list[Feed]], Iterable[Sequence[Floats]]]) -> Turn:
    feeds = work.repeated(work.distinct_feeds())

    def take_turn() -> Trial:
        started = time.perf_counter()
        samples = [_sample(outputs[0]) for outputs in run_all(feeds)]
        return Trial(work.feeds * work.rows / (time.perf_counter() - started), np.array(samples))

    return take_turn


def _sort_and_stack(run: Callable[[Feed], list[Floats]], size: int, feeds: list[Feed]) -> list[Any]:
    """Runs single feeds in batches of like length, and returns their outputs in the order given."""
    lengths = [next(iter(feed.values())).shape[1] for feed in feeds]
    order, outputs = sorted(range(len(feeds)), key=lengths.__getitem__), {}
    for start in range(0, len(order), size):
        chosen = order[start : start + size]
        batch = {name: _stack([feeds[at][name] for at in chosen]) for name in feeds[0]}
        for at, row in zip(chosen, run(batch)[0], strict=True):
            outputs[at] = [row[: lengths[at]] if row.ndim > 1 else row]
    return [outputs[at] for at in range(len(feeds))]


def _stack(arrays: list[Any]) -> Any:
    """Pads them to the last, which is the longest."""
    if arrays[0].shape == arrays[-1].shape:
        return np.concatenate(arrays)
    stacked = np.zeros((len(arrays), *arrays[-1].shape[1:]), arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[: array.shape[1]] = array[0]
    return stacked


@contextmanager
def plain_loop(work: Work, search: str | None, batch: int | None) -> Iterator[Turn]:
    run = partial(work.model.plain_session(work.device, search, CORES).run, None)
    yield _timed(work, partial(_sort_and_stack, run, batch) if batch else partial(map, run))


@contextmanager
def in_pool(work: Work, graphs: bool | str, batch: int | None) -> Iterator[Turn]:
    with gpupool.Pool(1, devices=work.device) as pool:
        session = work.model.pooled_session(pool, graphs, batch)
        yield _timed(work, partial(map, partial(session.run, None)) if work.in_turn else session.map)


@contextmanager
def without_copies(work: Work, search: str | None) -> Iterator[Turn]:
    """The inputs are on the device before the clock starts, and the outputs stay there until it has stopped."""
    from onnxruntime import OrtValue

    session = work.model.plain_session(work.device, search, CORES)
    feeds = work.distinct_feeds()
    uploaded = [{name: OrtValue.ortvalue_from_numpy(each, work.device) for name, each in f.items()} for f in feeds]
    bindings = [session.io_binding() for _ in feeds]
    for binding, feed in zip(bindings, uploaded, strict=True):
        for name, value in feed.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_output(session.get_outputs()[0].name, work.device)

    def take_turn() -> Trial:
        started = time.perf_counter()
        for binding in work.repeated(bindings):
            session.run_with_iobinding(binding)
        rate = work.feeds * work.rows / (time.perf_counter() - started)
        return Trial(rate, np.array(work.repeated([_sample(each.copy_outputs_to_cpu()[0]) for each in bindings])))

    yield take_turn


def reply_singly(model: Model, device: str, requests: Sequence[bytes]) -> list[bytes]:
    session = model.plain_session(device)
    feeds = (model.feed([request]) for request in requests)
    return [model.replies(feed, session.run(None, feed)[0])[0] for feed in feeds]
