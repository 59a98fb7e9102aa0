"""Every message between callers, the coordinator and workers, as typed msgpack records.

    caller --Submit--> coordinator --Run--> worker
    caller <--Reply--- coordinator <--Finished-- worker   (the outcomes are in the worker's journal)

The coordinator reads these records only. Values inside them are opaque `bytes` to it.
"""

from enum import IntEnum
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct, msgpack

MAX_MESSAGE = 4 << 20
MAX_CHUNK = 1024
LOAN_SLICE = 8 << 20  # bytes of large results, beyond which a chunk ends and its map waits for its caller
MAX_WAIT = 60.0
MOST_RUNS_AT_ONCE = 4  # in one worker; each run holds its own intermediate tensors
MAP_PRIORITY = -1  # of the items of maps; single calls have 0
MOST_PRIORITY = 100
INITIALIZER = 0  # the resident that stands for the pool's initializer

Count = Annotated[int, Meta(ge=0)]
Size = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]
Variables = dict[bytes, bytes | None]  # changes to an environment, where None removes a variable


class Record(Struct, array_like=True, tag=True, gc=False):
    pass


class Failure(Record):
    """An error that the pool itself gives a caller. "too long" asks a map to send a batch's items singly."""

    kind: Literal["startup", "lost", "timeout", "broken", "overloaded", "cancelled", "invalid", "raised", "too long"]
    message: str
    cause: bytes | None = None  # a packed exception; for "raised", the error itself


# A batch that fails in one of these ways may hold just one bad call.
HALVED_AFTER = ("raised", "lost", "timeout")


def overloaded(max_pending: int) -> Failure:
    return Failure(
        "overloaded",
        f"{max_pending:,} calls are already waiting for a worker. Try again later, use a map, which waits "
        "for room, or raise max_pending.",
    )


def waited_too_long(queue_timeout: float) -> Failure:
    return Failure("overloaded", f"the call waited for a worker past its queue_timeout of {queue_timeout:g} s")


# --- Given to a new process on its standard input


class Limits(Record):
    max_tasks: int | None
    max_memory: int | None
    timeout: float | None
    startup_timeout: float
    idle_timeout: float | None
    retries: int | None
    max_pending: int
    queue_timeout: float | None


class Server(Record):
    """What decides which processes share a pool, and what that pool is started with."""

    process: tuple[int, int]  # the topmost of the server's processes: its pid and when it started
    executable: bytes
    directory: bytes
    path: list[bytes]
    environment: dict[bytes, bytes]


class Inheritance(Record):
    """What a worker takes over from the process that made the pool."""

    argv: list[bytes]
    authkey: bytes  # lets multiprocessing's manager proxies work as arguments
    server: Server  # so that `shared()` in a worker means what it means in the caller


class Sharing(Record):
    key: str
    name: str | None
    rendezvous_fd: int  # the socket at which the server's other processes find the pool


class PoolSetup(Record):
    address: str
    lifeline_fd: int
    initializer_fd: int | None
    processes: int | None
    devices: str | list[int]
    threads: int | None
    env: dict[bytes, bytes]
    limits: Limits
    inheritance: Inheritance
    sharing: Sharing | None = None
    initializer_digest: str = ""  # so that shared pools with different initializers stay apart


class WorkerSetup(Record):
    address: str
    peer: int
    index: int
    device: str
    channel_fd: int
    segment_fd: int
    journal_fds: list[int]
    tether_fd: int
    capture_note_fd: int
    limits: Limits
    inheritance: Inheritance
    shared_key: str | None
    no_gpu_reason: str | None


# --- On the control socket, which passes descriptors


class Join(Record):
    origin: int  # identifies the calling process, whose own classes need not be sent back to it
    parent: tuple[int, int] | None = None  # a process that would restart this one, and when it started
    is_observer: bool = False  # it keeps no pool alive


class Joined(Record):
    """Comes with the caller's segment, whose key is `peer`."""

    peer: int
    address: str
    processes: int
    limits: Limits


class Deposit(Record):
    """Comes with a recipe, which the coordinator keeps for a `Load`."""

    peer: int


class Fetch(Record):
    peer: int
    key: int


class Granted(Record):
    key: int


