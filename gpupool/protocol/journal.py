"""A worker's record of its work, in shared memory that outlives it.

Each dispatch has a page. The worker marks the item that it is running and appends each outcome there, and
the coordinator reads the page whether the worker finished or died. So a crash loses no finished item, and
blames only the running one. The coordinator also finds a timeout there, with no help from the worker.

- A page's progress is one aligned word, stored after the outcome that it counts: a kill cannot tear it.
- A page's ticket lies in an eventfd. Whoever reads it first has the dispatch: the worker to run it, or
  the coordinator to take it back. Neither ever waits for the other.
- Pages are reused, and a worker must not read the ticket of a later dispatch. So the worker marks the page while it
  claims, and reads the eventfd only if the page still offers its own ticket. The coordinator withdraws the offer before
  it takes a ticket back, and makes no new offer on a marked page.
- A session's item may be deferred: it has run, and its outcome is recorded while the next item runs.
- While `halt` is set the worker begins no item, so it can be killed for the item that it is in, or be told
  where to stop.

The coordinator reads a page while the worker writes it, so the order in which stores are seen matters.

- The worker stores an outcome or a time before the progress that tells of it, and the coordinator loads them in
  the opposite order. x86 keeps both orders by itself. ARM needs a fence between the two, on each side.
- The worker stores its progress and then loads `halt`; the coordinator stores `halt` and then loads the progress.
  Every processor may let such a load overtake the store, so both sides need a fence. Then at least one side sees
  the other's store.
  On x86 the coordinator has the kernel fence the worker, where it can, which spares each item a tenth of its cost.
- The mark and the offer are fenced in the same way, always by each side itself.
- `halt` and the place to stop share a word, so the worker cannot see one without the other.
- All else passes through a system call, such as the ticket or a message, which orders it.
"""

import ctypes
import math
import mmap
import os
import time
from _thread import allocate_lock
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct

from gpupool.protocol.host import create_memfd
from gpupool.protocol.messages import MOST_RUNS_AT_ONCE, packed_array

PAGES = MOST_RUNS_AT_ONCE + 2  # for the running dispatches, a staged one, and a spare in place of a marked page
_PAGE_SIZE = 10 << 20  # MAX_CHUNK outcomes of the largest inline size; only what is written takes memory
_HEADER = 64
_BLANK = bytes(_HEADER)
# The header's words. The coordinator writes the last two; `Position` and `Harvest` explain most of the others.
_PROGRESS, _SINCE, _LENDS, _CLAIMED, _CLAIMING, _OFFERED, _ORDERS = range(7)
_HALT = 1  # the lowest bit of the coordinator's orders; above it is the number of items to stop at, or 0
# The progress word, from its lowest bit: the phase, the items done, the items deferred, and the bytes used.
_ONE_DONE, _ONE_DEFERRED, _USED_SHIFT = 1 << 2, 1 << 16, 32
_PHASE_BITS, _DONE_BITS, _DEFERRED_BITS = 3, 0xFFFC, 0xFFFF0000
_ALL_BUT_PHASE = ~_PHASE_BITS
_REORDERS_FREELY = os.uname().machine != "x86_64"
# The number of the membarrier system call, and its commands GLOBAL_EXPEDITED and REGISTER_GLOBAL_EXPEDITED.
_MEMBARRIER_ON_X86, _FENCE_THOSE_ENROLLED, _ENROL = 324, 2, 4
_SET, _CLEAR = b"\1", b"\0"


def _membarrier(command: int) -> bool:
    """Makes the system call. Returns False on other processors than x86, and where a sandbox refuses it."""
    return not _REORDERS_FREELY and not ctypes.CDLL(None).syscall(_MEMBARRIER_ON_X86, command, 0, 0)


def _fence() -> None:
    """Keeps all earlier loads and stores ahead of all later ones.

    Python has no fence, but releasing a lock and taking it again is one. On x86 each is a locked instruction. On
    ARMv8 they are a store-release and a load-acquire, which nothing crosses in that order.
    """
    lock = allocate_lock()
    lock.acquire(False)
    lock.release()
    lock.acquire(False)


class Phase(IntEnum):
    """What a worker is doing with its current item."""

    BETWEEN = 0  # no item has begun, or the last one's run is over
    PREPARING = 1  # unpickling the function, which may import for a long time
    RUNNING = 2


