"""Opens an ONNX Runtime session on the right provider, and runs it in the fastest way that is safe there.

An engine outlives its session. When worker/room.py asks, the engine frees the session, unless a run, a device tensor
or the session's own state depends on it. The engine's next use opens the session again.
"""

import inspect
import os
import re
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, chdir, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpupool import ort_watch
from gpupool.description import Finding
from gpupool.errors import StartupError
from gpupool.model import purity
from gpupool.model.interface import DeviceTensor, ModelMetadata, NodeArg, Signature, SparseTensor, element_dtype
from gpupool.model.options import Graphs, Providers, SessionOptions
from gpupool.protocol.messages import MOST_RUNS_AT_ONCE
from gpupool.values.exceptions import standing_for
from gpupool.worker.health import broke_device, is_out_of_memory
from gpupool.worker.kept import HeldModel
from gpupool.worker.onnx import binding, diagnosis, options, providers
from gpupool.worker.onnx.graphs import CapturedGraphs, warn_that_capture_is_off
from gpupool.worker.onnx.staging import OutputBuffers, Staging, worker_staging
from gpupool.worker.room import Freeable, return_free_memory, room

T = TypeVar("T")

# One of a worker's sessions uses its device at a time. Several GPU operators are not thread-safe, and an allocation
# breaks a capture that another thread is making.
_DEVICE_LOCK = threading.RLock()

OWNED_BY_ENGINE = "_gpupool_engine"  # an attribute, which tells an engine's session from a library's own


