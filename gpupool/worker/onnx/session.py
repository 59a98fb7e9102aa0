"""An ONNX Runtime session as a resident. In its own pool, a session's handle turns into one of these."""

import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from gpupool import context
from gpupool.batching import layout
from gpupool.batching.options import Batching
from gpupool.context import local_imap
from gpupool.description import Batchable, Description
from gpupool.model.interface import AssignedNode, AssignedSubgraph, DeviceTensor, SessionBase, Signature
from gpupool.model.options import Graphs, SessionOptions, providers_as_dict
from gpupool.protocol.messages import BatchLimits
from gpupool.values.recipes import Recipe
from gpupool.worker.health import broke_device
from gpupool.worker.onnx.engine import Engine
from gpupool.worker.onnx.local_batches import LocalBatches, Result
from gpupool.worker.onnx.merger import Merger, extremes_first
from gpupool.worker.onnx.runs import Runs, check_fill_values, prepare_feed
from gpupool.worker.pipeline import ResidentWithStages
from gpupool.worker.room import room

Feed = Mapping[str, Any]


class LocalSession(SessionBase, ResidentWithStages):
    """What `pool.session` builds in each worker. It has the methods of `onnxruntime.InferenceSession`."""

    def __init__(
        self,
        path_or_bytes: str | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[str, Any]] | None = None,
        batching: Batching | None = None,
        warmup: Sequence[Feed] = (),
        graphs: Graphs = None,
        *,
        batches_if_it_can: bool = False,
        **keywords: Any,
    ) -> None:
        """`batches_if_it_can` says that `batching` is meant for any model, so options that do not fit are no error."""
        self._arguments = path_or_bytes, sess_options, providers, provider_options, batching, warmup, graphs
        self._keywords = {**keywords, **({"batches_if_it_can": True} if batches_if_it_can else {})}
        # ONNX Runtime's sessions have these two, and libraries read them.
        self._model_path = path_or_bytes if isinstance(path_or_bytes, str) else None
        self._model_bytes = None if isinstance(path_or_bytes, str) else path_or_bytes
        self._is_resident = False  # whether callers use this session, and not only the code that built it
        self._lock = threading.RLock()  # several GPU operators are not thread-safe, and a task may start threads
        asked = providers_as_dict(providers, provider_options)
        self._batchable: dict[str, Batchable] = {}
        self.merger: Merger | None = None
        self._refusal = "batching was not asked for"  # why there is no merger
        with _readable(path_or_bytes) as model:
            self._engine = Engine(model, sess_options or SessionOptions(), asked, graphs, **keywords)
            self.signature = self._engine.signature
            if batching is not None:
                self._set_up_batching(batching, model, batches_if_it_can)
        # Code in this worker may keep its outputs, so it uses `_runs`. Callers' calls come through `_stages`.
        self._runs = Runs(self._engine, self.merger, self._lock, uses_staging=False)
        lock = self._lock if self._engine.runs_at_once == 1 else nullcontext()
        self._stages = {"run": Runs(self._engine, self.merger, lock, uses_staging=True)}
        self._local_batches = self.merger and LocalBatches(self._runs, self.merger, self._engine.input_types)
        feeds = [prepare_feed(feed, self._engine.input_types) for feed in warmup]
        for feed in extremes_first(feeds, _cells):
            self._warm_up(feed)

    def _set_up_batching(self, batching: Batching, model: str | bytes, only_if_it_can: bool) -> None:
        """Makes the merger, or else notes why the model cannot be batched."""
        types, on_cpu = self._engine.input_types, self._engine.device == "cpu"
        if only_if_it_can:
            batching = _for_inputs(batching, types)
        try:
            if self._engine.has_bfloat16:
                raise layout.Unbatchable("it takes or gives bfloat16, whose batches cannot be checked")
            check_fill_values(batching.pad or {}, types)
            plan = layout.plan_layout(model, self.signature, batching, on_cpu, context.warn)
        except (layout.Unbatchable, ValueError) as reason:
            if isinstance(reason, ValueError) and not only_if_it_can:
                raise
            self._refusal = str(reason)
            context.warn(f"calls to a session will run singly, as {reason}")
        else:
            self._batchable["run"] = Batchable(BatchLimits(int(batching.max_batch), float(batching.max_wait)), plan)
            self.merger = Merger(plan, int(batching.max_batch), on_cpu)

    def _warm_up(self, feed: dict[str, Any]) -> None:
        """Runs a feed before any call does, and with batching also the buckets that calls like it will fall in."""
        names = self._runs.names(None)
        if self.merger is None:
            self._engine.warm_up(names, feed)
            return
        self._try_buckets(names, islice(self.merger.buckets_up_to(names, feed), 2))  # the largest and the smallest
        self.run(names, feed)  # this may show that the model takes other buckets, or no padding
        self._try_buckets(names, self.merger.buckets_up_to(names, feed))

    def _try_buckets(self, names: Sequence[str], buckets: Iterable[dict[str, Any]]) -> None:
        for bucket in buckets:
            try:
                self._engine.warm_up(names, bucket)
            except Exception as error:  # the model need not take every size
                if broke_device(error):
                    raise

    def _describe(self, methods: list[str]) -> Description:
        self._is_resident = True
        self._engine.resident = room.building  # a module's import may have built it, as part of another's load
        return Description("InferenceSession", methods, self.signature, self._batchable)

    def _current_signature(self) -> Signature:
        return self.signature

    def run(self, output_names: Sequence[str] | None, input_feed: Feed, run_options: Any = None) -> list[Any]:
        """Computes the outputs with these names, or all of them for None, from a dict of inputs."""
        return self._runs.answers([(output_names, input_feed, run_options)])[0]

    def map(
        self,
        feeds: Iterable[Feed],
        output_names: Sequence[str] | None = None,
        *,
        return_exceptions: bool = False,
        progress: bool = False,
    ) -> Iterator[Any]:
        """Runs each feed, and yields the outputs in order. A list or a tuple is batched, if the session batches."""
        # Reading ahead in any other iterable might wait for a result, or see a buffer refilled.
        if self._local_batches and isinstance(feeds, list | tuple) and not isinstance(output_names, str):
            results = self._local_batches.map(self._runs.names(output_names), tuple(feeds))
            return local_imap(_raise_if_error, results, return_exceptions, progress)
        return local_imap(partial(self.run, output_names), feeds, return_exceptions, progress)

    def why_unbatched(self) -> str | None:
        """Why calls run singly, or None if they can merge."""
        return self._refusal if self.merger is None else self.merger.refusal

    def run_on_device(self, output_names: Sequence[str] | None, input_feed: Feed, run_options: Any = None) -> list[Any]:
        """Like `run`, but numeric outputs stay on the device, as `DeviceTensor`s."""
        names, feed = self._runs.names(output_names), prepare_feed(input_feed, self._engine.input_types)
        with self._lock:
            return self._engine.run_on_device(names, feed, run_options)

    def to_device(self, array: Any) -> DeviceTensor:
        """Uploads a constant once, for any number of runs."""
        return self._engine.to_device(array)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Calls back before it returns, as a worker runs one piece of a user's code at a time."""
        try:
            outputs, message = self.run(output_names, input_feed, run_options), ""
        except Exception as error:
            if broke_device(error):
                raise
            outputs, message = [], str(error)
        callback(outputs, user_data, message)

    # ONNX Runtime downloads an input that is also an output without waiting for its upload, and so may give stale
    # values. Each of the next three methods prevents that in its own way.

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        engine = self._engine

        def run(session: Any, options: Any) -> None:
            if not engine.input_types.keys().isdisjoint(engine.output_types):
                iobinding.synchronize_inputs()  # the uploads began when the inputs were bound
            session.run_with_iobinding(iobinding, options)

        with self._lock:
            engine.run_directly("run_with_iobinding", run_options, run)

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Feed, run_options: Any = None
    ) -> list[Any]:
        def run(session: Any, options: Any) -> Any:
            return session.run_with_ort_values(output_names, input_dict_ort_values, options)

        with self._lock:
            outputs = self._engine.run_directly("run_with_ort_values", run_options, run, may_repeat=True)
        names = self._runs.names(output_names)
        return [input_dict_ort_values.get(name, output) for name, output in zip(names, outputs, strict=True)]

    def run_with_ortvaluevector(
        self,
        run_options: Any,
        feed_names: Sequence[str],
        feeds: Any,
        fetch_names: Sequence[str],
        fetches: Any,
        fetch_devices: Any,
    ) -> None:
        for place, name in enumerate(feed_names):
            if name in fetch_names and self._engine.device == "cuda" and feeds[place].device_name() == "Cpu":
                raise ValueError(f"{name!r} is an input too, and could come back stale. Leave it out of fetch_names.")

        def run(session: Any, options: Any) -> None:
            session.run_with_ortvaluevector(options, feed_names, feeds, fetch_names, fetches, fetch_devices)

        with self._lock:
            self._engine.run_directly("run_with_ortvaluevector", run_options, run)

    def get_session_options(self) -> SessionOptions:
        """A copy of the options that the session was given."""
        return (self._arguments[1] or SessionOptions())._copy()

    def get_provider_graph_assignment_info(self) -> list[AssignedSubgraph]:
        return [
            AssignedSubgraph(part.ep_name, [AssignedNode(n.name, n.domain, n.op_type) for n in part.get_nodes()])
            for part in self._engine.lend_session().get_provider_graph_assignment_info()
        ]

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        if self._is_resident:
            raise RuntimeError("a worker cannot change a session that its callers use; call set_providers in a caller")
        vars(self).update(vars(self._recipe_for(providers, provider_options).build()))

    def _recipe_for(self, providers: Sequence[Any] | None, provider_options: Any) -> Recipe:
        """How to build the same session on other providers."""
        model, options, _, _, *rest = self._arguments
        return Recipe(f"{__name__}:LocalSession", (model, options, providers, provider_options, *rest), self._keywords)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Passes on ONNX Runtime's other public methods, which neither run the model nor rebuild the session."""
            if name.startswith("_") or not hasattr(type(self._engine.session), name):
                raise AttributeError(f"'InferenceSession' object has no attribute {name!r}")
            return getattr(self._engine.lend_session(), name)

    def __reduce__(self) -> Any:
        raise TypeError("a session cannot leave its worker. Return its outputs, not the session.")


def _readable(model: str | bytes) -> AbstractContextManager[str | bytes]:
    if context.worker is None or isinstance(model, bytes):
        return nullcontext(model)
    return context.worker.readable_model(model)


def _cells(feed: Feed) -> int:
    return sum(getattr(value, "size", 0) for value in feed.values())


def _for_inputs(batching: Batching, names: Container[str]) -> Batching:
    """Narrows options that are meant for any model to the inputs that this one has."""
    pad = {name: fill for name, fill in (batching.pad or {}).items() if name in names}
    return replace(batching, pad=pad, shared=[name for name in batching.shared if name in names])


def _raise_if_error(result: Result) -> list[Any]:
    if isinstance(result, Exception):
        raise result
    return result
