"""Makes graph capture give right answers through plain `run`.

A captured graph replays on the buffers that it was captured with, and ignores any others in silence. So each
shape gets buffers of its own, inputs are copied into them, and a graph is trusted only once its replay has
matched a plain run on new data.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupool.worker.health import broke_device
from gpupool.worker.onnx.binding import is_numeric
from gpupool.worker.onnx.comparing import difference

MOST_GRAPHS = 8  # each keeps device memory for good; further shapes run plainly
NO_GRAPH = "-1"
_RUNS_TO_CAPTURE = 3  # providers first make plain runs, to settle their allocations


@dataclass
class _Graph:
    binding: Any
    inputs: dict[str, Any]
    run_options: Any
    stale: list[Any] | None  # what a replay that ignored its inputs would give; None once it is trusted


class CapturedGraphs:
    def __init__(self, ort: Any, session: Any, device: str, warn: Callable[[str], None]) -> None:
        self._ort = ort
        self._session = session
        self._device = device
        self._warn = warn
        self._thread = threading.get_ident()  # a CUDA graph belongs to the thread that captured it
        self._graphs: dict[object, _Graph | None] = {}
        self.replays = 0
        # The value of an input that is read on the host, such as a shape, would be frozen into the graph.
        self._is_possible = True
        if any(memory.name == "Cpu" for memory in session.get_input_memory_infos()):
            self.stop("the model reads one of its inputs on the CPU")

    def stop(self, reason: str) -> None:
        self._is_possible = False
        self._warn(f"graph capture is off, as {reason}")

    def run(self, names: Sequence[str], feed: dict[str, Any], run_plainly: Callable[[], list[Any]]) -> list[Any]:
        is_ours = self._is_possible and threading.get_ident() == self._thread
        if not (is_ours and all(map(_fits, feed.values())) and len(set(names)) == len(names)):
            return run_plainly()
        key = tuple(names), frozenset((name, array.shape, array.dtype) for name, array in feed.items())
        graph = self._graphs.get(key)
        if graph is not None and graph.stale is None:
            return self._replay(graph, feed)
        expected = run_plainly()
        try:
            if graph is not None:
                self._check(key, graph, feed, expected)
            elif key not in self._graphs and len(self._graphs) < MOST_GRAPHS and all(map(_fits, expected)):
                self._graphs[key] = self._capture(names, feed, expected)
        except Exception as error:
            if broke_device(error):
                raise
            self.stop(f"it failed: {error}")
        return expected

    def _capture(self, names: Sequence[str], feed: dict[str, Any], expected: list[Any]) -> _Graph:
        upload, binding = self._ort.OrtValue.ortvalue_from_numpy, self._session.io_binding()
        inputs = {name: upload(np.asarray(array, order="C"), self._device) for name, array in feed.items()}
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        for name, array in zip(names, expected, strict=True):
            binding.bind_ortvalue_output(name, upload(np.zeros_like(array), self._device))
        run_options = self._ort.RunOptions()
        run_options.add_run_config_entry("gpu_graph_id", str(len(self._graphs) + 1))
        for _ in range(_RUNS_TO_CAPTURE):
            self._session.run_with_iobinding(binding, run_options)
        return _Graph(binding, inputs, run_options, [array.copy() for array in expected])

    def _check(self, key: object, graph: _Graph, feed: dict[str, Any], expected: list[Any]) -> None:
        assert graph.stale is not None
        if problem := difference(self._replay(graph, feed), expected, on_cpu=False):
            self._graphs[key] = None
            self._warn(f"graph capture is off for one input shape, as its replay was wrong: {problem}")
        elif difference(graph.stale, expected, on_cpu=False):
            graph.stale = None

    def _replay(self, graph: _Graph, feed: dict[str, Any]) -> list[Any]:
        for name, array in feed.items():
            graph.inputs[name].update_inplace(np.asarray(array, order="C"))
        self._session.run_with_iobinding(graph.binding, graph.run_options)
        self.replays += 1
        return list(graph.binding.copy_outputs_to_cpu())


def _fits(value: Any) -> bool:
    return is_numeric(value) and value.size > 0
