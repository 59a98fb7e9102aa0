"""Makes the sessions that libraries build live in a pool.

ONNX Runtime's class stays in its place, so it does not matter who has imported or subclassed it, or when. While a
patch is on, the class's `__new__` returns an instance of a subclass whose methods are gpupool's.
"""

import functools
import inspect
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any, Self

from gpupool import context, ort_watch
from gpupool.batching.options import Batching
from gpupool.client.handles.session import ORT_KEYWORDS, Session, load_session, session_recipe
from gpupool.client.pool import Pool
from gpupool.client.shared.pool import SharedPool, shared

_patches: list["Patch"] = []  # the patches that are on; new sessions follow the last


class Patch:
    """What `patch` returns. The patch is on already, and leaving a `with` block ends it."""

    def __init__(self, providers: Sequence[Any] | None, batching: Batching | None, pool: Pool | None) -> None:
        self.providers, self.batching, self.pool = providers, batching, pool

    def __enter__(self) -> Self:
        if self not in _patches:
            _patches.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self in _patches:
            _patches.remove(self)


def patch(providers: Sequence[Any] | None = None, batching: Batching | None = None, pool: Pool | None = None) -> Patch:
    """From now on, the ONNX Runtime sessions that any library builds in this process live in the server's pool.

    It applies to all threads, and not to sessions that exist already. Call it before ONNX Runtime is imported, so that
    it can turn off the telemetry thread, which makes a forked process hang at exit. As a context manager, the patch
    ends with its block. Sessions that were built meanwhile stay in the pool.

    Args:
        providers: Replace those that a library asks for, as when it has hard-coded the CPU.
        batching: For every session. Names that a model has no input of are left out, and a model that cannot be
            batched runs singly.
        pool: By default, `gpupool.shared()`.
    """
    if providers is not None and (isinstance(providers, str) or not isinstance(providers, Sequence)):
        raise TypeError(f"providers must be a list, such as ['CUDAExecutionProvider'], not {providers!r}")
    if batching is not None and not isinstance(batching, Batching):
        raise TypeError(f"batching must be a gpupool.Batching, not {batching!r}")
    if pool is not None and not isinstance(pool, Pool):
        raise TypeError(f"pool must be a gpupool.Pool or what gpupool.shared() returns, not {pool!r}")
    if not ort_watch.imported():
        # Its telemetry thread would make a forked web worker hang at exit.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    ort_watch.when_imported(_install)
    return Patch(None if providers is None else list(providers), batching, pool).__enter__()


class _Pooled(Session):
    """A session built under a patch. This class comes after a library's subclass, and before ONNX Runtime's."""

    __slots__ = ("_patch",)
    _patch: Patch
    _asked_for: type  # the class that the library called

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        settings = self._patch
        if unknown := sorted(kwargs.keys() - ORT_KEYWORDS):
            logging.getLogger("gpupool").warning("InferenceSession ignores %s, as ONNX Runtime does", unknown)
        if settings.providers is not None:
            providers, provider_options = settings.providers, None
        known = {name: kwargs[name] for name in kwargs.keys() & ORT_KEYWORDS}
        recipe = session_recipe(path_or_bytes, sess_options, providers, provider_options, settings.batching, **known)
        if settings.batching is not None:
            recipe.kwargs["batches_if_it_can"] = True
        pool = settings.pool or shared()
        # A worker of this pool uses the resident that the callers share. Another pool's worker builds its own session.
        is_in_own_pool = isinstance(pool, SharedPool) and pool._link.is_own_pool
        builds_here = context.worker is not None and not is_in_own_pool
        self._adopt(recipe.build() if builds_here else load_session(pool, recipe, None))

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        if self._patch.providers is None:
            Session.set_providers(self, providers, provider_options)

    def _blank(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """Says how unpickling makes the empty object, without ONNX Runtime unless a library's subclass needs it."""
        if self._asked_for is ort_watch.imported().InferenceSession:
            return object.__new__, (Session,)
        return _new_pooled, (self._asked_for, Patch(self._patch.providers, self._patch.batching, None))


@functools.cache
def _pooled_class(asked_for: type) -> type:
    """A subclass of `asked_for`, with the same name, that has `_Pooled` ahead of ONNX Runtime's own class."""
    root = _onnxruntimes_class(asked_for)
    bases = (_Pooled, root) if asked_for is root else (asked_for, _pooled_class(root))
    members = {"_asked_for": asked_for, "__module__": asked_for.__module__, "__qualname__": asked_for.__qualname__}
    return type(asked_for)(asked_for.__name__, bases, members)


def _onnxruntimes_class(kind: type) -> Any:
    """Finds ONNX Runtime's own session class among the bases, as a library may have replaced the module's name."""
    namesakes = (base for base in reversed(kind.__mro__) if base.__name__ == "InferenceSession")
    return next(base for base in namesakes if base.__module__.startswith("onnxruntime."))


def _new_pooled(asked_for: Any, settings: Patch) -> _Pooled:
    session: _Pooled = object.__new__(asked_for if issubclass(asked_for, _Pooled) else _pooled_class(asked_for))
    session._patch = settings
    return session


@functools.cache
def _install(ort: Any) -> None:
    """Changes ONNX Runtime's session and binding classes for good. They act as before while no patch is on."""
    root = _onnxruntimes_class(ort.InferenceSession)

    def new_session(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        for settings in _patches[-1:]:  # one read, as another thread may end the patch at any moment
            return _new_pooled(cls, settings)
        return _new_pooled(cls, Patch(None, None, None)) if issubclass(cls, _Pooled) else object.__new__(cls)

    def new_binding(cls: type, /, session: Any = None) -> Any:
        return session.io_binding() if isinstance(session, Session) else object.__new__(cls)

    # A subclass may name its base, as in `InferenceSession.run(self, ...)`, in place of `super()`.
    for name, method in inspect.getmembers(root, inspect.isfunction):
        if (name == "__init__" or not name.startswith("_")) and hasattr(_Pooled, name):
            setattr(root, name, _forwarding(name, method))
    new_session.__signature__ = inspect.signature(root.__init__)  # type: ignore[attr-defined]
    root.__new__ = staticmethod(new_session)
    plain_init = ort.IOBinding.__init__
    ort.IOBinding.__new__ = staticmethod(new_binding)
    ort.IOBinding.__init__ = lambda self, session: None if isinstance(session, Session) else plain_init(self, session)


def _forwarding(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps one of ONNX Runtime's methods, so that on a pooled session it runs gpupool's."""

    @functools.wraps(method)
    def forward(session: object, /, *args: Any, **kwargs: Any) -> Any:
        return (getattr(_Pooled, name) if isinstance(session, _Pooled) else method)(session, *args, **kwargs)

    return forward
