"""The handle of an ONNX Runtime session."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from gpupool.client.handle import Handle, Method
from gpupool.client.hub import download
from gpupool.client.maps import Map
from gpupool.client.results import IMapIterator
from gpupool.wire.description import Description, SessionBase, Signature
from gpupool.wire.messages import Describe, Spread
from gpupool.wire.options import RunOptions, SessionOptions
from gpupool.wire.pickling import is_from_onnxruntime
from gpupool.wire.recipes import Recipe

ModelSource = str | os.PathLike[str] | bytes
Feed = Mapping[str, Any]


class _Run(Protocol):
    def __call__(
        self, output_names: Sequence[str] | None, input_feed: Feed, run_options: RunOptions | None = None
    ) -> list[Any]: ...


class _AlsoLocal(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """In its own pool's workers a session's handle is the local session, which passes for one too."""
        return super().__instancecheck__(instance) or (cls is InferenceSession and isinstance(instance, SessionBase))


class InferenceSession(Handle, SessionBase, metaclass=_AlsoLocal):
    """Use it as you would `onnxruntime.InferenceSession`. The model itself lives in the pool's workers."""

    __slots__ = ("_signature",)
    __pure__ = ("run",)
    _signature: tuple[object, Signature]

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
        source = Map(
            Method(self, "run").work(),
            Spread.STAR,
            feeds,
            None,
            is_lazy=True,
            wrap=lambda feed: (output_names, feed),
        )
        return IMapIterator(source, True, return_exceptions, progress)

    def _current_signature(self) -> Signature:
        connection = self.__gpupool__.link.connection()
        version = connection, connection.reloads
        if not hasattr(self, "_signature") or self._signature[0] != version:
            described = connection.ask(partial(Describe, resident=self.__gpupool__.resident))
            signature = msgspec.msgpack.decode(described, type=Description).signature
            object.__setattr__(self, "_signature", (version, signature))
        return self._signature[1]

    if not TYPE_CHECKING:  # so that a type checker reports a misspelt method

        def __getattr__(self, name):
            if name.startswith("_") or name not in self.__gpupool__.methods:
                raise AttributeError(f"gpupool.InferenceSession has no attribute {name!r}")
            return Method(self, name)


def session_recipe(
    path_or_bytes: ModelSource,
    sess_options: SessionOptions | None,
    providers: Sequence[Any] | None,
    provider_options: Sequence[Mapping[str, Any]] | None,
) -> Recipe:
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
    model = _locate(path_or_bytes)
    return Recipe("gpupool.worker.session:LocalSession", (model, sess_options, providers, provider_options), {})


def _locate(model: ModelSource) -> str | bytes:
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"the model must be a path, an hf:// address or bytes, not {type(model).__name__}")
    path = os.fsdecode(model)
    return download(path) if path.startswith("hf://") else os.path.join(os.getcwd(), path)