class Position(NamedTuple):
    """How far a worker has come with a dispatch. A batch counts as one item."""

    done: int  # items whose outcomes are in the page
    deferred: int  # items after those that have run, and have no outcome yet
    phase: int  # of the item after all those
    since: float  # when the last phase began, on the monotonic clock that all processes share

    @property
    def item(self) -> int:
        """The number of the item that `phase` is about."""
        return self.done + self.deferred

    @property
    def under_way(self) -> int:
        """How many items have begun and have no outcome yet."""
        return self.deferred + (self.phase != Phase.BETWEEN)


class Harvest(Struct):
    """What the coordinator has read from a page."""

    done: int  # outcomes in the page so far
    used: int  # the bytes that they take there
    new: int  # how many of those outcomes have come since the earlier harvest
    outcomes: bytes  # the new ones, as a msgpack array
    lends: int  # the bytes that all the page's outcomes have in the worker's segment
    claimed_at: float  # 0 if the worker has not claimed the dispatch


class Page:
    """The journal's record of one dispatch at a time. No method of the coordinator's side blocks."""

    def __init__(self, number: int, memory: memoryview, ticket_fd: int, is_enrolled: bool) -> None:
        """`is_enrolled` says that the kernel will fence this process whenever the coordinator asks."""
        self.number = number
        self._header = memory[:_HEADER]
        self._words = memory[:_HEADER].cast("Q")
        self._times = memory[:_HEADER].cast("d")
        self._body = memory[_HEADER:]
        self._ticket_fd = ticket_fd
        self._fences_itself = not is_enrolled
        held = allocate_lock()  # releasing this lock and taking it again is a cheaper `_fence`
        held.acquire()
        self._release, self._acquire = held.release, held.acquire

    def close(self) -> None:
        for view in (self._words, self._times, self._header, self._body):
            view.release()

    def _take_ticket(self) -> bool:
        try:
            os.eventfd_read(self._ticket_fd)
        except BlockingIOError:
            return False
        return True

    # The coordinator's side

    def offer(self, ticket: int, spare: "Page") -> "Page":
        """Offers a dispatch on this free page, or on `spare` if the worker has marked this one. Returns the page."""
        page = spare if self._words[_CLAIMING] else self
        page._header[:] = _BLANK
        page._words[_OFFERED] = ticket
        os.eventfd_write(page._ticket_fd, ticket)
        return page

    def take_back(self) -> bool:
        """Withdraws the dispatch. Returns False if the worker has claimed it."""
        self._words[_OFFERED] = 0
        _fence()
        return self._take_ticket()

    def claimed_at(self) -> float:
        """Returns when the worker claimed the dispatch, or 0 if it has not."""
        return self._times[_CLAIMED]

    def halt(self, halted: bool) -> None:
        """Keeps the worker from beginning an item, or lets it go on."""
        self._words[_ORDERS] = self._words[_ORDERS] & ~_HALT | halted
        _fence()
        if halted:
            _membarrier(_FENCE_THOSE_ENROLLED)

    def cut_short(self) -> int:
        """Has the worker stop after its current item. Returns how many items it will then have done."""
        self.halt(True)
        cutoff = self.progress().item + 1
        self._words[_ORDERS] = cutoff << 1
        return cutoff

    def progress(self) -> Position:
        word = self._words[_PROGRESS]
        if _REORDERS_FREELY:
            _fence()
        done, deferred = (word & _DONE_BITS) >> 2, (word & _DEFERRED_BITS) >> 16
        return Position(done, deferred, word & _PHASE_BITS, self._times[_SINCE])

    def harvest(self, earlier: Harvest | None = None) -> Harvest:
        """Reads the outcomes, or only those since an earlier harvest."""
        word = self._words[_PROGRESS]
        if _REORDERS_FREELY:
            _fence()
        done, used = (word & _DONE_BITS) >> 2, word >> _USED_SHIFT
        new, start = (done, 0) if earlier is None else (done - earlier.done, earlier.used)
        outcomes = packed_array(new, self._body[start:used])
        return Harvest(done, used, new, outcomes, self._words[_LENDS], self._times[_CLAIMED])

    # The worker's side

    def claim(self, ticket: int) -> bool:
        """Takes the dispatch, to run it. Returns False if the coordinator has taken it back."""
        words = self._words
        words[_CLAIMING] = 1
        self._release()  # as `_fence`, but cheaper
        self._acquire()
        if is_mine := words[_OFFERED] == ticket and self._take_ticket():
            self._times[_CLAIMED] = time.monotonic()
        words[_CLAIMING] = 0
        return is_mine

    def begin(self, phase: int) -> bool:
        """Marks the start of a phase. Returns False if the rest of the dispatch has been given to other workers."""
        words = self._words
        self._times[_SINCE] = time.monotonic()
        if _REORDERS_FREELY:
            _fence()
        words[_PROGRESS] = words[_PROGRESS] & _ALL_BUT_PHASE | phase
        if self._fences_itself:
            self._release()  # as `_fence`, but cheaper
            self._acquire()
        if words[_ORDERS] and 0 < self._await_orders() <= self.progress().item:  # the dispatch was cut short
            words[_PROGRESS] &= _ALL_BUT_PHASE
            return False
        return True

    def restart_clock(self) -> None:
        """Gives the running item its whole `timeout` again."""
        self._times[_SINCE] = time.monotonic()
        _fence()
        self._await_orders()

    def _await_orders(self) -> int:
        """Waits while the worker is halted, and returns the number of items to stop at, or 0."""
        while (orders := self._words[_ORDERS]) & _HALT:
            time.sleep(0.001)
        return orders >> 1

    def pause(self) -> None:
        """Pauses the running item while other dispatches run. Until `begin`, no crash or timeout counts against it."""
        self._times[_SINCE] = math.inf
        if _REORDERS_FREELY:
            _fence()
        self._words[_PROGRESS] &= _ALL_BUT_PHASE

    def defer(self) -> None:
        """Notes that the running item has run, and that `record` will follow."""
        self._times[_SINCE] = time.monotonic()
        if _REORDERS_FREELY:
            _fence()
        self._words[_PROGRESS] = (self._words[_PROGRESS] & _ALL_BUT_PHASE) + _ONE_DEFERRED

    def lent(self) -> int:
        """Returns the bytes that the page's outcomes have in the worker's segment."""
        return self._words[_LENDS]

    def record(self, outcome: bytes, lends: int) -> int:
        """Gives the oldest deferred item, or else the running one, its outcome. Returns the bytes now in the page.

        `lends` is how many bytes that outcome has in the worker's segment.
        """
        words = self._words
        word = words[_PROGRESS]
        word = word - _ONE_DEFERRED if word & _DEFERRED_BITS else word & _ALL_BUT_PHASE
        start = word >> _USED_SHIFT
        end = start + len(outcome)
        self._body[start:end] = outcome
        if lends:
            words[_LENDS] += lends
        if _REORDERS_FREELY:
            _fence()
        words[_PROGRESS] = word + _ONE_DONE + (len(outcome) << _USED_SHIFT)
        return end


