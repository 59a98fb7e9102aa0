"""The records that the parts of the core share, and the commands that the core gives.

They are msgspec structs, which are built in C, as each call makes several. A struct copies a mutable default.
"""

import logging
import math
from collections import OrderedDict
from collections.abc import Iterator
from enum import Enum
from itertools import count
from typing import Any, NamedTuple

from msgspec import Struct, field

from gpupool.protocol.journal import Harvest, Page, Position
from gpupool.protocol.messages import (
    Chore,
    Credit,
    Event,
    Failure,
    Limits,
    Listener,
    Log,
    Overlap,
    Receipt,
    Record,
    Source,
    Submit,
    pack,
)

_MOST_SKIPPED = 100_000  # serial numbers that one message of a caller may jump over
_LOG_RECEIPT_EVERY, MOST_UNREAD_LOGS = 1 << 20, 16 << 20  # bytes
_MOST_ON_THEIR_WAY = 256  # replies of one map that are remembered until a `Credit` shows that they have arrived


class ProtocolError(Exception):
    """A caller sent something that gpupool's client never would."""


class Caller(Struct, eq=False):
    """A process that has joined the pool."""

    peer: int
    origin: int  # this and the next two are as in its `Join`
    parent: tuple[int, int] | None
    is_observer: bool
    pins: dict[int, "Pin"] = {}  # this and the next two hold what the caller has open, by the caller's numbers
    calls: dict[int, "OpenCall"] = {}
    maps: dict[int, "MapState"] = {}
    listener: Listener | None = None
    logs_sent: int = 0  # bytes
    logs_read: int = 0  # bytes, as the caller's last `Receipt` said
    logs_dropped: int = 0  # records, since the caller was last warned of that
    gone: bool = False  # it has left, though some of its calls may still be running
    last_serial: int = -1  # the highest serial number among its messages so far
    skipped_serials: set[int] = set()  # lower ones that have yet to come

    def note_serial(self, serial: int) -> bool:
        """Returns whether a message is new. A caller that is interrupted while it sends may send a message twice."""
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


class MapState(Struct, eq=False):
    """What the chunks of one map share."""

    preludes: list[bytes] = []  # all that the map's chunks have brought
    preludes_sent: dict[int, int] = {}  # by worker: how many of the preludes that worker has been sent
    calls: dict["OpenCall", None] = {}  # the open chunks, the oldest first
    credit: float = math.inf  # the bytes of results that may yet be sent
    awaited: int = 0  # the position of the item that the map's reader waits for, which needs no credit
    answered: int = 0  # items
    replies: list[tuple[int, int]] = []  # for each recent reply: `answered` after that reply, and the reply's bytes

    def charge(self, size: int) -> None:
        """Takes the bytes of a reply off the credit."""
        if self.credit < math.inf:
            self.credit -= size
            self.replies.append((self.answered, size))
            del self.replies[:-_MOST_ON_THEIR_WAY]

    def renew(self, grant: Credit) -> None:
        """Takes a new credit, less the replies that were still on their way when the caller granted it."""
        self.replies = [(answered, size) for answered, size in self.replies if answered > grant.received]
        self.credit, self.awaited = grant.credit - sum(size for _, size in self.replies), grant.awaited


class Pin(Struct, eq=False):
    """Calls that go to one worker, in order: those of a `gpupool.pinned` block, or the steps of a stream."""

    caller: Caller
    key: int  # its caller's number for it
    is_stream: bool = False
    worker: "Worker | None" = None  # chosen when its first call arrives
    resident: int | None = None  # the resident that its calls go to
    version: int = 0  # the worker's version of that resident when the pin was bound; the pin keeps that object
    timeout: float | None = None  # that of its last call, which also limits the closing
    lost: Failure | None = None  # the error for its calls, once its worker has gone
    is_closed: bool = False  # it takes no more calls, and ends when its open calls have ended
    calls: dict["OpenCall", None] = {}  # those that are open
    current: "Piece | None" = None  # its one piece that is in a lane or a flight
    # The pieces behind `current`, each with its `next_in_line` for `Queue.push`.
    waiting: OrderedDict["Piece", bool] = field(default_factory=OrderedDict)

    def bind(self, worker: "Worker") -> None:
        self.worker, self.version = worker, worker.versions.get(self.resident, 0)
        worker.pins.add(self)


class OpenCall(Struct, eq=False):
    """A `Submit` that has not been answered in full."""

    caller: Caller
    request: Submit
    resident: int | None  # None for a plain function
    map: MapState | None
    pin: Pin | None
    arrived: float
    unfinished: int  # items that have no answer yet; each is queued, aside or in a flight
    weight: int  # how many of the user's calls one item counts as in the statistics; a packed batch is one item
    is_split: bool  # it has more rows than a batch may, so the worker runs it in several parts
    rank: int  # what the queue orders by: twice its priority, less 1 if it is split
    is_close: bool  # the pool has made this call to free what a pin has kept, so no caller waits for its answer
    cancelled: bool = False
    queued: list["Piece"] = []
    aside: list["Piece"] = []  # of a map: pieces that wait for credit


