"""The records that the scheduler and the supervisor share, and the commands that they give."""

from collections import OrderedDict
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, Protocol

from gpupool.protocol.journal import Harvest, Position
from gpupool.protocol.messages import Failure, Listener, Overlap, Record, Source, Submit

_MOST_SKIPPED = 100_000


class ProtocolError(Exception):
    """A caller sent something that gpupool's client never would."""


class Page(Protocol):
    """The coordinator's side of a journal page. No method blocks."""

    def offer(self, ticket: int) -> None: ...
    def take_back(self) -> bool: ...
    def claimed_at(self) -> float: ...
    def halt(self, halted: bool) -> None: ...
    def progress(self) -> Position: ...
    def harvest(self, earlier: Harvest | None = None) -> Harvest: ...
    def cut_short(self) -> int: ...


@dataclass(eq=False, slots=True)
class Caller:
    peer: int
    origin: int
    parent: tuple[int, int] | None = None
    is_observer: bool = False
    pins: dict[int, "Pin"] = field(default_factory=dict)
    calls: dict[int, "OpenCall"] = field(default_factory=dict)
    maps: dict[int, "MapState"] = field(default_factory=dict)
    listener: Listener | None = None
    gone: bool = False
    last_serial: int = -1  # the highest of its messages so far
    skipped_serials: set[int] = field(default_factory=set)  # lower ones that have yet to come

    def hears(self, serial: int) -> bool:
        """Whether a message is new. A caller that was interrupted as it sent some sends them again."""
        if serial != self.last_serial + 1:
            if serial <= self.last_serial:
                is_new = serial in self.skipped_serials
                self.skipped_serials.discard(serial)
                return is_new
            if serial > self.last_serial + _MOST_SKIPPED:
                raise ProtocolError("its serial number is out of order")
            self.skipped_serials.update(range(self.last_serial + 1, serial))
        self.last_serial = serial
        return True


@dataclass(eq=False, slots=True)
class MapState:
    """One map."""

    preludes: list[bytes] = field(default_factory=list)
    told: dict[int, int] = field(default_factory=dict)  # how many preludes each worker has
    calls: dict["OpenCall", None] = field(default_factory=dict)  # those that are open
    lent: int = 0  # bytes of large results since its caller last asked for more
    has_aside: bool = False


@dataclass(eq=False, slots=True)
class Pin:
    caller: Caller
    key: int
    is_stream: bool = False
    worker: "Worker | None" = None
    resident: int | None = None  # that its calls go to
    has_old_version: bool = False  # its worker keeps that resident for it, as it was before a reload
    lost: Failure | None = None
    holds: int = 1  # one until its caller closes it, and one for each unfinished call


def rank_of(priority: int, is_split: bool = False) -> int:
    """What the queue orders by. A call that is split for its size comes just after the others of its priority."""
    return 2 * priority - is_split


@dataclass(eq=False, slots=True)
class OpenCall:
    """A `Submit` that has not been answered in full."""

    caller: Caller
    request: Submit
    map: MapState | None
    pin: Pin | None
    arrived: float
    unfinished: int  # every item is either in a piece that waits, in a flight, or answered
    rank: int  # see `rank_of`
    queued: list["Piece"]
    cancelled: bool = False
    aside: list["Piece"] = field(default_factory=list)  # of a map: pieces that wait for a `Resume`

    @property
    def is_split(self) -> bool:
        """It has more rows than a batch may, so the worker runs it in several parts."""
        return self.rank != rank_of(self.request.priority)

    @property
    def weight(self) -> int:
        """How many of the user's items each of its own stands for."""
        return 1 if self.request.packed is None else self.request.packed.calls


