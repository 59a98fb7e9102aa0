"""Carries an exception from a worker to a caller, as itself where that is possible and safe."""

import sys
import traceback
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from typing import Any, NamedTuple, cast

from msgspec import msgpack

from gpupool import errors
from gpupool.checks import public
from gpupool.protocol.messages import Failure, pack
from gpupool.values.modules import MAIN_NAMES
from gpupool.values.pickling import Pickled, Pickler, Reduced, is_from_onnxruntime, unpickle
from gpupool.values.script import withdrawn

_GPU_LIBRARIES = ("onnxruntime", "torch", "cupy")


@public
class WorkerLost(errors.GpuPoolError, BrokenProcessPool):
    """The worker died while it ran this call. The pool itself carries on."""


# The error for each kind of `Failure`.
_FAILURES: dict[str, type[Exception]] = {
    "startup": errors.StartupError,
    "lost": WorkerLost,
    "timeout": errors.TaskTimeout,
    "broken": errors.PoolBroken,
    "overloaded": errors.Overloaded,
    "cancelled": CancelledError,
    "invalid": ValueError,
    "deadlock": errors.GpuPoolError,
}
_ORT_CLASS = "_onnxruntime_class"  # the attribute in which `standing_for` marks an error
_MAX_TEXT = 16 << 10  # in a Failure, which rides in a message


class _Packed(NamedTuple):
    """An exception as it travels: as text, which any process can read, and if possible as a pickle too."""

    type_name: str
    message: str
    traceback: str
    pickle: tuple[bytes, list[bytearray]] | None  # a stream and its buffers
    # A module that the caller must already have: importing it might load a GPU library there.
    risky_module: str | None
    ort_class: str | None  # the name of the class by which ONNX Runtime's users would catch it


def standing_for(ort_class: str, error: Exception) -> Exception:
    """Marks an error that gpupool raises where ONNX Runtime would have raised one of that class."""
    vars(error)[_ORT_CLASS] = ort_class
    return error


def pack_exception(error: BaseException, recipient: int | None) -> bytes:
    if isinstance(error, NameError) and error.name in withdrawn:
        error.add_note(
            f"The script has deleted {error.name!r} or given it a new value, so the worker has dropped the old one. "
            "For a call to bring the new value, its function must refer to that global."
        )
    return pack(_pack(error, recipient))


def failure_from(kind: Any, error: BaseException) -> Failure:
    """A failure of bounded size, whose cause is `error`."""
    packed = _pack(error, None)
    packed = packed._replace(message=packed.message[:_MAX_TEXT], traceback=packed.traceback[-_MAX_TEXT:])
    if len(pack(packed)) > 16 * _MAX_TEXT:
        packed = packed._replace(pickle=None)
    name = "an error" if type(error) is errors.StartupError else packed.type_name
    return Failure(kind, f"{name}: {packed.message}", pack(packed))


def unpack_exception(data: bytes) -> BaseException:
    """The exception itself, or else a `RemoteError`. Its `__cause__` shows the worker's traceback."""
    from multiprocessing.pool import RemoteTraceback  # type: ignore[attr-defined]  # slow to import

    packed = msgpack.decode(data, type=_Packed)
    text = packed.type_name, packed.message, packed.traceback
    error: BaseException = _make_error(packed.ort_class, errors.RemoteError, *text)
    if packed.pickle and (packed.risky_module is None or packed.risky_module in sys.modules):
        try:
            error = unpickle(Pickled(*packed.pickle))
        except Exception as reason:
            error.add_note(f"It could not be rebuilt in this process: {reason!r}")
    error.__cause__ = RemoteTraceback(f'\n"""\n{packed.traceback}"""')
    return error


def exception_for(failure: Failure) -> BaseException:
    """What the caller raises for a failure that the pool has reported."""
    cause = None if failure.cause is None else unpack_exception(failure.cause)
    if failure.kind == "raised" and cause is not None:
        return cause
    ort_class = vars(cause).get(_ORT_CLASS) if failure.kind == "startup" and cause is not None else None
    error = _make_error(ort_class, _FAILURES[failure.kind], failure.message)
    error.__cause__ = cause
    return error


def _make_error(ort_class: str | None, kind: Any, *args: Any) -> Exception:
    """An error of `kind`, which is also of ONNX Runtime's class if this process has imported that."""
    if ort_class is None:
        return cast(Exception, kind(*args))
    theirs = getattr(sys.modules.get("onnxruntime.capi.onnxruntime_pybind11_state"), ort_class, None)
    return standing_for(ort_class, (kind if theirs is None else _joint_class(kind, theirs))(*args))


@cache
def _joint_class(ours: type[Exception], theirs: type[Exception]) -> type[Exception]:
    def reduce(error: Exception) -> tuple[Any, ...]:
        return _make_error, (theirs.__name__, ours, *error.args), vars(error)

    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__, "__reduce__": reduce})


def describe(error: BaseException) -> str:
    """The message and notes, even of an exception whose `__str__` fails."""
    summary = traceback.TracebackException(type(error), error, None, compact=True)
    return printable("\n".join([str(summary), *map(str, getattr(error, "__notes__", ()))]))


def printable(text: str) -> str:
    """The text with any lone surrogate escaped, as a message can hold only valid UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _pack(error: BaseException, recipient: int | None) -> _Packed:
    kind = type(error)
    package = kind.__module__.partition(".")[0]
    risky = package not in sys.stdlib_module_names and any(name in sys.modules for name in _GPU_LIBRARIES)
    pickled = _faithful_pickle(error, recipient)
    return _Packed(
        kind.__name__,
        describe(error),
        printable("".join(traceback.format_exception(error))),
        pickled and (pickled.stream, [bytearray(buffer.raw()) for buffer in pickled.buffers]),
        kind.__module__ if risky and package != "gpupool" and package not in MAIN_NAMES else None,
        next((base.__name__ for base in kind.__mro__ if is_from_onnxruntime(base)), vars(error).get(_ORT_CLASS)),
    )


def _faithful_pickle(error: BaseException, recipient: int | None) -> Pickled | None:
    """A pickle of the error that can be loaded, if possible with the same class and message. None if none is safe."""
    # SystemExit would end the caller, and unpickling ONNX Runtime's errors would import it there.
    is_theirs = any(map(is_from_onnxruntime, type(error).__mro__)) and _ORT_CLASS not in vars(error)
    if not isinstance(error, Exception) or is_theirs:
        return None
    loadable = None
    # The second way skips the constructor, which may not take the exception's own `args`.
    for candidate in (error, Reduced(_rebuild, (type(error), error.args, vars(error)))):
        try:
            pickled = Pickler(recipient).pickle(candidate)
            copy = unpickle(pickled)
        except Exception:
            continue
        if type(copy) is type(error) and describe(copy) == describe(error):
            return pickled
        loadable = loadable or pickled  # its message may only differ in an object's address
    return loadable


def _rebuild(kind: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    builtin.__init__(error, *args)
    vars(error).update(attributes)
    return error
