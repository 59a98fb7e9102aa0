"""The handle of an ONNX Runtime session."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, cast

import numpy as np

from gpupool import ort_watch
from gpupool.batching.options import Batching
from gpupool.client.calls.futures import CallFuture
from gpupool.client.connection.link import Link
from gpupool.client.handles import binding
from gpupool.client.handles.handle import Handle, Method, arrive
from gpupool.client.handles.references import REMOTE, Reference
from gpupool.client.maps.batches import batched_map
from gpupool.client.maps.chunks import chunked_map
from gpupool.client.maps.readers import IMapIterator
from gpupool.description import Description
from gpupool.model import purity
from gpupool.model.files import EXTERNAL_DATA_MARK, ModelSource, locate_model, model_identity
from gpupool.model.interface import AssignedSubgraph, DeviceTensor, SessionBase, Signature
from gpupool.model.options import Graphs, RunOptions, SessionOptions, providers_as_dict, refuse_addresses, twin_of
from gpupool.protocol.files import source_version
from gpupool.protocol.messages import CallKind, Likeness
from gpupool.values.digest import Hasher
from gpupool.values.pickling import is_from_onnxruntime
from gpupool.values.recipes import Recipe
from gpupool.values.tensors import from_ort_value

ORT_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
_FACTORY = "gpupool.worker.onnx.session:LocalSession"

Feed = Mapping[str, Any]


class _Run(Protocol):
    def __call__(
        self, output_names: Sequence[str] | None, input_feed: Feed, run_options: RunOptions | None = None
    ) -> list[Any]: ...


class _Loader(Protocol):
    def _load(self, kind: type[Any], recipe: Recipe, name: str) -> Any: ...

    def _builds_here(self) -> bool: ...


class _RunMethod:
    """`run(output_names, input_feed, run_options=None)`, which also suits `gpupool.submit`."""

    def __get__(self, session: "Session | None", owner: object = None) -> _Run:
        return cast(_Run, self) if session is None else Method(session, "run")

    def __call__(self, session: "Session", /, *args: Any, **kwargs: Any) -> Any:
        return Method(session, "run")(*args, **kwargs)


def _in_worker(name: str) -> Callable[..., Any]:
    """Makes a method of `Session` that passes the call to the real session, and raises outside its workers."""

    def method(self: "Session", /, *args: Any, **kwargs: Any) -> Any:
        """As in ONNX Runtime, but only inside the session's own workers."""
        return getattr(self._local(name), name)(*args, **kwargs)

    method.__name__ = method.__qualname__ = name
    return method


class _LocalReference(Reference):
    """Leads to a session that lives in this worker, for an object that wraps it."""

    def __init__(self, session: Any) -> None:
        super().__init__(Link(""), id(session), Description("InferenceSession", []))
        self._session = session

    def local(self) -> Any:
        return self._session

    def reduce(self) -> NoReturn:
        raise TypeError("a session cannot leave its worker. Return its outputs, not the session.")


