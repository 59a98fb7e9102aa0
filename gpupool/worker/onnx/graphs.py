"""Captures a session's runs as graphs, and replays those that are shown to be right.

Each combination of input shapes and output names has its own graph. It is captured once it recurs (see `SIGHTINGS`),
or at once in a warm-up. These run plainly: calls with run options, calls that override an initializer, and calls from
another thread than the one that built the session.

A graph replays on the buffers that it was captured with, and ignores any others in silence. So each graph gets buffers
of its own, and inputs are copied into them. A graph may also point at scratch memory that a run of another shape frees.
So a graph answers calls only once its replay has matched a plain run on new data: if every call has the same input, it
never does. It is checked again after the first run of another shape, and after any run with an input that is larger
than ever before, in all or on one axis. A shape whose check fails runs plainly from then on.

A replay repeats only the device's work. Whatever the host read or computed during the capture is frozen into the graph,
and a check can miss that by luck. So a run is captured only if all that the host sees follows from the inputs' shapes.
"""

import math
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool import context
from gpupool.model.structure import RAGGED, RANDOM, STANDARD_DOMAINS
from gpupool.protocol.journal import CaptureNote
from gpupool.worker.health import broke_device, is_out_of_memory
from gpupool.worker.onnx.binding import has_numbers, shape_key
from gpupool.worker.onnx.comparing import difference
from gpupool.worker.onnx.options import GRAPH_ID
from gpupool.worker.onnx.providers import device_of
from gpupool.worker.onnx.staging import Staging

# CUDA cannot free a graph, so these bound all that a session has ever captured. Further shapes run plainly.
MOST_GRAPHS = 64
MOST_BYTES = 512 << 20  # of their inputs and outputs
# A shape recurs if it has been seen this often among the latest runs that had no graph.
SIGHTINGS, LATEST_RUNS = 3, 128
TIMINGS = 3  # of a plain run and of a replay, before graphs="auto" chooses the faster
_RUNS_TO_CAPTURE = 3  # providers first make plain runs, to settle their allocations
# While calls repeat their data, a check can show nothing. After a few such calls, a check is tried only now and then.
_EAGER_CHECKS, _CHECK_EVERY = 4, 16