@dataclass(eq=False, slots=True)
class Piece:
    """Consecutive items of one call."""

    call: OpenCall
    start: int
    stop: int
    limit: int  # the most that one dispatch takes of it
    key: Any = None  # a `BatchKey`, if its one item can be batched
    attempts: int = 0  # how often its first item has been lost
    stageable: bool = True  # False once it has been stuck behind a slow call
    is_suspect: bool = False  # a worker died holding it, so it overlaps with nothing and can be blamed exactly
    group: Any = None  # with a key, the `Group` that it waits in
    serial: int = 0
    line: Any = None  # where it is in the common queue

    def __len__(self) -> int:
        return self.stop - self.start


@dataclass(eq=False, slots=True)
class Flight:
    """A dispatch: one piece, or a batch of pieces with one item each."""

    pieces: list[Piece]
    ticket: int
    page: int
    since: float  # when it was sent, or became the worker's first
    runs_at_once: int  # as in `Run`
    rank: int  # of its calls
    is_owed: bool  # it has been passed over enough, and nothing may overtake it
    gives_way: bool  # as in `Run`
    harvested: Harvest | None = None  # what was answered before it ended

    def unrecorded(self, position: Position) -> int:
        """How many outcomes its page still lacks. A batch has one for all of its pieces."""
        return len(self.pieces[0]) - position.done + (self.harvested.done if self.harvested else 0)

    def name_of(self, position: int) -> str:
        piece = self.pieces[0]
        position += piece.call.request.first + piece.start - (self.harvested.done if self.harvested else 0)
        return "the call" if piece.call.request.map_id is None else f"item {position}"


class Stage(Enum):
    STARTING = "starting"
    UP = "up"
    DRAINING = "draining"  # finishes what it has, and gets nothing more
    STOPPING = "stopping"  # told to stop, or killed


@dataclass(eq=False, slots=True)
class Worker:
    peer: int
    index: int
    device: str
    generation: int
    born: float
    pid: int = 0
    pages: list[Page] = field(default_factory=list)

    # The supervisor's
    stage: Stage = Stage.STARTING
    serving: bool = False  # may be given calls
    serves_pins: bool = False  # a draining worker still does
    sources: dict[Source, str] = field(default_factory=dict)  # the version of each that it has read
    built: set[int] = field(default_factory=set)
    broadcasts: set[int] = field(default_factory=set)  # the recipes of those that it has taken on
    chore: int | None = None  # the resident that it is building, updating or dropping
    update: Record | None = None  # what it was told, if that chore is an update
    chore_since: float = 0.0
    deadline: float | None = None  # for starting, the chore or stopping
    was_ready: bool = False
    killed: bool = False
    died_capturing: bool = False  # a graph, which no worker of this pool will try again
    mute_since: float | None = None  # when its channel closed

    # The scheduler's
    flights: list[Flight] = field(default_factory=list)  # in the order sent
    overlaps: dict[int | None, dict[str, Overlap]] = field(default_factory=dict)  # by resident and method
    prepare_seconds: float = 0.0  # of its last dispatch
    pins: set[Pin] = field(default_factory=set)
    reserved: OrderedDict[Piece, None] = field(default_factory=OrderedDict)  # queued for it alone
    pins_turn: bool = True
    completed: int = 0
    busy_seconds: float = 0.0
    overdue: tuple[int, int, str] | None = None  # the ticket and item that it was killed for, and why

    waiting_on: str | None = None

    def overlap_for(self, request: Submit) -> Overlap | None:
        """None unless the method runs in stages."""
        methods = self.overlaps.get(request.target.resident)
        return methods.get(request.target.method) if methods else None

    def __str__(self) -> str:
        return f"worker {self.index} (pid {self.pid}, {self.device})"


class Send(NamedTuple):
    peer: int
    message: Record


class Announce(NamedTuple):
    """Send to every caller."""

    message: Record


class Spawn(NamedTuple):
    worker: Worker


class Kill(NamedTuple):
    worker: Worker


class Discard(NamedTuple):
    """Nobody will read this segment or recipe again."""

    key: int


Command = Send | Announce | Spawn | Kill | Discard