ControlRequest = Join | Deposit | Fetch
ControlAnswer = Joined | Granted | Failure


# --- Caller to coordinator


class Hello(Record):
    """A caller's or a worker's first message."""


class CallKind(IntEnum):
    """What a worker does with an item."""

    ONE = 0  # f(item)
    STAR = 1  # f(*item)
    FULL = 2  # f(*item[0], **item[1])
    ATTRIBUTE = 3  # no call: read the resident's attribute
    NEXT = 4  # advance the stream that the call is pinned to


class Target(Record):
    """What to call: a resident's method, or with no resident the function in the first prelude."""

    call_kind: CallKind
    resident: int | None = None
    method: str = ""  # or the name of the function, to show


class BatchKey(NamedTuple):
    """All that the rules of packing know of a call."""

    kind: int  # calls of one kind can merge
    rows: Size
    length: Size  # of each row; the shorter rows of a batch are padded to the longest


class BatchSize(NamedTuple):
    """What a batch holds."""

    calls: Size
    rows: Size
    cells: Size  # its rows times the longest length
    padding: Count  # how many of those cells belong to no call


class BatchLimits(Record):
    max_batch: Size
    max_wait: Annotated[float, Meta(ge=0, le=MAX_WAIT)]


class Submit(Record):
    """One call: a single item, or a chunk or a batch of a map."""

    call: int
    target: Target
    items: Annotated[list[bytes], Meta(min_length=1, max_length=MAX_CHUNK)]
    preludes: list[bytes]  # the function and definitions; in a map, only those not sent before
    timeout: Seconds | None
    retries: Count
    map_id: int | None = None  # the map that this chunk belongs to
    first: Count = 0  # the first item's position in that map
    divisible: bool = False  # the user asked for no chunk size, so the chunk may be split
    pin: int | None = None
    batching: BatchLimits | None = None
    key: BatchKey | None = None  # with `batching`: its one item may join other calls in a batch
    packed: BatchSize | None = None  # its one item is a whole batch, which the caller has made
    priority: Annotated[int, Meta(ge=-MOST_PRIORITY, le=MOST_PRIORITY)] = 0
    queue_timeout: Seconds | None = None


class OpenMap(Record):
    map_id: int


class CloseMap(Record):
    """Sent once every chunk of the map has ended."""

    map_id: int


class Resume(Record):
    """Queues the earliest of a map's items that were set aside."""

    map_id: int
    items: Size
    at_once: Size  # the most for one dispatch


class OpenPin(Record):
    """Calls that name this pin go to one worker, in order. A stream is a pin named after its call."""

    pin: int


class ClosePin(Record):
    pin: int


class Cancel(Record):
    """Skips whatever has not started. With `request`, it is answered after any resulting `Failed`."""

    call: int
    request: int | None = None


class AskStarted(Record):
    request: int
    call: int


class Release(Record):
    """The caller has copied replies out of workers' segments. It is passed on to those workers.

    To save waking anybody, it waits for the caller's next message, and rides on in a `Run` if it can.
    """

    loans: list[int]


class AwaitReady(Record):
    request: int


class Load(Record):
    request: int
    resident: int  # the key of the deposited recipe
    name: str
    token: str | None = None  # in a shared pool, loads with equal tokens get one resident


class Hold(Record):
    """Shares a resident that is there already. It is answered like a `Load`."""

    request: int
    token: str


class Loaded(Record):
    resident: int
    description: bytes
    is_first: bool  # it was built for this request


class CheckSources(Record):
    """Answered True if the pool has the code and files that the caller would load. If not, it gives up its name."""

    request: int
    sources: list[tuple[str, bytes, bytes]]  # "module" or "path", as named, and where the caller finds it
    argv: list[bytes]
    since: float  # when the load began: a worker that started later is new enough, whatever has changed since
    token: str | None = None
    variables: Variables | None = None  # what the caller has set since it chose its pool, for the pool to take on


class Imported(Record):
    """The caller has imported or reloaded the modules in these files."""

    paths: list[bytes]


class Unload(Record):
    request: int
    resident: int


class Describe(Record):
    request: int
    resident: int


class Reload(Record):
    request: int
    resident: int | str | None = None  # its key or its name; None is for the whole pool