class Piece(Struct, eq=False):
    """Consecutive items of one call, `call.request.items[start:stop]`."""

    call: OpenCall
    start: int
    stop: int
    limit: int  # the most items that go in one dispatch
    key: Any = None  # a `BatchKey`, if its one item can be batched
    attempts: int = 0  # how often its first item has been blamed for a failure
    stageable: bool = True  # False once it has been stuck behind a slow call: it then waits for an idle worker
    is_suspect: bool = False  # its worker has died; it now runs alone, so that a second death shows who is to blame
    lane: Any = None  # the `Lane` that it waits in, unless it is held or behind its pin's `current`
    group: Any = None  # with a key, the `Group` that it waits in
    serial: int = 0  # with a key, its place in the order of arrival

    def __len__(self) -> int:
        return self.stop - self.start

    def cut_after(self, items: int) -> "Piece":
        """Keeps the first `items` items, and returns a new piece with the rest."""
        rest = Piece(self.call, self.start + items, self.stop, self.limit, is_suspect=self.is_suspect)
        self.stop = rest.start
        return rest


class Flight(Struct, eq=False):
    """A dispatch that has not ended: one piece, or a batch of pieces with one item each."""

    pieces: list[Piece]
    call: OpenCall  # the first piece's; the calls of a batch have the same target, timeout and rank
    lane: Any  # the `Lane` that it came from, or None if it did not have to wait
    ticket: int
    page: Page
    since: float  # when it was sent, or became the worker's first
    runs_at_once: int  # this and the next are as in `Run`
    gives_way: bool
    is_owed: bool  # its lane was owed a turn, so no higher rank may overtake it
    early_harvest: Harvest | None = None  # if it has been cut short: the outcomes that were answered at that time
    loading_seconds: float = 0.0  # that its worker has spent loading freed sessions, which its timeout does not count

    def unrecorded(self, position: Position) -> int:
        """Returns how many outcomes the page still lacks. A batch has one outcome for all of its pieces."""
        return len(self.pieces[0]) - self._unanswered(position)

    def name_of_next(self, position: Position) -> str:
        """Names, for an error message, the first item that has no outcome."""
        request = self.call.request
        number = request.first + self.pieces[0].start + self._unanswered(position)
        return "the call" if request.map_id is None else f"item {number}"

    def _unanswered(self, position: Position) -> int:
        """Returns how many outcomes are in the page, and have not been sent to the caller."""
        return position.done - (self.early_harvest.done if self.early_harvest else 0)


class WorkerState(Enum):
    """What a worker may be sent. `_MOVES` lists the states that may follow each."""

    STARTING = "starting"  # it has yet to say `Hello`
    LOADING = "loading"  # it gets no calls: it has a chore, or waits for another worker's chore or for a reload to end
    SERVING = "serving"  # it gets any call
    DRAINING = "draining"  # it is retired: it finishes what it has and serves its pins, and gets nothing else
    TIDYING = "tidying"  # it is retired, and gets no calls until its chore is over
    STOPPING = "stopping"  # it has been told to exit
    KILLED = "killed"


STARTING, LOADING, SERVING, DRAINING, TIDYING, STOPPING, KILLED = WorkerState

_MOVES = {
    STARTING: (LOADING, KILLED),
    LOADING: (SERVING, TIDYING, STOPPING, KILLED),
    SERVING: (LOADING, DRAINING, STOPPING, KILLED),
    DRAINING: (TIDYING, STOPPING, KILLED),
    TIDYING: (DRAINING, STOPPING, KILLED),
    STOPPING: (KILLED,),
    KILLED: (),
}
UP = (LOADING, SERVING)  # the states in which a worker takes on new residents and updates
RETIRED = (DRAINING, TIDYING)
SERVES_PINS = (SERVING, DRAINING)
ENDING = (STOPPING, KILLED)


class Overdue(NamedTuple):
    """The item that a worker is killed for."""

    ticket: int
    item: int  # as in `Position`
    what: str  # what it did, such as "ran past its timeout"