class Session(Handle, SessionBase):
    """Use it as you would `onnxruntime.InferenceSession`. The model itself lives in a pool's workers."""

    __slots__ = ("__dict__", "_loaded_by")
    _loaded_by: tuple[_Loader, str | None] | None  # the pool and the name, in the process that made the load

    # As on ONNX Runtime's session, attributes are the program's own, and mean nothing to the model.
    __setattr__, __delattr__, __dir__ = object.__setattr__, object.__delattr__, object.__dir__  # type: ignore[assignment]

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
            **keywords: Any,
        ) -> None: ...

    run = _RunMethod()

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Starts a run, and later calls `callback(outputs, user_data, error)`. The error is "" if there is none."""

        def report(future: Future[list[Any]]) -> None:
            error = future.exception()
            if error is None:
                callback(future.result(), user_data, "")
            else:
                callback([], user_data, str(error) or repr(error))

        if (local := self.__gpupool__.local()) is not REMOTE:
            local.run_async(output_names, input_feed, callback, user_data, run_options)
        else:
            arguments = output_names, input_feed, run_options
            CallFuture(Method(self, "run").work(), arguments, {}).add_done_callback(report)

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Feed, run_options: RunOptions | None = None
    ) -> list[Any]:
        """Like `run`, from and to OrtValues. Outside the session's workers they lie on the host."""
        if (local := self.__gpupool__.local()) is not REMOTE:
            return list(local.run_with_ort_values(output_names, input_dict_ort_values, run_options))
        feed = {name: binding.as_input(name, value) for name, value in input_dict_ort_values.items()}
        return list(map(binding.as_ort_value, Method(self, "run")(output_names, feed, run_options)))

    def io_binding(self) -> Any:
        """A binding for host arrays and OrtValues. In the session's own workers it is ONNX Runtime's."""
        local = self.__gpupool__.local()
        return binding.IOBinding(self) if local is REMOTE else local.io_binding()

    def run_with_iobinding(self, iobinding: Any, run_options: RunOptions | None = None) -> None:
        if (local := self.__gpupool__.local()) is not REMOTE:
            local.run_with_iobinding(iobinding, run_options)
        elif isinstance(iobinding, binding.IOBinding) and iobinding._session is self:
            iobinding._replay(lambda names, feed: Method(self, "run")(names, feed, run_options))
        else:
            raise ValueError("a binding must be used with the session whose io_binding() made it")

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, *args: Any, **kwargs: Any
    ) -> Any:
        if (local := self.__gpupool__.local()) is not REMOTE:
            return local.create_ortvalue_from_shape_and_type(shape, element_type, device_type, *args, **kwargs)
        binding.require_host("the OrtValue", device_type)
        return binding.as_ort_value(np.zeros(shape, binding.numpy_dtype(element_type)))

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Loads the model again on other providers. Other processes' handles keep the session that they have."""
        recipe = Method(self, "_recipe_for")(providers, provider_options)
        if self.__gpupool__.local() is not REMOTE and not self._loaded_by:
            self._adopt(recipe.build())
        elif self._loaded_by:
            pool, name = self._loaded_by
            self._adopt(load_session(pool, recipe, name))
        else:
            raise RuntimeError("set_providers works only on the handle that a load gave, and not on a copy of it")

    def get_session_options(self) -> SessionOptions:
        """A copy of the options that the session was given."""
        return cast(SessionOptions, Method(self, "get_session_options")())

    def get_provider_graph_assignment_info(self) -> list[AssignedSubgraph]:
        return cast(list[AssignedSubgraph], Method(self, "get_provider_graph_assignment_info")())

    def end_profiling(self) -> str:
        """Ends profiling in one worker, and returns the name of its file."""
        return cast(str, Method(self, "end_profiling")())

    def get_profiling_start_time_ns(self) -> int:
        return cast(int, Method(self, "get_profiling_start_time_ns")())

    def get_tuning_results(self) -> Any:
        return Method(self, "get_tuning_results")()

    # These deal in objects of the worker's process, or would change only the one worker that got the call.
    get_input_epdevices = _in_worker("get_input_epdevices")
    get_input_memory_infos = _in_worker("get_input_memory_infos")
    get_output_memory_infos = _in_worker("get_output_memory_infos")
    release_captured_graph = _in_worker("release_captured_graph")
    run_with_ortvaluevector = _in_worker("run_with_ortvaluevector")
    set_ep_dynamic_options = _in_worker("set_ep_dynamic_options")
    set_tuning_results = _in_worker("set_tuning_results")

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
        if work.batcher is None or work.pin is not None:
            source = chunked_map(work, CallKind.STAR, feeds, is_lazy=True, wrap=lambda feed: (output_names, feed))
        else:
            source = batched_map(work, feeds, output_names)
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
        """Gives the real session, for a `method` that works only in the session's own workers."""
        if (local := self.__gpupool__.local()) is REMOTE:
            raise RuntimeError(
                f"{method} works only in the session's own workers, where its device is. Put the steps in a class "
                "and load that with pool.load or gpupool.preload, or in a function for the same pool to run."
            )
        return local

    def _current_signature(self) -> Signature:
        local = self.__gpupool__.local()
        described = self.__gpupool__.describe() if local is REMOTE else local
        signature: Signature | None = described.signature
        assert signature is not None
        return signature

    def _adopt(self, session: Any) -> None:
        """Makes this object stand for what a load gave: a handle, or in a worker the session itself."""
        is_handle = isinstance(session, Session)
        self.__gpupool__ = session.__gpupool__ if is_handle else _LocalReference(session)
        self._loaded_by = session._loaded_by if is_handle else None

    def __getattr__(self, name: str) -> Any:
        if name == "_loaded_by":
            return None
        if not name.startswith("__") and not hasattr(self, "__gpupool__"):
            raise AttributeError(f"{name!r} is not set, and InferenceSession.__init__ has not been called")
        return super().__getattr__(name)

    def _blank(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """Says how another process makes an empty object of the same class."""
        return object.__new__, (type(self),)

    def __reduce__(self) -> tuple[Any, ...]:
        blank, reference = self._blank(), self.__gpupool__.reduce()
        if blank == (object.__new__, (Session,)) and not vars(self):
            return arrive, (Session, *reference)
        # The last value sets the state, so that a subclass's `__setstate__` or `__setattr__` is not called.
        return _arrive_wrapped, (*blank, *reference), vars(self) or None, None, None, _set_attributes


def _arrive_wrapped(new: Callable[..., Session], given: tuple[Any, ...], *reference: Any) -> Session:
    """Unpickles a session that has attributes or is of a subclass. Even in its own worker it stays a wrapper."""
    session = new(*given)
    session._adopt(arrive(Session, *reference))
    return session


def _set_attributes(session: Session, attributes: dict[str, Any]) -> None:
    vars(session).update(attributes)


def load_session(pool: _Loader, recipe: Recipe, name: str | None) -> Session:
    model, options, providers, provider_options, *_ = recipe.args
    if not pool._builds_here():
        refuse_addresses(providers_as_dict(providers, provider_options), options or SessionOptions())
    source = model if isinstance(model, str) else "bytes"
    session: Session = pool._load(Session, recipe, name or f"a session of {source}")
    if isinstance(session, Session):  # in a task, the server's pool gives the local session
        session._loaded_by = pool, name
        if name is not None:  # the resident may have been loaded before, under another name
            session.__gpupool__.label(name)
    return session


def session_recipe(
    path_or_bytes: ModelSource,
    sess_options: SessionOptions | None,
    providers: Sequence[Any] | None,
    provider_options: Sequence[Mapping[str, Any]] | None,
    batching: Batching | None,
    warmup: Feed | Iterable[Feed] | None = None,
    graphs: Graphs = None,
    **keywords: Any,
) -> Recipe:
    """Checks a session's arguments, and gives the recipe from which each worker builds it."""
    if unknown := keywords.keys() - ORT_KEYWORDS:
        raise TypeError(f"a session has no option {min(unknown)!r}")
    keywords.pop("enable_fallback", None)  # either way, a session gets its provider or fails
    disabled = keywords.pop("disabled_optimizers", None)
    if isinstance(disabled, str):
        raise TypeError(f"disabled_optimizers must be a list, such as [{disabled!r}]")
    if disabled:
        keywords["disabled_optimizers"] = sorted(disabled)
    if graphs != "auto" and not isinstance(graphs, bool | None):
        raise ValueError(f"graphs must be True, False or 'auto', not {graphs!r}")
    if batching is not None and not isinstance(batching, Batching):
        raise TypeError(f"batching must be a gpupool.Batching, not {batching!r}")
    if isinstance(warmup, Iterable) and not isinstance(warmup, Mapping):
        feeds = list(warmup)
    else:
        feeds = [warmup] if warmup or isinstance(warmup, Mapping) else []
    if not all(isinstance(feed, Mapping) for feed in feeds):
        raise TypeError("warmup must be a feed, such as {'x': array}, or a list of feeds")
    model, options = locate_model(path_or_bytes), _twin(sess_options)
    # ONNX Runtime takes these two from the process that builds the session.
    if _depends_on_directory(model, options):
        keywords["directory"] = os.getcwd()
    if ort_watch.seed is not None:
        keywords["seed"] = ort_watch.seed
    arguments = model, options, providers, provider_options, batching, feeds, graphs
    return Recipe(_FACTORY, arguments, keywords)


def identity_of(recipe: Recipe) -> Recipe:
    """Gives what two loads must agree in to share a resident. The seed is left out, as web workers' seeds differ."""
    if not _is_session(recipe):
        return recipe
    model, options, providers, provider_options, *rest = recipe.args
    arguments = model_identity(model), options or SessionOptions(), providers_as_dict(providers, provider_options)
    return Recipe(_FACTORY, (*arguments, *rest), {key: value for key, value in recipe.kwargs.items() if key != "seed"})


def likeness_of(recipe: Recipe) -> Likeness | None:
    """Gives what a pool compares to find loads that can share one copy, or None if this is no pure session."""
    if not _is_session(recipe):
        return None
    model, options, *_ = recipe.args
    if purity.uses_other_files(model, options) or purity.is_random(model):
        return None
    version = source_version(os.fsencode(model), "file") if isinstance(model, str) else ""
    return Likeness(Hasher().hexdigest(identity_of(recipe)), version)


def _is_session(recipe: Recipe) -> bool:
    return isinstance(recipe.factory, str) and recipe.factory == _FACTORY


def _depends_on_directory(model: str | bytes, options: SessionOptions | None) -> bool:
    """Whether ONNX Runtime will open a relative path, as it does for the external data of a model given as bytes."""
    if isinstance(model, bytes) and EXTERNAL_DATA_MARK in model:
        return True
    return options is not None and not all(map(os.path.isabs, options.paths))


def _twin(options: object) -> SessionOptions | None:
    """Gives the options as gpupool's own `SessionOptions`, which can be pickled as ONNX Runtime's cannot."""
    if settings := ort_watch.settings_of(options):
        options = twin_of(settings._replace(calls=[(method, _plain(args)) for method, args in settings.calls]))
    if options is not None and not isinstance(options, SessionOptions):
        raise TypeError(f"sess_options must be a SessionOptions, not {type(options).__name__}")
    return options and options._copy()  # the session may be built again, after the program has changed them


def _plain(value: Any) -> Any:
    """Replaces OrtValues, which have no digest, with arrays."""
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return from_ort_value(value) if is_from_onnxruntime(type(value)) else value
