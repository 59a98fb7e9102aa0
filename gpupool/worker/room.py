"""Frees a worker's sessions when its device is full or they are idle, and tells the coordinator which are loaded.

- The least recently used goes first. A session decides for itself whether it can go now, and loads itself again.
- Idle sessions are freed on the main thread, between calls, as freeing breaks a capture that a task may be making.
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

    resident: int | None = None  # the one that it is part of; None if a call has built it
    is_loaded = True
    is_on_device = False
    used_at = 0.0  # when its last load or run ended
    load_seconds = 0.0  # that its last load took

    @abstractmethod
    def free(self) -> bool:
        """Gives its memory back, unless something depends on it. Returns whether it has. It never waits."""


class Room:
    """All the sessions of this process. Any thread may use it."""

    def __init__(self) -> None:
        self.unload_after = math.inf
        self.look_at = math.inf  # when a session may have been idle for that long
        self.building: int | None = None  # the resident whose factory is running
        self.send: Callable[[Freed], None] = lambda _: None
        self._sessions: list[weakref.ref[Freeable]] = []
        self._loading: list[Freeable] = []  # one entry for each load again that is under way
        self._told = Freed()
        self._lock = threading.RLock()

    def add(self, session: Freeable) -> None:
        session.resident = self.building
        with self._lock:
            self._sessions = [*map(weakref.ref, self._all()), weakref.ref(session)]
        self._note_loaded(session)

    @contextmanager
    def loading_again(self, session: Freeable) -> Iterator[None]:
        """The block runs under `startup_timeout`, and does not count towards a call's `timeout`."""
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
            self.look_at = min(self.look_at, (now if session in idle else session.used_at) + self.unload_after)

    def tell(self, reloaded: Freeable | None = None) -> None:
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
    """Gives freed pages back to the system. glibc would keep those of the parsed copy that loading a model makes."""
    with suppress(AttributeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)