class Worker(Struct, eq=False):
    """The core's record of one worker process."""

    peer: int
    index: int  # of its seat
    device: str
    generation: int
    born: float
    restarts_before: int  # the pool's restarts when it was born, not counting those for outdated files

    # The event loop sets these.
    pid: int = 0
    pages: list[Page] = []
    died_capturing: bool = False  # it died as it captured a graph, which no worker of this pool will try again

    # The supervisor keeps these.
    state: WorkerState = STARTING  # changed by `move_to` alone
    sources: dict[Source, str] = {}  # the version of each file that it has read
    built: set[int] = set()  # the residents that it has
    broadcasts: set[int] = set()  # the recipes of the broadcasts that it has taken on
    versions: dict[int | None, int] = {}  # by resident: how often this worker has switched to a rebuilt object
    chore: Chore | None = None  # what it has been told to do, until the outcome is known
    chore_resident: int | None = None  # that chore's resident, which stays set while a failure is being charged
    chore_since: float = 0.0
    deadline: float | None = None  # for starting, the chore or stopping
    was_ready: bool = False  # at some time it has had every resident and broadcast
    killed_for: str | None = None  # why the pool has killed it, such as "a call ran past its timeout"
    hung_up_at: float | None = None  # when its channel closed
    waiting_on: str | None = None  # as its last `Waiting` said

    # The scheduler keeps these.
    flights: list[Flight] = []  # in the order sent
    overlaps: dict[int | None, dict[str, Overlap]] = {}  # by resident and method
    pins: set[Pin] = set()
    completed: int = 0  # items
    busy_seconds: float = 0.0
    overdue: Overdue | None = None

    # freed.py keeps these.
    freed: dict[Any, float] = {}  # as in `Freed.residents`
    loading_since: float | None = None  # while it loads a freed session again
    loaded_at: float = 0.0  # when it last ended such a load
    stood_by: float = 0.0  # seconds that it has idled since its last dispatch while it left calls to other workers

    def move_to(self, state: WorkerState) -> None:
        assert state is self.state or state in _MOVES[self.state], f"{self} cannot go from {self.state} to {state}"
        self.state = state

    def __str__(self) -> str:
        return f"worker {self.index} (pid {self.pid}, {self.device})"


class Send(Struct):
    """Sends a message to a caller or a worker."""

    peer: int
    message: Record


class Spawn(Struct):
    """Starts a worker's process."""

    worker: Worker


class Kill(Struct):
    """Kills a worker's process group."""

    worker: Worker


class Keep(Struct):
    """Opens a model's file, for workers to fetch. If the path is gone, the file that had this key stays open."""

    key: int
    path: bytes


class Discard(Struct):
    """Closes a segment, a recipe or a model's file that nobody will read again."""

    key: int


Command = Send | Spawn | Kill | Keep | Discard


class PoolState(Struct, eq=False):
    """What all the parts of the core share."""

    limits: Limits
    workers: dict[int, Worker] = {}  # by peer number
    callers: dict[int, Caller] = {}  # by peer number, the oldest first
    outbox: list[Command] = []
    keys: Iterator[int] = field(default_factory=lambda: count(1))  # peers, segments and recipes share one numbering
    failures: dict[int | None, Failure] = {}  # the residents that have failed, each with the cause: see outages.py
    broken: Failure | None = None  # why every seat has been given up, if so

    def listeners(self) -> dict[int, Listener]:
        """Returns the callers that want log records, the best choice first.

        Callers with a thread that always reads come first, oldest first. The others follow, newest first.
        """
        found = [(peer, caller.listener) for peer, caller in self.callers.items() if caller.listener]
        always_reading = {peer: listener for peer, listener in found if listener.has_threads}
        return always_reading | dict(reversed(found))

    def announce(self, message: Record) -> None:
        self.outbox += [Send(peer, message) for peer in self.callers]

    def log(self, level: int, message: str) -> None:
        """Has one caller log a message, so that it is logged once."""
        callers = [peer for peer, caller in self.callers.items() if not caller.is_observer]
        for peer in [*self.listeners(), *callers][:1]:
            self.forward(self.callers[peer], Event(level, message))

    def forward(self, caller: Caller, record: Log | Event) -> None:
        """Sends a log record, or drops it if the caller has stopped reading, as ZeroMQ would queue without bound."""
        if caller.logs_sent - caller.logs_read > MOST_UNREAD_LOGS:
            caller.logs_dropped += 1
            return
        self.outbox.append(Send(caller.peer, record))
        before, caller.logs_sent = caller.logs_sent, caller.logs_sent + len(pack(record))
        if before // _LOG_RECEIPT_EVERY != caller.logs_sent // _LOG_RECEIPT_EVERY:
            self.outbox.append(Send(caller.peer, Receipt(caller.logs_sent)))

    def take_receipt(self, caller: Caller, receipt: Receipt) -> None:
        """Notes how far a caller has read its log records, and warns it of any that were dropped."""
        caller.logs_read = max(caller.logs_read, receipt.total)
        if caller.logs_dropped:
            message = f"{caller.logs_dropped:,} log records were dropped, as this process was not reading them"
            self.outbox.append(Send(caller.peer, Event(logging.WARNING, message)))
            caller.logs_dropped = 0
