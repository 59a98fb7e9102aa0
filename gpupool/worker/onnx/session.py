"""An ONNX Runtime session as a resident. In its own pool, a session's handle turns into one of these."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from gpupool import context
from gpupool.batching import layout
from gpupool.batching.layout import Layout
from gpupool.batching.options import Batching
from gpupool.context import local_imap
from gpupool.model.files import is_dynamically_quantised
from gpupool.model.interface import DeviceTensor, SessionBase, Signature
from gpupool.model.options import Graphs, SessionOptions
from gpupool.worker.onnx import providers as provider_rules
from gpupool.worker.onnx.engine import Engine
from gpupool.worker.onnx.feeds import check_fill_values, prepare_feed
from gpupool.worker.onnx.local_batches import LocalBatches, Result
from gpupool.worker.onnx.merging import Merger

Feed = Mapping[str, Any]


class LocalSession(SessionBase):
    def __init__(
        self,
        path_or_bytes: str | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[str, Any]] | None = None,
        batching: Batching | None = None,
        warmup: Sequence[Feed] = (),
        graphs: Graphs = None,
    ) -> None:
        self._lock = threading.RLock()  # several GPU operators are not thread-safe, and a task may start threads
        asked = provider_rules.as_dict(providers, provider_options)
        self._engine = Engine(path_or_bytes, sess_options or SessionOptions(), asked, graphs)
        self.signature, self._types = self._engine.signature, self._engine.input_types
        self.batching = batching
        self.layout: Layout | None = None
        self.merger: Merger | None = None
        if batching is not None:
            self.layout = layout.plan_layout(self.signature, batching, context.warn)
            check_fill_values(batching.pad or {}, self._types)
            if is_dynamically_quantised(path_or_bytes):
                raise layout.refusal(
                    "it is dynamically quantised, so its scales span the batch and each answer would depend on "
                    "other callers' inputs. Use the float or a statically quantised model"
                )
            self.merger = Merger(self._run_once, self.layout, batching, self._engine.device == "cpu")
            prepare = partial(prepare_feed, types=self._types)
            self._local_batches = LocalBatches(self.merger, self.layout, int(batching.max_batch), prepare)
        for feed in warmup:
            self.run(None, feed)

    def _current_signature(self) -> Signature:
        return self.signature

    def run(self, output_names: Sequence[str] | None, input_feed: Feed, run_options: Any = None) -> list[Any]:
        names, feed = self._names(output_names), prepare_feed(input_feed, self._types)
        if self.merger is not None and run_options is None:
            return self.merger.run_alone(names, feed)
        return self._run_once(names, feed, run_options)

    def run_batch(
        self, calls: list[tuple[Sequence[str] | None, Feed]], restart_clock: Callable[[], object]
    ) -> list[list[Any]]:
        """For calls that the coordinator has put together."""
        assert self.merger is not None and self.layout is not None
        feeds = [prepare_feed(feed, self._types) for _, feed in calls]
        return self.merger.run_together(self._names(calls[0][0]), feeds, restart_clock)

    def map(
        self,
        feeds: Iterable[Feed],
        output_names: Sequence[str] | None = None,
        *,
        return_exceptions: bool = False,
        progress: bool = False,
    ) -> Iterator[Any]:
        # Reading ahead in any other iterable might wait for a result, or see a buffer refilled.
        if self.merger is not None and isinstance(feeds, list | tuple) and not isinstance(output_names, str):
            results = self._local_batches.map(self._names(output_names), tuple(feeds))
            return local_imap(_raise_if_error, results, return_exceptions, progress)
        return local_imap(partial(self.run, output_names), feeds, return_exceptions, progress)

    def run_on_device(self, output_names: Sequence[str] | None, input_feed: Feed, run_options: Any = None) -> list[Any]:
        """Like `run`, but numeric outputs stay on the device, as `DeviceTensor`s."""
        names, feed = self._names(output_names), prepare_feed(input_feed, self._types)
        with self._lock:
            return self._engine.run_on_device(names, feed, run_options)

    def to_device(self, array: Any) -> DeviceTensor:
        """Uploads a constant once, for any number of runs."""
        return self._engine.to_device(array)

    def _run_once(self, names: Sequence[str], feed: dict[str, Any], run_options: Any = None) -> list[Any]:
        with self._lock:
            return self._engine.run(names, feed, run_options)

    def io_binding(self) -> NoReturn:
        raise NotImplementedError(
            "gpupool binds inputs and outputs itself. Use run_on_device and to_device, in a class that is loaded "
            "with gpupool.preload or pool.load."
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(
                f"gpupool's InferenceSession has no {name!r}. Give options and providers to its constructor, and "
                "use run, map or run_on_device."
            )

    def end_profiling(self) -> str:
        return self._engine.end_profiling()

    def __reduce__(self) -> Any:
        raise TypeError("a session cannot leave its worker. Return its outputs, not the session.")

    def _names(self, output_names: Sequence[str] | None) -> list[str]:
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list, such as [{output_names!r}]")
        return list(output_names or self._engine.output_types)


def _raise_if_error(result: Result) -> list[Any]:
    if isinstance(result, Exception):
        raise result
    return result