def create_journal() -> list[int]:
    """Returns the descriptors of a new journal: its memory, then each page's eventfd."""
    memory = create_memfd("gpupool-journal")
    os.ftruncate(memory, PAGES * _PAGE_SIZE)
    return [memory, *(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK) for _ in range(PAGES))]


def open_journal(fds: list[int], as_worker: bool = False) -> list[Page]:
    is_enrolled = as_worker and _membarrier(_ENROL)
    memory = memoryview(mmap.mmap(fds[0], 0))
    return [Page(n, memory[n * _PAGE_SIZE : (n + 1) * _PAGE_SIZE], fd, is_enrolled) for n, fd in enumerate(fds[1:])]


@dataclass(frozen=True)
class CaptureNote:
    """Records that a worker died while capturing a CUDA graph, so that no other worker dies the same way.

    It is a sparse file that all of a pool's workers share. A worker sets the byte at its pid while it captures. If
    that is still set after its death, the coordinator sets byte 0, which forbids captures as long as the pool lives.
    """

    fd: int

    @classmethod
    def create(cls) -> "CaptureNote":
        return cls(create_memfd("gpupool-captures"))

    def are_forbidden(self) -> bool:
        return os.pread(self.fd, 1, 0) == _SET

    @contextmanager
    def capturing(self) -> Iterator[None]:
        os.pwrite(self.fd, _SET, os.getpid())
        try:
            yield
        finally:
            os.pwrite(self.fd, _CLEAR, os.getpid())

    def record_death(self, pid: int) -> bool:
        """Returns whether that worker was capturing, and if so forbids captures."""
        was_capturing = os.pread(self.fd, 1, pid) == _SET
        if was_capturing:
            os.pwrite(self.fd, _CLEAR, pid)
            os.pwrite(self.fd, _SET, 0)
        return was_capturing
