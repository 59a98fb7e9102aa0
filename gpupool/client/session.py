"""The handle of an ONNX Runtime session."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, cast

from gpupool.batching.options import Batching
from gpupool.client.batch_maps import BatchMap
from gpupool.client.handle import REMOTE, Handle, Method
from gpupool.client.maps import Map
from gpupool.client.results import IMapIterator
from gpupool.model.files import ModelSource, locate_model
from gpupool.model.interface import DeviceTensor, SessionBase, Signature
from gpupool.model.options import Graphs, RunOptions, SessionOptions
from gpupool.protocol.messages import CallKind
from gpupool.values.pickling import is_from_onnxruntime
from gpupool.values.recipes import Recipe

Feed = Mapping[str, Any]


class _Run(Protocol):
    def __call__(
        self, output_names: Sequence[str] | None, input_feed: Feed, run_options: RunOptions | None = None
    ) -> list[Any]: ...


class Session(Handle, SessionBase):
    """Use it as you would `onnxruntime.InferenceSession`. The model itself lives in a pool's workers."""

    __slots__ = ()

    if TYPE_CHECKING:

        def __init__(
            self,
            path_or_bytes: ModelSource,
            sess_options: SessionOptions | None = None,
            providers: Sequence[Any] | None = None,
            provider_options: Sequence[Mapping[str, Any]] | None = None,
            *,
            batching: Batching | None = None,
            warmup: Feed | Iterable[Feed] | None = None,
            graphs: Graphs = None,
            name: str | None = None,
        ) -> None: ...

    @property
    def run(self) -> _Run:
        """`run(output_names, input_feed, run_options=None)`, which also suits `gpupool.submit`."""
        return Method(self, "run")

    def map(
        self,
        feeds: Iterable[Feed],
        output_names: Sequence[str] | None = None,
        *,
        return_exceptions: bool = False,
        progress: bool = False,
    ) -> Iterator[Any]:
        """Yields one list of outputs for each feed, in order, reading only a bounded way ahead."""
        if isinstance(feeds, Mapping):
            raise TypeError("map takes an iterable of feeds; for one feed, call run(None, feed)")
        if (local := self.__gpupool__.local()) is not REMOTE:
            options = {"return_exceptions": return_exceptions, "progress": progress}
            return cast(Iterator[Any], local.map(feeds, output_names, **options))
        work = Method(self, "run").work()
        if work.batcher is None:
            source = Map(work, CallKind.STAR, feeds, None, is_lazy=True, wrap=lambda feed: (output_names, feed))
        else:
            source = BatchMap(work, feeds, output_names)
        return IMapIterator(source, True, return_exceptions, progress)

    def why_unbatched(self) -> str | None:
        """Why calls run singly, or None if they can merge. It asks a worker."""
        reason: str | None = Method(self, "why_unbatched")()
        return reason

    def run_on_device(
        self, output_names: Sequence[str] | None, input_feed: Feed, run_options: RunOptions | None = None
    ) -> list[DeviceTensor]:
        """Inside a worker: like `run`, but the outputs stay on the device for any session there to take."""
        return list(self._local("run_on_device").run_on_device(output_names, input_feed, run_options))

    def to_device(self, array: Any) -> DeviceTensor:
        """Inside a worker: uploads a constant once, for any number of runs."""
        tensor: DeviceTensor = self._local("to_device").to_device(array)
        return tensor

    def _local(self, method: str) -> Any:
        if (local := self.__gpupool__.local()) is REMOTE:
            raise RuntimeError(
                f"{method} works only in the session's own workers, where its device is. Put the steps in a class "
                "and load that with pool.load or gpupool.preload, or in a function for the same pool to run."
            )
        return local

    def _current_signature(self) -> Signature:
        local = self.__gpupool__.local()
        signature: Signature | None = (self.__gpupool__.describe() if local is REMOTE else local).signature
        assert signature is not None
        return signature


def session_recipe(
    path_or_bytes: ModelSource,
    sess_options: SessionOptions | None,
    providers: Sequence[Any] | None,
    provider_options: Sequence[Mapping[str, Any]] | None,
    batching: Batching | None,
    warmup: Feed | Iterable[Feed] | None,
    graphs: Graphs,
) -> Recipe:
    if graphs != "auto" and not isinstance(graphs, bool | None):
        raise ValueError(f"graphs must be True, False or 'auto', not {graphs!r}")
    if batching is not None and not isinstance(batching, Batching):
        raise TypeError(f"batching must be a gpupool.Batching, not {batching!r}")
    feeds = (
        [warmup]
        if isinstance(warmup, Mapping)
        else list(warmup)
        if isinstance(warmup, Iterable)
        else [warmup] * bool(warmup)
    )
    if not all(isinstance(feed, Mapping) for feed in feeds):
        raise TypeError("warmup must be a feed, such as {'x': array}, or a list of feeds")
    if sess_options is not None and not isinstance(sess_options, SessionOptions):
        kind = type(sess_options)
        raise TypeError(
            "sess_options must be a gpupool.SessionOptions, "
            + (
                "which has the same attributes and methods: ONNX Runtime's own cannot be sent to a worker"
                if is_from_onnxruntime(kind)
                else f"not {kind.__name__}"
            )
        )
    arguments = locate_model(path_or_bytes), sess_options, providers, provider_options, batching, feeds, graphs
    return Recipe("gpupool.worker.onnx.session:LocalSession", arguments, {})