_STANDARD_DOMAINS = *STANDARD_DOMAINS, "com.ms.internal.nhwc"  # which has standard operators in another layout
# The host reads these operators' values to size their outputs, or draws their random numbers' seeds.
_STANDARD_ON_HOST = {*RAGGED, *RANDOM, "Dropout"}
# Any other operator may do anything, except for these, into which ONNX Runtime's tools fuse standard ones.
_FUSED_DOMAIN = "com.microsoft"
_FUSED_ON_DEVICE = {
    *("Attention", "MultiHeadAttention", "RotaryEmbedding", "BiasSoftmax"),
    *("EmbedLayerNormalization", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
    *("GroupNorm", "SkipGroupNorm", "FusedConv", "NhwcConv", "FusedMatMul", "MatMulNBits"),
    *("Gelu", "FastGelu", "QuickGelu", "BiasGelu", "BiasSplitGelu", "BiasAdd"),
}

RunPlainly = Callable[[], list[Any]]


@dataclass
class _Graph:
    """The captured run of one set of shapes."""

    binding: Any  # an IOBinding of the buffers below
    inputs: dict[str, Any]  # its buffers on the device
    outputs: list[Any]
    forms: list[tuple[tuple[int, ...], np.dtype[Any]]]  # the outputs' shapes and dtypes
    run_options: Any  # which name this graph to ONNX Runtime
    is_trusted: bool = False  # it may answer calls
    is_undisturbed: bool = True  # no other shape has run since its capture
    repeats: int = 0  # calls in a row that had no new data to check the graph on
    timings: list[tuple[float, float]] = field(default_factory=list)  # seconds for a plain run and for a replay


def warn_that_capture_is_off(reason: str) -> None:
    context.warn(f"graph capture is off, as {reason}")


class CapturedGraphs:
    """One session's graphs. With `only_if_faster`, a graph is kept only if its replay beats a plain run."""

    def __init__(self, ort: Any, session: Any, only_if_faster: bool) -> None:
        self._ort = ort
        self._session = session
        self._device = device_of(session.get_providers())
        # The session does not tell where it reads these, so a run that overrides one is never captured.
        self._initializers = {arg.name for arg in session.get_overridable_initializers()}
        self._only_if_faster = only_if_faster
        # This tells the pool if a capture kills this worker.
        self._note = context.worker and CaptureNote(context.worker.setup.capture_note_fd)
        self._thread = threading.current_thread()  # a CUDA graph belongs to the thread that captured it
        self._graphs: dict[Hashable, _Graph | None] = {}  # None for one that was wrong or slow
        self._bytes = 0  # of all graphs' inputs and outputs
        self._latest: deque[Hashable] = deque(maxlen=LATEST_RUNS)  # the keys of the latest runs that had no graph
        self._largest: dict[tuple[str, int], int] = {}  # by input: its size, and then each axis's
        self._is_on = True
        self.replays = 0  # that have answered a call
        if reason := _why_it_would_freeze(session):
            self.stop(reason)

    def stop(self, reason: str) -> None:
        """Turns graphs off for this session, and frees their buffers."""
        if self._is_on:
            self._is_on = False
            self._graphs.clear()
            warn_that_capture_is_off(reason)

    def give_up_memory(self) -> bool:
        """Stops if any graph holds buffers, as a run needs that memory. Returns whether any did."""
        has_buffers = any(self._graphs.values())
        if has_buffers:
            self.stop("a run found no memory beside the graphs' buffers")
        return has_buffers

    def run(
        self,
        names: Sequence[str],
        feed: dict[str, Any],
        run_plainly: RunPlainly,
        staging: Staging | None = None,
        capture_now: bool = False,
    ) -> list[Any]:
        """Answers by a replay if there is a trusted graph, and otherwise by `run_plainly`."""
        may_use_graph = self._is_on and threading.current_thread() is self._thread
        if may_use_graph and not self._initializers.isdisjoint(feed):
            may_use_graph = False
            context.warn("graph capture is off for runs that override an initializer, which the host may read")
        key = shape_key(names, feed) if may_use_graph else None
        self.note_run(feed, key)
        graph = self._graphs.get(key)
        if graph is not None and graph.is_trusted:
            self.replays += 1
            return self._replay(graph, feed, staging)
        start = time.perf_counter()
        expected = run_plainly()
        seconds = time.perf_counter() - start
        if graph is not None and self._may_try():
            with self._trying(run_plainly):
                self._check(key, graph, feed, staging, expected, seconds)
        elif key is not None and key not in self._graphs:
            self._latest.append(key)
            recurs = self._latest.count(key) >= SIGHTINGS
            is_wanted = (recurs or capture_now) and all(map(has_numbers, expected))
            if is_wanted and self._may_try() and self._reserve([*feed.values(), *expected]):
                with self._trying(run_plainly):
                    self._graphs[key] = self._capture(names, feed, expected)
        return expected

    def note_run(self, feed: Mapping[str, Any], key: Hashable | None = None) -> None:
        """Withdraws trust from the graphs that this run may spoil. Every run of the session comes here first."""
        if not self._is_on:
            return
        has_grown = False
        if key not in self._graphs:
            for name, value in feed.items():
                shape = getattr(value, "shape", ())
                shape = shape() if callable(shape) else shape  # an OrtValue's is a method
                for axis, size in enumerate([math.prod(shape), *shape]):
                    if size > self._largest.get((name, axis), 0):
                        self._largest[name, axis], has_grown = size, True
        own = self._graphs.get(key)
        for graph in self._graphs.values():
            if graph is not None and graph is not own and (has_grown or graph.is_undisturbed):
                graph.is_trusted = graph.is_undisturbed = False

    def note_failure(self) -> None:
        """Forgets the largest sizes. A failed run may not have grown the scratch memory, so a later one still can."""
        self._largest.clear()

    def _reserve(self, arrays: list[NDArray[Any]]) -> bool:
        """Counts a new graph's inputs and outputs towards the limits, or returns False if they would pass one."""
        total = self._bytes + sum(array.nbytes for array in arrays)
        if len(self._graphs) >= MOST_GRAPHS or total > MOST_BYTES:
            context.warn(
                f"graph capture is off for some shapes, as a session keeps at most {MOST_GRAPHS} graphs, with "
                f"{MOST_BYTES >> 20} MiB of inputs and outputs"
            )
            return False
        self._bytes = total
        return True

    def _may_try(self) -> bool:
        if self._note and self._note.are_forbidden():
            self.stop("one of this pool's workers died while it captured or checked a graph")
        return self._is_on

    @contextmanager
    def _trying(self, run_plainly: RunPlainly) -> Iterator[None]:
        """Guards a capture or a check. After a failure the session goes on without graphs, or else the worker ends.

        If the worker ends or crashes in this block, the pool forbids captures, and runs the call or the load again.
        """
        with self._note.capturing() if self._note else nullcontext():
            try:
                yield
            except Exception as error:
                self.stop(f"it failed: {error}")
                if broke_device(error) or not _still_works(run_plainly):
                    traceback.print_exc()
                    os._exit(1)

    def _capture(self, names: Sequence[str], feed: dict[str, Any], expected: list[Any]) -> _Graph:
        binding = self._session.io_binding()
        inputs = {name: self._buffer_with(np.asarray(array, order="C")) for name, array in feed.items()}
        outputs = [self._buffer_with(np.zeros(array.shape, array.dtype)) for array in expected]
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        for name, value in zip(names, outputs, strict=True):
            binding.bind_ortvalue_output(name, value)
        run_options = self._ort.RunOptions()
        run_options.add_run_config_entry(GRAPH_ID, str(len(self._graphs) + 1))
        for _ in range(_RUNS_TO_CAPTURE):
            self._session.run_with_iobinding(binding, run_options)
        return _Graph(binding, inputs, outputs, [(array.shape, array.dtype) for array in expected], run_options)

    def _buffer_with(self, array: NDArray[Any]) -> Any:
        """A copy of the array on the device, for a graph's input or output.

        ONNX Runtime's shared CUDA allocator never gives memory back, so the buffer comes from the session's own. It may
        then lie in an earlier graph's scratch memory. That is harmless: a replay has the device to itself from filling
        its inputs to reading its outputs, and needs nothing in them before or after.
        """
        if self._device != "cuda":
            return self._ort.OrtValue.ortvalue_from_numpy(array, self._device)
        buffer = self._session.create_ortvalue_from_shape_and_type(array.shape, array.dtype, "cuda")
        buffer.update_inplace(array)
        return buffer

    def _check(
        self,
        key: Hashable,
        graph: _Graph,
        feed: dict[str, Any],
        staging: Staging | None,
        expected: list[Any],
        plain_seconds: float,
    ) -> None:
        """Compares a replay with a plain run's outputs, and then trusts the graph, drops it, or waits for more."""
        graph.repeats += 1
        if graph.repeats > _EAGER_CHECKS and graph.repeats % _CHECK_EVERY:
            return
        if not difference(graph.binding.copy_outputs_to_cpu(), expected, on_cpu=False):
            return  # the buffers hold this answer already, so a replay that did nothing would pass
        graph.repeats = 0
        start = time.perf_counter()
        replayed = self._replay(graph, feed, staging)
        graph.timings.append((plain_seconds, time.perf_counter() - start))
        best_plain, best_replay = map(min, zip(*graph.timings, strict=True))
        if problem := difference(replayed, expected, on_cpu=False):
            self._graphs[key] = None
            context.warn(f"graph capture is off for one input shape, as its replay was wrong: {problem}")
        elif not self._only_if_faster or (len(graph.timings) >= TIMINGS and best_replay < best_plain):
            graph.is_trusted = True
        elif len(graph.timings) >= TIMINGS:
            self._graphs[key] = None

    def _replay(self, graph: _Graph, feed: dict[str, Any], staging: Staging | None) -> list[Any]:
        for name, array in feed.items():
            graph.inputs[name].update_inplace(np.asarray(array, order="C"))
        self._session.run_with_iobinding(graph.binding, graph.run_options)
        if staging is None:
            return list(graph.binding.copy_outputs_to_cpu())
        outputs = [staging.empty(*form) for form in graph.forms]
        for array, on_device in zip(outputs, graph.outputs, strict=True):
            self._ort.OrtValue.ortvalue_from_numpy(array).update_inplace(on_device)  # a view of the array
        return outputs


def _why_it_would_freeze(session: Any) -> str | None:
    """Names a value that the host reads or makes in each run, which a graph would keep from its capture."""
    if any(memory.name == "Cpu" for memory in session.get_input_memory_infos()):
        return "the model reads one of its inputs on the CPU"
    if any(memory.name == "Cpu" for memory in session.get_output_memory_infos()):
        return "the model makes one of its outputs on the CPU"
    for part in session.get_provider_graph_assignment_info():
        for node in part.get_nodes():
            if node.domain in _STANDARD_DOMAINS:
                if node.op_type in _STANDARD_ON_HOST:
                    return f"the model's {node.op_type} operator does part of each run's work on the CPU"
            elif node.domain != _FUSED_DOMAIN or node.op_type not in _FUSED_ON_DEVICE:
                return f"the model's {node.op_type} operator is not known to do all its work on the device"
    return None


def _still_works(run: RunPlainly) -> bool:
    """Whether the session can still run after a failed capture. A lack of memory does not count against it."""
    try:
        run()
    except Exception as error:
        return is_out_of_memory(error)  # as the failed graph's buffers are not yet freed
    return True
