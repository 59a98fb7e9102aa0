"""An ONNX Runtime session as a resident. In its own pool, a session's handle turns into one of these."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from gpupool import context
from gpupool.batching import layout
from gpupool.batching.layout import Layout
from gpupool.batching.options import Batching
from gpupool.context import local_imap
from gpupool.description import Finding
from gpupool.errors import StartupError
from gpupool.model.files import is_dynamically_quantised
from gpupool.model.interface import DeviceTensor, ModelMetadata, NodeArg, SessionBase, Signature, SparseTensor
from gpupool.model.options import RunOptions, SessionOptions
from gpupool.worker.onnx import binding, providers
from gpupool.worker.onnx import providers as provider_rules
from gpupool.worker.onnx.engine import replay
from gpupool.worker.onnx.feeds import check_fill_values, dtype_mismatches, prepare_feed
from gpupool.worker.onnx.graphs import NO_GRAPH, CapturedGraphs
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
    ) -> None:
        if isinstance(path_or_bytes, str) and not os.path.isfile(path_or_bytes):
            raise FileNotFoundError(f"there is no model file at {path_or_bytes}")
        self._lock = threading.RLock()  # several GPU operators are not thread-safe, and a task may start threads
        self._kept: list[Any] = []  # initializers, which ONNX Runtime does not copy
        self._open(path_or_bytes, sess_options or SessionOptions(), provider_rules.as_dict(providers, provider_options))
        self.signature = _signature(self._session)
        self._types = {arg.name: arg.type for arg in self.signature.inputs + self.signature.overridable_initializers}
        self._output_types = {arg.name: arg.type for arg in self.signature.outputs}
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
            self.merger = Merger(self._run_once, self.layout, batching, self._device == "cpu")
            prepare = partial(prepare_feed, types=self._types)
            self._local_batches = LocalBatches(self.merger, self.layout, int(batching.max_batch), prepare)
        for feed in warmup:
            self.run(None, feed)

    def _open(self, model: str | bytes, recorded: SessionOptions, asked: provider_rules.Providers) -> None:
        on_gpu = context.worker is not None and context.worker.info.device != "cpu"
        ort = providers.import_onnxruntime(on_gpu)
        if isinstance(ort, Finding):
            raise StartupError(f"{ort.text} Fix: {ort.fix}")
        self._ort: Any = ort
        chosen = provider_rules.choose(ort, asked or recorded.added_providers, on_gpu)
        options = replay(ort, recorded, ort.SessionOptions(), self._kept)
        if not options.intra_op_num_threads:
            # An explicit count also stops it from pinning its threads to cores that others are using.
            options.intra_op_num_threads = int(os.environ.get("ORT_INTRA_OP_NUM_THREADS", 0))
        captures = provider_rules.wants_capture(chosen)
        options.enable_mem_pattern &= not captures
        try:
            self._session = ort.InferenceSession(model, options, list(chosen.items()), enable_fallback=False)
        except Exception as error:
            provider_rules.explain(ort, error, chosen, on_gpu)
            raise
        self._session.disable_fallback()
        provider_rules.require_active(ort, chosen, self._session.get_providers(), on_gpu)
        self._device = provider_rules.device_of(self._session.get_providers())
        captures &= self._device != "cpu"
        self._graphs = CapturedGraphs(ort, self._session, self._device, context.warn) if captures else None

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
        if self._graphs is not None and self._device == "cuda":
            self._graphs.stop("run_on_device is used, whose outputs a replay could overwrite")
        types = [self._output_types.get(name, "tensor(") for name in names] + [self._types[name] for name in feed]
        if any(not each.startswith("tensor(") or "string" in each for each in types):  # IOBinding takes none of those
            outputs = self._run_once(names, feed, run_options)
            return [self.to_device(output) if binding.is_numeric(output) else output for output in outputs]
        with self._running(feed):
            return binding.run_bound(
                self._ort, self._session, names, feed, self._device, self._run_options(run_options)
            )

    def to_device(self, array: Any) -> DeviceTensor:
        """Uploads a constant once, for any number of runs."""
        return binding.upload(self._ort, array, self._device)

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

    def nodes_by_provider(self) -> dict[str, list[str]]:
        """The operator of each node. It needs the config entry session.record_ep_graph_assignment_info."""
        nodes: dict[str, list[str]] = {}
        for part in self._session.get_provider_graph_assignment_info():
            nodes.setdefault(part.ep_name, []).extend(node.op_type for node in part.get_nodes())
        return nodes

    def end_profiling(self) -> str:
        return str(self._session.end_profiling())

    def __reduce__(self) -> Any:
        raise TypeError("a session cannot leave its worker. Return its outputs, not the session.")

    def _names(self, output_names: Sequence[str] | None) -> list[str]:
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list, such as [{output_names!r}]")
        return list(output_names or self._output_types)

    def _run_once(self, names: Sequence[str], feed: dict[str, Any], run_options: Any = None) -> list[Any]:
        def run_plainly() -> list[Any]:
            outputs = self._session.run(names, binding.as_inputs(feed, self._device), self._run_options(run_options))
            return [_plain(output) for output in outputs]

        with self._running(feed):
            return self._graphs.run(names, feed, run_plainly) if self._graphs and not run_options else run_plainly()

    @contextmanager
    def _running(self, feed: Feed) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except Exception as error:
            for mismatch in dtype_mismatches(feed, self._types):
                error.add_note(mismatch)
            if "cudnn" in str(error).lower():  # which loads only at the first convolution
                provider_rules.explain(self._ort, error, {name: {} for name in self.signature.providers}, on_gpu=True)
            raise

    def _run_options(self, given: Any) -> Any:
        if isinstance(given, RunOptions):
            given = replay(self._ort, given, self._ort.RunOptions(), self._kept)
        if self._graphs is not None:  # or the run would be captured, and later ones would get its outputs
            given = given or self._ort.RunOptions()
            given.add_run_config_entry("gpu_graph_id", NO_GRAPH)
        return given


def _raise_if_error(result: Result) -> list[Any]:
    if isinstance(result, Exception):
        raise result
    return result


def _signature(session: Any) -> Signature:
    def plain(args: Iterable[Any]) -> list[NodeArg]:
        return [NodeArg(arg.name, arg.type, arg.shape) for arg in args]

    meta = session.get_modelmeta()
    return Signature(
        plain(session.get_inputs()),
        plain(session.get_outputs()),
        plain(session.get_overridable_initializers()),
        ModelMetadata(*(getattr(meta, name) for name in ModelMetadata.__dataclass_fields__)),
        session.get_providers(),
        session.get_provider_options(),
    )


def _plain(output: Any) -> Any:
    if type(output).__name__ != "SparseTensor":
        return output
    return SparseTensor(output.values().copy(), output.get_coo_data().indices().copy(), output.dense_shape())
