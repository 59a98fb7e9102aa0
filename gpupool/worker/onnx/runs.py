"""A session's `run` as three stages. Every run of a session goes through them, from a caller or from a task."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool.batching.layout import Form
from gpupool.batching.merging import cut, cut_copies
from gpupool.model.interface import DeviceTensor, cast_if_it_fits, element_dtype
from gpupool.protocol.messages import Overlap
from gpupool.values.payloads import Merged, is_plain
from gpupool.values.pickling import is_from_onnxruntime
from gpupool.values.tensors import bfloat16, torch_tensor_class
from gpupool.worker.onnx.engine import Engine
from gpupool.worker.onnx.merger import Batch, Merger, by_call
from gpupool.worker.onnx.proofs import Feed, Outputs
from gpupool.worker.pipeline import Stages


class Runs(Stages):
    """Prepares, runs and finishes a session's calls. The `merger`, if any, batches them. Each run holds the `lock`."""

    def __init__(
        self, engine: Engine, merger: Merger | None, lock: AbstractContextManager[Any], uses_staging: bool
    ) -> None:
        """With `uses_staging`, inputs and outputs lie in the worker's staging, so they must soon be dropped."""
        self.overlap = Overlap(engine.runs_at_once, engine.device != "cpu")
        self.verdict = None if merger is None else merger.verdict
        self._engine = engine
        self._merger = merger
        self._lock = lock
        self._uses_staging = uses_staging
        self._empty = engine.empty if uses_staging else np.empty
        self._page_locked: Callable[[Feed], Feed] = engine.page_locked if uses_staging else dict

    def names(self, output_names: Sequence[str] | None) -> list[str]:
        """The names of the outputs that a call asks for, where None means all."""
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list, such as [{output_names!r}]")
        return list(output_names or self._engine.output_types)

    def answers(self, calls: list[Any]) -> list[Outputs]:
        """Prepares and runs calls for code in this worker. Each gets copies, which keep no batch's memory alive."""
        return by_call(self.run(self.prepare(calls)), cut_copies)

    def prepare(self, calls: list[Any] | Merged) -> list[Batch]:
        """Gives one batch of all the calls, or else a batch of one for each.

        A call is a tuple of `run`'s arguments, and only a lone call has run options. A map merges its own calls.
        """
        merger, types = self._merger, self._engine.input_types
        if isinstance(calls, Merged):
            names = self.names(calls.output_names)
            feed = prepare_feed(dict(zip(calls.names, calls.arrays, strict=True)), types)
            if merger and (batch := merger.adopt(names, feed, calls)):
                return [batch._replace(feed=self._page_locked(feed))]
            calls = [(names, dict(zip(calls.names, arrays, strict=True))) for arrays in cut(calls)]
        first = calls[0]
        names, feeds = self.names(first[0]), [prepare_feed(call[1], types) for call in calls]
        return self.batches(names, feeds, run_options=first[2] if len(first) > 2 else None)

    def batches(
        self, names: Sequence[str], feeds: list[Feed], forms: Sequence[Form | None] = (), run_options: Any = None
    ) -> list[Batch]:
        """Like `prepare`, for feeds that have been through `prepare_feed`. Giving `forms` spares finding them again."""
        if self._merger and run_options is None:
            batch = self._merger.merge(names, feeds, self._empty, forms)
            if batch is not None:
                return [batch]
        return [Batch(names, self._page_locked(feed), run_options=run_options) for feed in feeds]

    def run(self, prepared: list[Batch], before_run: Callable[[], object] = lambda: None) -> Merged | list[Outputs]:
        if self._merger and prepared[0].sizes:
            return self._merger.run(prepared[0], partial(self._run_model, before_run))
        return [self._run_model(before_run, call.names, call.feed, call.run_options) for call in prepared]

    def finish(self, ran: Merged | list[Outputs]) -> Merged | list[Outputs]:
        """Leaves several calls' outputs merged if they are plain arrays. Each caller then cuts out its own rows."""
        if isinstance(ran, Merged) and (len(ran.sizes) == 1 or not all(map(is_plain, ran.arrays))):
            return cut(ran)
        return ran

    def _run_model(
        self, before_run: Callable[[], object], names: Sequence[str], feed: Feed, run_options: Any = None
    ) -> Outputs:
        with self._lock:
            before_run()
            return self._engine.run(names, feed, run_options, uses_staging=self._uses_staging)


def prepare_feed(feed: Mapping[str, Any], types: Mapping[str, str]) -> dict[str, Any]:
    """Puts a session's inputs into the form that ONNX Runtime reads correctly. `types` has each input's ONNX type.

    Left alone, ONNX Runtime misreads big-endian arrays, corrupts `bytes` strings and truncates a list of floats that is
    fed to an integer input, all without an error.
    """
    if not isinstance(feed, Mapping):
        raise TypeError(f"input_feed must be a dict of input names and values, not {type(feed).__name__}")
    prepared = {}
    for name, value in feed.items():
        if name not in types:
            raise ValueError(f"the model has no input named {name!r}; its inputs are {list(types)}")
        prepared[name] = _prepare_input(name, value, types[name].removeprefix("optional("))
    return prepared


def check_fill_values(pad: Mapping[str, Any], types: Mapping[str, str]) -> None:
    for name, fill in pad.items():
        try:
            if name in types and _prepare_input(name, [fill], types[name]).shape != (1,):
                raise ValueError("it is not one value")
        except (ValueError, TypeError) as error:
            raise ValueError(f"pad cannot fill {name!r} with {fill!r}: {error}") from None


def _prepare_input(name: str, value: Any, onnx_type: str) -> Any:
    if type(value) is np.ndarray and value.dtype.kind in "fiub" and value.dtype.isnative:
        return value
    if value is None or isinstance(value, DeviceTensor) or is_from_onnxruntime(type(value)):
        return value
    if onnx_type.startswith("seq(") and isinstance(value, list | tuple):
        return [_prepare_input(name, element, onnx_type.removeprefix("seq(")) for element in value]
    if not onnx_type.startswith("tensor("):
        return dict(value) if isinstance(value, Mapping) else value
    if np.ma.is_masked(value):
        raise ValueError(f"input {name!r} has masked elements, which a model cannot see: use .filled()")
    if onnx_type.startswith("tensor(string"):
        return _strings(name, np.asarray(value, dtype=object))
    if isinstance(value, torch_tensor_class()) and str(value.dtype) == "torch.bfloat16":
        return value.detach().float().numpy().astype(bfloat16())
    array = np.asarray(value)
    wanted = element_dtype(onnx_type)
    if wanted is not None and isinstance(value, list | tuple | int | float):
        return _cast(name, array, wanted)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _cast(name: str, array: NDArray[Any], wanted: np.dtype[Any]) -> NDArray[Any]:
    """Gives a list or a number the model's dtype, as it has none of its own. Its values must fit."""
    if (cast := cast_if_it_fits(array, wanted)) is None:
        raise ValueError(f"input {name!r} takes {wanted}, and some of the values given are not of that type")
    return cast


def _strings(name: str, array: NDArray[Any]) -> NDArray[Any]:
    def text(element: object) -> str:
        if isinstance(element, str):
            return str(element)
        if not isinstance(element, bytes):
            raise TypeError(f"input {name!r} takes strings, but holds a {type(element).__name__}")
        try:
            return element.decode()
        except UnicodeDecodeError as error:
            raise ValueError(f"input {name!r} takes text, but holds bytes that are not UTF-8: {error}") from None

    return np.array([text(element) for element in array.flat], dtype=object).reshape(array.shape)
