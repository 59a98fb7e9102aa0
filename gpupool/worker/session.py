"""An ONNX Runtime session as a resident. In its own pool, a session's handle turns into one of these."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpupool.wire.context import current_worker
from gpupool.wire.description import ModelMetadata, NodeArg, SessionBase, Signature, SparseTensor
from gpupool.wire.errors import StartupError
from gpupool.wire.local import local_imap
from gpupool.wire.options import Options, RunOptions, SessionOptions
from gpupool.worker import providers as provider_rules
from gpupool.worker.feeds import dtype_mismatches, prepare_feed


class LocalSession(SessionBase):
    def __init__(
        self,
        path_or_bytes: str | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[str, Any]] | None = None,
    ) -> None:
        if isinstance(path_or_bytes, str) and not os.path.isfile(path_or_bytes):
            raise FileNotFoundError(f"there is no model file at {path_or_bytes}")
        worker = current_worker()
        on_gpu = worker is not None and worker.device != "cpu"
        ort = self._ort = _import_onnxruntime(on_gpu)
        self._initializers: list[Any] = []  # ONNX Runtime does not copy these, so they must outlive it
        options = self._replay(sess_options or SessionOptions(), ort.SessionOptions())
        if not options.intra_op_num_threads:
            # An explicit count also stops it from pinning its threads to cores that others are using.
            options.intra_op_num_threads = int(os.environ.get("ORT_INTRA_OP_NUM_THREADS", 0))
        chosen: provider_rules.Providers = {}
        if providers or not (sess_options and sess_options.has_providers()):
            chosen = provider_rules.require_available(ort, provider_rules.choose(providers, provider_options, on_gpu))
        if chosen.keys() & provider_rules.NVIDIA:
            ort.preload_dlls()  # or the libraries that pip installed are not found
        session = ort.InferenceSession(path_or_bytes, options, list(chosen.items()) or None, enable_fallback=False)
        session.disable_fallback()
        provider_rules.require_active(chosen, session.get_providers())
        self._session = session
        meta = session.get_modelmeta()
        self.signature = Signature(
            _node_args(session.get_inputs()),
            _node_args(session.get_outputs()),
            _node_args(session.get_overridable_initializers()),
            ModelMetadata(*(getattr(meta, name) for name in ModelMetadata.__dataclass_fields__)),
            session.get_providers(),
            session.get_provider_options(),
        )
        self._types = {arg.name: arg.type for arg in self.signature.inputs + self.signature.overridable_initializers}

    def _current_signature(self) -> Signature:
        return self.signature

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list, such as [{output_names!r}]")
        feed = prepare_feed(input_feed, self._types)
        if isinstance(run_options, RunOptions):
            run_options = self._replay(run_options, self._ort.RunOptions())
        try:
            outputs = self._session.run(output_names, feed, run_options)
        except Exception as error:
            for mismatch in dtype_mismatches(feed, self._types):
                error.add_note(mismatch)
            raise
        return [_plain(output) for output in outputs]

    def map(
        self,
        feeds: Iterable[Mapping[str, Any]],
        output_names: Sequence[str] | None = None,
        *,
        return_exceptions: bool = False,
        progress: bool = False,
    ) -> Iterator[Any]:
        return local_imap(lambda feed: self.run(output_names, feed), feeds, return_exceptions, progress)

    def end_profiling(self) -> str:
        return str(self._session.end_profiling())

    def __reduce__(self) -> Any:
        raise TypeError("a session cannot leave its worker. Return its outputs, not the session.")

    def _replay(self, recorded: Options, options: Any) -> Any:
        for name, value in recorded.changed().items():
            setattr(options, name, type(getattr(options, name))(value))
        for method, args in recorded.calls:
            getattr(options, method)(*map(self._as_ort_values, args))
        return options

    def _as_ort_values(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return [self._as_ort_values(element) for element in argument]
        if isinstance(argument, np.ndarray):
            native = np.asarray(argument, argument.dtype.newbyteorder("="), order="C")
            argument = self._ort.OrtValue.ortvalue_from_numpy(native)
        if not isinstance(argument, str | int):
            self._initializers.append(argument)
        return argument


def _import_onnxruntime(on_gpu: bool) -> Any:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        wheel = "'onnxruntime-gpu[cuda,cudnn]'" if on_gpu else "onnxruntime"
        raise StartupError(f"ONNX Runtime is not installed ({error}). Run: pip install {wheel}") from None
    return onnxruntime


def _node_args(args: Iterable[Any]) -> list[NodeArg]:
    return [NodeArg(arg.name, arg.type, arg.shape) for arg in args]


def _plain(output: Any) -> Any:
    if type(output).__name__ != "SparseTensor":
        return output
    return SparseTensor(output.values().copy(), output.get_coo_data().indices().copy(), output.dense_shape())