class Engine(Freeable):
    """One ONNX Runtime session. It takes prepared feeds, and one run at a time unless its device is the CPU."""

    def __init__(
        self,
        model: str | bytes,
        recorded: SessionOptions,
        asked: Providers,
        graphs: Graphs,
        directory: str | None = None,
        seed: int | None = None,
        **keywords: Any,
    ) -> None:
        """Opens the model with the `recorded` options on the providers `asked` for. `keywords` go to ONNX Runtime.

        The `directory` and the `seed` are those of the process that asked for the session.
        """
        if isinstance(model, str) and not os.path.isfile(model):
            raise standing_for("NoSuchFile", FileNotFoundError(f"there is no model file at {model}"))
        ort = diagnosis.import_onnxruntime()
        if isinstance(ort, Finding):
            raise StartupError(f"{ort.text} Fix: {ort.fix}")
        if seed not in (None, ort_watch.seed):  # setting it again would repeat the numbers that a GPU has drawn
            ort.set_seed(seed)
        self._ort: Any = ort
        self._keywords = keywords
        self._kept: list[Any] = []  # initializers, which ONNX Runtime does not copy
        self._graphs: CapturedGraphs | None = None
        self._staging: Staging | None = None
        self._output_buffers: OutputBuffers | None = None
        self._construct = ort.InferenceSession.__init__
        self._model = model if isinstance(model, bytes) else HeldModel(model)
        self._recorded = recorded
        self._graphs_asked_for = graphs
        started = time.monotonic()
        with nullcontext() if directory is None else chdir(directory):
            self.session = providers.start(ort, asked or recorded.added_providers, partial(self._open, model))
        self.load_seconds = time.monotonic() - started
        self.is_on_device = self.session.get_providers()[0] != providers.CPU
        self.device = providers.device_of(self.session.get_providers())
        self.signature = _signature(self.session)
        inputs, outputs = self.signature.inputs + self.signature.overridable_initializers, self.signature.outputs
        self.input_types = {arg.name: arg.type for arg in inputs}
        self.output_types = {arg.name: arg.type for arg in outputs}
        self.has_bfloat16 = any("bfloat16" in arg.type for arg in inputs + outputs)
        self._device_lock: AbstractContextManager[Any] = nullcontext() if self.device == "cpu" else _DEVICE_LOCK
        self.runs_at_once = _runs_at_once(self.session, recorded)
        self._take_staging()

        # The worker's hook on the constructor lists the model as a source for as long as the session's object lives.
        # So the first object is kept, and later ones are built without the hook, which would list the model again.
        self._first_session = self.session
        self._construct = inspect.unwrap(self._construct)
        self._loading = threading.RLock()  # held to load or free the session, and to add to `_users`
        self._users: list[None] = []  # one entry for each run that is under way
        self._outputs: weakref.WeakSet[Any] = weakref.WeakSet()  # the OrtValues that lie in the session's memory
        self._is_random = purity.is_random(model)
        self._must_stay = (  # opening the session again would not give the same session
            purity.uses_other_files(model, recorded)
            or (self._is_random and purity.names_a_seed(model))
            or recorded._has_initializers  # the program may refill those arrays
            or (isinstance(self._model, HeldModel) and not self._model.is_in_place())
        )
        room.add(self)

    def _take_staging(self) -> None:
        if self.device == "cuda":
            self._staging = worker_staging()
            if providers.checks_output_buffers(self._ort):
                self._output_buffers = OutputBuffers(self._staging, self.signature)

    def free(self) -> bool:
        if self._must_stay or (self._is_random and ort_watch.seed is not None):  # its numbers would start again
            return False
        if isinstance(self._model, HeldModel) and self._model.overwritten():
            return False
        with ExitStack() as taken:
            for lock in (_DEVICE_LOCK, self._loading) if self.is_on_device else (self._loading,):
                if not lock.acquire(blocking=False):
                    return False
                taken.callback(lock.release)
            if self._users or self._outputs or not self.is_loaded:
                return False
            self.is_loaded = False
            self._graphs = self._output_buffers = self._staging = None
            vars(self.session).clear()  # frees the memory even if a traceback still refers to this object
            self._kept.clear()
        return True

    def _load_again(self) -> None:
        """Opens the same version of the model on the same providers. It runs no warm-up."""
        if self._is_random and ort_watch.seed is None:  # or the new session would draw the old one's numbers
            inspect.unwrap(self._ort.set_seed)(secrets.randbits(31))
        started, open_model = time.monotonic(), partial(self._open, chosen=self._chosen)
        with room.loading_again(self):
            try:
                session = open_model(self._model) if isinstance(self._model, bytes) else self._model.load(open_model)
                providers.require_active(self._ort, self.signature.providers[:1], session.get_providers())
            except Exception as error:
                self._graphs = None
                if is_out_of_memory(error):
                    diagnosis.explain(self._ort, self.signature.providers[0], error)
                raise
            self._take_staging()
            return_free_memory()
            self.session, self.is_loaded, self.load_seconds = session, True, time.monotonic() - started

    def lend_session(self) -> Any:
        """ONNX Runtime's own session, which is never freed from now on: a binding or a setting may depend on it."""
        self._must_stay = True
        return self._use(lambda: self.session, {})

    def _use(self, action: Callable[[], T], feed: Mapping[str, Any], may_repeat: bool = True) -> T:
        """Calls `action` with the session loaded, and again for as long as it lacks memory and some can be freed."""
        with self._device_lock:
            with self._loading:
                if not self.is_loaded:
                    self._load_again()
                self._users.append(None)
            try:
                while True:
                    try:
                        return action()
                    except Exception as error:
                        self._note_failure(error, feed)
                        if not (self.is_on_device and self._frees_memory_for(error) and may_repeat):
                            raise
            finally:
                self.used_at = time.monotonic()
                self._users.pop()

    def _frees_memory_for(self, error: Exception) -> bool:
        """After a lack of memory, frees another session, or else this one's graphs. Returns whether it freed any."""
        if room.frees_for(error):
            return True
        return self._graphs is not None and is_out_of_memory(error) and self._graphs.give_up_memory()

    def _open(self, model: str | bytes, chosen: Providers) -> Any:
        """Builds a session on these providers, with graphs if they are asked for and can be had."""
        self._chosen = chosen
        first = next(iter(chosen))
        graphs = first != providers.CPU and providers.graphs_asked_for(chosen, self._graphs_asked_for)
        if not graphs:
            return self._build(model, chosen, captures=False)
        obstacle = providers.why_no_capture(self._ort, first, self._recorded)
        if obstacle is None:
            try:
                session = self._build(model, chosen, captures=True)
            except Exception as error:
                if broke_device(error) or is_out_of_memory(error):
                    raise
                obstacle = f"ONNX Runtime refuses it: {error}"  # for control flow, or for nodes on the CPU
            else:
                if session.get_providers()[0] == first:
                    self._graphs = CapturedGraphs(self._ort, session, only_if_faster=graphs == "auto")
                return session
        session = self._build(model, chosen, captures=False)
        warn_that_capture_is_off(obstacle)
        return session

    def _build(self, model: str | bytes, chosen: Providers, captures: bool) -> Any:
        """Calls ONNX Runtime's constructor, and again for as long as the device is full and a session can be freed."""
        ort, on_cpu = self._ort, next(iter(chosen)) == providers.CPU
        settings = options.for_session(ort, self._recorded, self._kept, on_cpu, captures)
        listed = list(providers.with_capture(chosen, captures).items())
        with nullcontext() if on_cpu else _DEVICE_LOCK:
            while True:
                session = object.__new__(ort.InferenceSession)  # under `patch`, calling the class gives one of ours
                setattr(session, OWNED_BY_ENGINE, True)
                try:
                    self._construct(session, model, settings, listed, enable_fallback=False, **self._keywords)
                    break
                except Exception as error:
                    if on_cpu or not room.frees_for(error):
                        raise
        session.disable_fallback()
        return session

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Memory for an input that is about to be filled. Another thread may ask for it during a run."""
        staging = self._staging
        return np.empty(shape, dtype) if staging is None else staging.empty(shape, dtype)

    def page_locked(self, feed: dict[str, Any]) -> dict[str, Any]:
        """The feed, copied to page-locked memory where that helps. Another thread may call this during a run."""
        if (staging := self._staging) is None:
            return feed
        return {name: staging.copy_in(value) for name, value in feed.items()}

    def run(
        self,
        names: Sequence[str],
        feed: dict[str, Any],
        run_options: Any = None,
        *,
        uses_staging: bool = False,
        capture_now: bool = False,
    ) -> list[Any]:
        """Runs the model once.

        With `uses_staging`, outputs may lie in page-locked staging. They stay valid for as long as any view of them
        lives, but no other run can use that memory meanwhile. So staging suits the pipeline, which copies the outputs
        and drops them, and not a user's code, which may keep them.

        With `capture_now`, a session that has graphs captures this feed's shapes without waiting for them to recur.
        """
        return self._use(partial(self._run, names, feed, run_options, uses_staging, capture_now), feed)

    def _run(
        self, names: Sequence[str], feed: dict[str, Any], run_options: Any, uses_staging: bool, capture_now: bool
    ) -> list[Any]:
        if self._staging is not None:
            self._staging.replenish()
        if self._graphs is not None:
            if run_options is None and not self.has_bfloat16:
                run_plainly = partial(self._run_plainly, names, feed, None, uses_staging)
                return self._graphs.run(names, feed, run_plainly, self._staging if uses_staging else None, capture_now)
            self._graphs.note_run(feed)
        return self._run_plainly(names, feed, run_options, uses_staging)

    def warm_up(self, names: Sequence[str], feed: dict[str, Any]) -> None:
        self.run(names, feed, uses_staging=True, capture_now=True)

    def _run_plainly(self, names: Sequence[str], feed: dict[str, Any], given: Any, uses_staging: bool) -> list[Any]:
        """Runs the model with no graph, and with the run options that were `given`."""
        run_options = None if given is None and self._graphs is None else self._run_options(given)
        if self.has_bfloat16:
            inputs = binding.as_inputs(feed, self.device)
            gives_bfloat16 = any("bfloat16" in self.output_types.get(name, "") for name in names)
            outputs = binding.run_with_bfloat16(self._ort, self.session, names, inputs, gives_bfloat16, run_options)
        elif uses_staging and self._output_buffers is not None:
            outputs = self._run_into_staging(self._output_buffers, names, feed, run_options)
        else:
            outputs = self._run_unbound(names, feed, run_options)
        # ONNX Runtime downloads an input that is also an output without waiting for its upload.
        for place, name in enumerate(names):
            if name in feed and isinstance(outputs[place], np.ndarray):
                outputs[place] = binding.host_copy(feed[name])
        return outputs

    def _run_unbound(self, names: Sequence[str], feed: dict[str, Any], run_options: Any) -> list[Any]:
        """Runs the model into arrays that ONNX Runtime allocates."""
        if DeviceTensor in map(type, feed.values()):
            feed = binding.as_inputs(feed, self.device)
        return list(map(_picklable, self.session.run(names, feed, run_options)))

    def _run_into_staging(
        self, known: OutputBuffers, names: Sequence[str], feed: dict[str, Any], run_options: Any
    ) -> list[Any]:
        """Runs the model into page-locked arrays if its outputs' shapes are `known`, and otherwise learns them."""
        key = binding.shape_key(names, feed)
        if key is None:
            return self._run_unbound(names, feed, run_options)
        if (outputs := known.buffers(key)) is not None:
            try:
                if binding.run_into(self._ort, self.session, names, feed, outputs, run_options):
                    return outputs
            except Exception as error:  # perhaps an output has another shape this time
                if broke_device(error):
                    raise
        outputs = self._run_unbound(names, feed, run_options)
        known.learn(key, names, feed, outputs)
        return outputs

    def run_on_device(self, names: Sequence[str], feed: dict[str, Any], run_options: Any = None) -> list[Any]:
        """Like `run`, but numeric outputs stay on the device, as `DeviceTensor`s."""
        return self._use(partial(self._run_on_device, names, feed, run_options), feed)

    def _run_on_device(self, names: Sequence[str], feed: dict[str, Any], run_options: Any) -> list[Any]:
        if self._graphs is not None and self.device == "cuda":
            self._graphs.stop("run_on_device is used, whose outputs a replay could overwrite")
        types = [self.output_types.get(name, "tensor(") for name in names] + [self.input_types[name] for name in feed]
        if any(not each.startswith("tensor(") or "string" in each for each in types):  # IOBinding takes none of those
            outputs = self._run(names, feed, run_options, uses_staging=False, capture_now=False)
            return [self.to_device(output) if binding.is_numeric(output) else output for output in outputs]
        if self._graphs is not None:
            self._graphs.note_run(feed)
        tensors = binding.run_bound(self._ort, self.session, names, feed, self.device, self._run_options(run_options))
        self._outputs.update(tensor._value for tensor in tensors)
        return tensors

    def run_directly(self, method: str, run_options: Any, run: Callable[[Any, Any], T], may_repeat: bool = False) -> T:
        """Guards a run by one of ONNX Runtime's own methods, on values that gpupool does not see.

        `run` is given ONNX Runtime's session and run options. By default it is not repeated after a full device, as
        the failed run may have written to a buffer that is also one of its inputs.
        """
        session = self.lend_session()
        if self._graphs is not None:
            self._graphs.stop(f"{method} is used, whose values a replay could overwrite")
        return self._use(lambda: run(session, self._run_options(run_options)), {}, may_repeat)

    def to_device(self, array: Any) -> DeviceTensor:
        """Uploads a constant once, for any number of runs."""
        return self._use(partial(binding.upload, self._ort, array, self.device), {})

    def _note_failure(self, error: Exception, feed: Mapping[str, Any]) -> None:
        """Tells the graphs of a failed run, and adds its likely causes to its error."""
        if self._graphs is not None:
            self._graphs.note_failure()
        for name, value in feed.items():  # ONNX Runtime's own message does not say which input has a wrong dtype
            wanted = element_dtype(self.input_types[name]) if isinstance(value, np.ndarray) else None
            if wanted is not None and value.dtype != wanted and value.dtype.kind not in "OU":
                fix = f"convert it with .astype('{wanted}')"
                error.add_note(f"Input {name!r} is {value.dtype}, but the model takes {wanted}: {fix}.")
        # cuDNN and kernels load only when they are first needed.
        lacks_library = re.search("cudnn|no kernel image", str(error), re.IGNORECASE)
        if self.device == "cuda" and (lacks_library or is_out_of_memory(error)):
            diagnosis.explain(self._ort, self.signature.providers[0], error)

    def _run_options(self, given: Any) -> Any:
        return options.for_plain_run(self._ort, given, has_graphs=self._graphs is not None)


def _runs_at_once(session: Any, recorded: SessionOptions) -> int:
    """How many runs may overlap. The built-in CPU operators are thread-safe, and a small run leaves cores idle."""
    if session.get_providers() != [providers.CPU] or recorded.has_own_operators:
        return 1
    return MOST_RUNS_AT_ONCE if session.get_session_options().intra_op_num_threads > 1 else 1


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


def _picklable(output: Any) -> Any:
    """An output in a form that pickles. Only ONNX Runtime's sparse tensors need replacing."""
    if type(output).__name__ != "SparseTensor":
        return output
    return SparseTensor(output.values().copy(), output.get_coo_data().indices().copy(), output.dense_shape())