class Broadcast(Record):
    """Answered with a list: each worker's packed `Returned`, or a `Failure` if its result cannot be sent."""

    request: int
    resident: int
    method: str
    recipe: int  # the key of a deposit, which holds the method's name and its arguments


class Returned(Record):
    stream: bytes  # a pickle
    buffers: list[bytearray]


class AskStats(Record):
    request: int


class AskReady(Record):
    request: int


class Label(Record):
    """Gives a resident another name."""

    request: int
    resident: int
    name: str


class Refused(Record):
    """The caller has refused a call itself, as it has `max_pending` open. This is only counted."""

    resident: int | None


class Listener(Record):
    """What a caller wants of the workers' log records, and where a debugger can reach its user."""

    levels: dict[str, int]  # of the loggers that have one; the root's is under ""
    disabled_up_to: int
    terminal: bytes | None


class Waiting(Record):
    """One of this pool's workers has waited long on the pool at `address`, or no longer does."""

    worker: int
    address: str | None


class Close(Record):
    """Finish what was submitted, then end: the pool if its owner says so, and otherwise this connection."""


# Each ZeroMQ message from a caller is a dict of these, by serial number.
FromCaller = (
    Hello
    | Submit
    | OpenMap
    | CloseMap
    | Resume
    | OpenPin
    | ClosePin
    | Cancel
    | AskStarted
    | Release
    | AwaitReady
    | Load
    | Hold
    | CheckSources
    | Imported
    | Unload
    | Describe
    | Reload
    | Broadcast
    | AskStats
    | AskReady
    | Label
    | Refused
    | Listener
    | Waiting
    | Close
)


# --- Coordinator to caller


class Reply(Record):
    """The outcomes of consecutive items of one call."""

    call: int
    first: int
    outcomes: bytes
    seconds: float
    segment: int  # the worker's, where large outcomes lie
    loan: int | None  # to be released, if any do


class BatchReply(Record):
    """The outcome of a batch that the coordinator made, for one of the callers that had calls in it."""

    calls: list[int]
    places: list[int]  # of those calls in the batch
    outcomes: bytes  # there is one, which holds every call's
    segment: int
    loan: int | None


class Failed(Record):
    call: int
    first: int
    count: int
    failure: Failure


class SetAside(Record):
    """So many more of a map's items wait for a `Resume`, as its results are large."""

    map_id: int
    items: int


class NoSuchCall(Record):
    """Answers the `Cancel` of a call that has ended, or never arrived."""

    call: int


class Answer(Record):
    request: int
    value: bytes = b""
    failure: Failure | None = None


class Event(Record):
    level: int
    message: str


class Log(Record):
    """A worker's log record, on its way to one caller."""

    caller: int
    fields: dict[str, str | int | float | bool | None]
    last_logger: str | None  # the one that does not propagate it, if any
    written: list[str]  # the places that the worker's own handlers have written it to
    had_handlers: bool


class Reloaded(Record):
    """New workers have taken over, so what residents said of themselves may be out of date."""


class Unmap(Record):
    segment: int


class Goodbye(Record):
    """Follows the last reply of a pool that was closed."""


# Each ZeroMQ message to a caller is a list of these.
ToCaller = (
    Hello | Reply | BatchReply | Failed | SetAside | NoSuchCall | Answer | Event | Log | Reloaded | Unmap | Goodbye
)


# --- Between the coordinator and a worker


class Part(Record):
    """Consecutive items of a dispatch that come from one caller, and from one map if any."""

    segment: int  # the caller's, which is also its peer number
    origin: int
    map_id: int | None
    preludes: list[bytes]
    items: list[bytes]


class Run(Record):
    """A dispatch: items that one worker is to run."""

    ticket: int  # what the worker claims it by, and the number of its loan
    page: int  # of the journal
    target: Target
    parts: list[Part]
    is_batch: bool  # or else it has one part, whose items run one by one
    divisible: bool  # as in `Submit`
    released: list[int]  # loans, as in `Release`
    call: int  # which names the stream that it may open
    pin: int | None
    poll_after: bool  # its caller is alone, and may call again at once
    runs_at_once: int  # 0 if it must have the worker to itself; 1 if only its other stages may overlap with a run
    rank: int  # in the coordinator's queue
    gives_way: bool  # between its runs of the model, to dispatches of a higher rank


