"""Frees a worker's sessions when its device is full or they are idle, and tells the coordinator which are loaded.

- The least recently used session goes first. Each session decides whether it can go now, and loads itself again at its
  next call (onnx/engine.py).
- Idle sessions are freed on the main thread, between calls, as freeing breaks a graph's capture that a task has begun.
"""

import ctypes
import math
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gpupool.protocol.messages import Freed
from gpupool.worker.health import is_device_full


class Freeable(ABC):
    """A session that can give its memory back."""

    resident: int | None = None  # the key of the resident that it belongs to; None if a call has built it
    is_loaded = True
    is_on_device = False
    used_at = 0.0  # when its last load or run ended
    load_seconds = 0.0  # how long its last load took

    @abstractmethod
    def free(self) -> bool:
        """Frees the session, unless it is in use. Returns whether it was freed. This never waits."""


class Room:
    """All the sessions of this process. Any thread may use it."""

    def __init__(self) -> None:
        self.unload_after = math.inf
        self.look_at = math.inf  # when `free_idle` is next due
        self.building: int | None = None  # the key of the resident whose factory is running
        self.send: Callable[[Freed], None] = lambda _: None
        self._sessions: list[weakref.ref[Freeable]] = []
        self._loading: list[Freeable] = []  # the freed sessions that are being loaded again
        self._told = Freed()  # the last message to the coordinator
        self._lock = threading.RLock()

    def add(self, session: Freeable) -> None:
        session.resident = self.building
        with self._lock:
            self._sessions = [*map(weakref.ref, self._all()), weakref.ref(session)]
        self._note_loaded(session)

    @contextmanager
    def loading_again(self, session: Freeable) -> Iterator[None]:
        """Tells the coordinator to time the block by `startup_timeout`, and not by the running call's `timeout`."""
        self._loading.append(session)
        self.tell()
        try:
            yield
        finally:
            self._loading.remove(session)
            self._note_loaded(session)
            self.tell(reloaded=session if session.is_loaded else None)

    def frees_for(self, error: BaseException) -> bool:
        """Frees one session on the device, if the error says that it is full. Returns whether one has gone."""
        on_device = (session for session in self._loaded() if session.is_on_device)
        return is_device_full(error) and self._after_freeing(any(session.free() for session in on_device))

    def clear_device(self) -> bool:
        """Frees every session on the device that can go. Returns whether any has."""
        return self._after_freeing(sum(session.free() for session in self._loaded() if session.is_on_device) > 0)

    def free_idle(self) -> None:
        now, self.look_at = time.monotonic(), math.inf
        idle = [session for session in self._loaded() if now >= session.used_at + self.unload_after]
        self._after_freeing(sum(session.free() for session in idle) > 0)
        for session in self._loaded():
            idle_since = now if session in idle else session.used_at  # one that could not go is tried again later
            self.look_at = min(self.look_at, idle_since + self.unload_after)

    def tell(self, reloaded: Freeable | None = None) -> None:
        """Tells the coordinator which residents have a freed session, if that has changed."""
        with self._lock:
            news = Freed(is_loading=bool(self._loading))
            for session in self._all():
                if not session.is_loaded and session.resident is not None:
                    news.residents[session.resident] = session.load_seconds
            if reloaded is not None:
                news.reloaded = reloaded.resident, reloaded.load_seconds
            if news != self._told:
                self._told = news
                self.send(news)

    def _all(self) -> list[Freeable]:
        return [session for each in self._sessions if (session := each()) is not None]

    def _loaded(self) -> list[Freeable]:
        """The loaded sessions, with the least recently used first."""
        return sorted((session for session in self._all() if session.is_loaded), key=lambda session: session.used_at)

    def _note_loaded(self, session: Freeable) -> None:
        session.used_at = time.monotonic()
        self.look_at = min(self.look_at, session.used_at + self.unload_after)

    def _after_freeing(self, has_freed: bool) -> bool:
        if has_freed:
            return_free_memory()
            self.tell()
        return has_freed


room = Room()


def return_free_memory() -> None:
    """Returns freed pages to the system. Loading a model makes a parsed copy of it, whose pages glibc would keep."""
    with suppress(AttributeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)