class DropMap(Record):
    segment: int
    map_id: int


class DropStream(Record):
    segment: int
    pin: int


class Build(Record):
    resident: int
    token: str | None
    variables: Variables = {}  # all that the pool has taken on from its callers


class Apply(Record):
    """Calls a method, for a `Broadcast`."""

    resident: int
    recipe: int
    origin: int


class Rebuild(Record):
    """Builds a candidate beside the resident, and repeats these broadcasts on it."""

    resident: int
    broadcasts: list[Apply]


class Switch(Record):
    """Puts the candidate in the resident's place, or else frees it."""

    resident: int
    to_candidate: bool
    pins: list[tuple[int, int]]  # by caller and key: those that keep the old object, until a `DropPin`


class DropPin(Record):
    segment: int
    pin: int


class Drop(Record):
    resident: int


class Listeners(Record):
    by_caller: dict[int, Listener]  # the oldest first


class Stop(Record):
    pass


class Finished(Record):
    ticket: int
    retire: str | None = None  # why the worker takes no more calls
    device_error: Failure | None = None  # what the unfinished item raised as it broke the device
    opened_stream: bool = False
    batch_raised: bool = False  # so whoever made the batch must halve it
    prepare_seconds: float = 0.0
    runs: int = 0  # how many items it began; a batch is one
    run_seconds: float = 0.0  # of them all, in the model or the user's code
    copy_seconds: float = 0.0  # and in reading their arguments and writing their results
    raised: int = 0  # how many calls have an exception as their outcome


# The owners of sources that belong to no resident's factory.
MODULES = "modules"
CALLS = "calls"
INPUTS = "inputs"  # these count for a new load, and are no reason to replace a worker

SourceKind = Literal["file", "folder", "link"]


class Source(NamedTuple):
    """A file that a worker's answers depend on. Workers must agree on its version for each owner."""

    owner: str  # the resident whose factory read it, or one of the above
    path: bytes  # by the name that was used
    kind: SourceKind


class Sources(Record):
    """What has changed among a worker's sources. It precedes the answer or the build that they went into."""

    versions: dict[Source, str | None]  # None withdraws one
    data: set[bytes]  # files that have turned out to be no source
    changing: set[bytes]  # databases, which are meant to be read as they change
    made: dict[bytes, str]  # files that were written during a build, with their versions
    has_read_argv: bool = False


class Overlap(Record):
    """How far the calls of a method that runs in stages may overlap."""

    runs_at_once: int
    is_on_device: bool  # so the host can prepare the next run without slowing this one


class Built(Record):
    resident: int
    description: bytes = b""
    failure: Failure | None = None
    needs: set[int] = set()  # the residents that it was built from
    broke_device: bool = False
    overlaps: dict[str, Overlap] = {}  # by method


class Updated(Record):
    """Answers an `Apply`, a `Rebuild` or a `Switch`."""

    value: bytes = b""  # a broadcast's result, or a candidate's description
    failure: Failure | None = None
    needs: set[int] = set()  # these three are as in `Built`
    broke_device: bool = False
    overlaps: dict[str, Overlap] = {}


class Dropped(Record):
    resident: int


MERGING = "merging"  # the claim that a session's rows do not affect each other


class Verdict(Record):
    """What the checks of one session's batching have found. Workers report it, and hear what others refuted."""

    resident: int | None = None  # None for a session inside another resident
    used: frozenset[str] = frozenset()  # the claims that answers have relied on
    refuted: dict[str, str] = {}  # the claims that have turned out false, and how


ToWorker = (
    Run
    | DropMap
    | DropStream
    | DropPin
    | Build
    | Apply
    | Rebuild
    | Switch
    | Drop
    | Release
    | Unmap
    | Verdict
    | Listeners
    | Stop
)
FromWorker = Hello | Event | Log | Sources | Verdict | Finished | Built | Updated | Dropped

pack = msgpack.encode


def packed_array(count: int, packed_items: bytes | memoryview) -> bytes:
    """A msgpack array of items that are packed already, end to end."""
    return b"\xdd" + count.to_bytes(4) + packed_items
