"""Every message between callers, the coordinator and workers, as typed msgpack records.

    caller --Submit--> coordinator --Run--> worker
    caller <--Reply--- coordinator <--Finished-- worker   (the outcomes are in the worker's journal)

The coordinator reads these records only. Values inside them are opaque `bytes` to it.

A field with one of these names means the same in every record, unless its own line says otherwise:

    peer       the number of a caller or a worker
    segment    the key of a segment, which is the peer number of the process that writes to it
    resident   the key of a resident, which is also that of its recipe
    call       a caller's number for one `Submit`; `map_id` and `pin` are its numbers for a map and a pin
    request    a caller's number for a question, which the `Answer` repeats
    origin     a random number that names a calling process, so that its own classes are not sent back to it
    token      in a shared pool, the identity of a load: loads with equal tokens get one resident
    share      the number of one load's claim on a resident; for a `Load`, it is the key of its recipe
    address    the name of a pool's control socket
"""

import math
from enum import IntEnum
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct, msgpack

MAX_MESSAGE = 4 << 20  # bytes in one ZeroMQ message from a caller
MAX_CHUNK = 1024  # items in one `Submit`
LOAN_SLICE = 8 << 20  # a worker ends a chunk early once its large results take this many bytes
MAX_WAIT = 60.0  # the largest `max_wait`, in seconds
MOST_RUNS_AT_ONCE = 4  # in one worker; each run holds its own intermediate tensors
MAP_PRIORITY = -1  # of the items of maps; single calls have 0
MOST_PRIORITY = 100  # priorities go from -MOST_PRIORITY to MOST_PRIORITY
INITIALIZER = 0  # the resident that stands for the pool's initializer

Count = Annotated[int, Meta(ge=0)]
Size = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]
Variables = dict[bytes, bytes | None]  # changes to an environment, where None removes a variable
Traits = dict[str, bytes]  # the packed values, by name, that must be equal in processes that share a pool


class Record(Struct, array_like=True, tag=True, gc=False):
    """The base of all messages. A message travels as an array of its class's name and its fields."""


class Failure(Record):
    """An error that the pool itself gives a caller.

    The kind decides the exception that the caller raises. "too long" raises none: it asks a map to send a batch's items
    singly.
    """

    kind: Literal[
        "startup", "lost", "timeout", "broken", "overloaded", "cancelled", "invalid", "raised", "deadlock", "too long"
    ]
    message: str
    cause: bytes | None = None  # a packed exception; for "raised", the error itself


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
    """The pool's options of the same names. None means no limit, or for `retries` the default."""

    max_tasks: int | None  # `maxtasksperchild`
    max_memory: int | None  # bytes that a worker may hold; the timeouts are in seconds
    timeout: float | None
    startup_timeout: float
    idle_timeout: float | None
    retries: int | None
    max_pending: int
    queue_timeout: float | None
    unload_after: float | None


class Server(Record):
    """The facts that decide which processes share a pool, and that such a pool is started with."""

    process: tuple[int, int]  # the topmost of the server's processes: its pid and when it started
    executable: bytes  # `sys.executable`
    directory: bytes  # the working directory
    path: list[bytes]  # `sys.path`
    empty_folders: list[bytes]  # the entries of `path` that hold no modules; processes may differ in these
    environment: dict[bytes, bytes]


class Inheritance(Record):
    """What a worker takes over from the process that made the pool."""

    argv: list[bytes]  # `sys.argv`
    authkey: bytes  # lets multiprocessing's manager proxies work as arguments
    server: Server  # so that `shared()` in a worker means what it means in the caller


class Sharing(Record):
    """What only a shared pool is started with."""

    key: str  # the processes that compute this key share the pool
    traits: Traits  # lets a process that starts a second pool say how the two differ
    name: str | None  # as given to `shared()`
    rendezvous_fd: int  # the socket at which the server's other processes find the pool


class PoolSetup(Record):
    """What the coordinator is started with."""

    address: str
    lifeline_fd: int  # the control socket to the process that starts it
    initializer_fd: int | None  # the file that holds the initializer's recipe
    processes: int | None  # this and the next three are the pool's options of the same names
    devices: str | list[int]
    threads: int | None
    env: dict[bytes, bytes]
    limits: Limits
    inheritance: Inheritance
    sharing: Sharing | None = None  # None for a private pool
    initializer_digest: str = ""  # so that shared pools with different initializers stay apart


class WorkerSetup(Record):
    """What a worker is started with."""

    address: str
    peer: int
    index: int  # of its seat
    device: str  # "cpu", or "cuda:" and the GPU's entry in CUDA_VISIBLE_DEVICES
    channel_fd: int  # its end of the socket pair to the coordinator
    segment_fd: int  # its own segment, for large results
    journal_fds: list[int]  # from `create_journal`
    tether_fd: int  # a pipe that closes when the coordinator dies, which kills the worker
    capture_note_fd: int  # the pool's `CaptureNote`
    limits: Limits
    inheritance: Inheritance
    shared_key: str | None  # `Sharing.key`, in a shared pool
    no_gpu_reason: str | None  # why the pool runs on the CPU, if it does


# --- On the control socket, which passes descriptors


class Join(Record):
    """Asks to become a caller. The socket stays open as the caller's lifeline, and closes when the caller goes."""

    origin: int
    parent: tuple[int, int] | None = None  # the pid and start time of a process that would restart the caller
    is_observer: bool = False  # an observer, such as `gpupool status`, does not keep the pool alive


class Joined(Record):
    """Answers a `Join`, and comes with the descriptor of the caller's segment."""

    peer: int
    address: str
    processes: int  # how many workers the pool has
    limits: Limits


class Deposit(Record):
    """Comes with the descriptor of a recipe, which the coordinator keeps for a `Load` or a `Broadcast`."""

    peer: int


class Fetch(Record):
    """Asks for the descriptor of a segment, a recipe or a model's file."""

    peer: int  # the asker, who gets an `Unmap` when the file is discarded
    key: int


class Granted(Record):
    """Answers a `Deposit`, or a `Fetch` with the descriptor."""

    key: int  # of the segment or the recipe


ControlRequest = Join | Deposit | Fetch
ControlAnswer = Joined | Granted | Failure


# --- Caller to coordinator


class Hello(Record):
    """A caller's or a worker's first message. The coordinator echoes a caller's, to show that replies arrive."""


class CallKind(IntEnum):
    """What a worker does with an item."""

    ONE = 0  # f(item)
    STAR = 1  # f(*item)
    FULL = 2  # f(*item[0], **item[1])
    ATTRIBUTE = 3  # no call: read the resident's attribute
    NEXT = 4  # advance the stream that the call is pinned to
    CLOSE = 5  # free a pin's generator, or its old version of a resident; only the coordinator sends this


class Target(Record):
    """What to call: a resident's method, or with no resident the function in the first prelude."""

    call_kind: CallKind
    resident: int | None = None
    method: str = ""  # with no resident, the function's name, for statistics and messages
    variables: Variables | None = None  # for a function in a shared pool: the variables of its caller's last load


class BatchKey(NamedTuple):
    """All that the rules of packing know of a call."""

    kind: int  # calls of one kind can merge
    rows: Size  # along its inputs' first axis
    length: Size  # of each row; the shorter rows of a batch are padded to the longest


class BatchSize(NamedTuple):
    """What a batch holds."""

    calls: Size
    rows: Size
    cells: Size  # its rows times the longest length
    padding: Count  # how many of those cells belong to no call


class BatchLimits(Record):
    """The batching options that the coordinator applies."""

    max_batch: Size  # rows in one batch
    max_wait: Annotated[float, Meta(ge=0, le=MAX_WAIT)]  # seconds that a call may wait for others to join it


class Trace(Record):
    """The OpenTelemetry span of a call, a map or a stream, as the W3C's Trace Context has it."""

    trace_id: bytes
    span_id: int
    flags: int
    state: str
    is_recorded: bool  # if so, the caller wants a `Timing`


class Submit(Record):
    """One call: a single item, or a chunk or a batch of a map."""

    call: int
    target: Target
    items: Annotated[list[bytes], Meta(min_length=1, max_length=MAX_CHUNK)]  # each one's arguments, as a packed payload
    preludes: list[bytes]  # the function and definitions; in a map, only those not sent before
    timeout: Seconds | None  # for each item's run
    retries: Count  # how often an item may run again after it has killed a worker or broken its device
    map_id: int | None = None  # the map that this chunk belongs to
    first: Count = 0  # the first item's position in that map
    divisible: bool = False  # the user asked for no chunk size, so the chunk may be split
    pin: int | None = None
    batching: BatchLimits | None = None  # set with `key` or `packed`
    key: BatchKey | None = None  # if set, the call's one item may join other calls in a batch
    packed: BatchSize | None = None  # if set, the call's one item is a whole batch that the caller has made
    priority: Annotated[int, Meta(ge=-MOST_PRIORITY, le=MOST_PRIORITY)] = 0  # a higher one goes first
    queue_timeout: Seconds | None = None  # the call fails if it has not begun by then
    trace: Trace | None = None


class OpenMap(Record):
    """Precedes a map's first chunk."""

    map_id: int
    credit: float = math.inf  # the map pauses once so many bytes of results have been sent


class CloseMap(Record):
    """Ends a map, and cancels whatever of it has not begun."""

    map_id: int


class Credit(Record):
    """Sets a map's credit anew, after its reader has taken results."""

    map_id: int
    credit: float  # as in `OpenMap`
    received: int  # how many outcomes the caller had received when it worked out `credit`
    awaited: int  # the position of the item that the reader needs next, which may run without credit


class OpenPin(Record):
    """Calls that name this pin go to one worker, in order. A stream is a pin named after its call."""

    pin: int


class ClosePin(Record):
    """Ends a pin or a stream, once its open calls have ended."""

    pin: int


class Cancel(Record):
    """Fails those of a call's items that have not begun."""

    call: int
    request: int | None = None  # if set, an `Answer` follows any `Failed`, and a call that has begun keeps its retries


class AskStarted(Record):
    """Asks whether a worker has claimed the call. The answer is a bool."""

    request: int
    call: int


class Release(Record):
    """Says that the caller has copied replies out of workers' segments. The coordinator tells those workers.

    So that no process is woken just for this, it goes with the caller's next message, and then in a `Run` if possible.
    """

    loans: list[int]  # as numbered in the replies


class AwaitReady(Record):
    """Is answered once every seat has had a ready worker, or with the failure that prevented it."""

    request: int


class Likeness(NamedTuple):
    """What a pool compares to find equal loads of a pure session, which get one copy."""

    digest: str  # of the model's path or bytes, and of its options; in a shared pool it is also the token
    version: str  # of the model's file, as the caller saw it


class Load(Record):
    """Has every worker build a resident. The answer is a `Loaded`."""

    request: int
    resident: int  # the key of the deposited recipe
    name: str  # for metrics and messages
    token: str | None = None  # in a shared pool, loads with equal tokens get one resident
    variables: Variables | None = None  # as in `CheckSources`; with None the resident gets all the pool's variables
    likeness: Likeness | None = None


class Hold(Record):
    """Takes a share in a resident that is loaded already. The answer is a `Loaded`."""

    request: int
    token: str


class Loaded(Record):
    """The value of the `Answer` to a `Load` or a `Hold`."""

    resident: int
    share: int
    description: bytes  # what the resident says of itself, such as its methods
    is_first: bool  # the resident was built for this request


class CheckSources(Record):
    """Asks whether a shared pool has the code and files that the caller would load.

    If so, the answer is empty. If not, the answer says why, and the pool gives up its socket's name so that the caller
    starts a new pool.
    """

    request: int
    sources: list[tuple[str, bytes, bytes]]  # each is "module" or "path", its name, and where the caller finds it
    argv: list[bytes]  # the caller's `sys.argv`, which counts only if a worker has read its own
    logs: set[bytes]  # the files that the caller has open for appending, with links followed
    since: float  # when the load began: a worker that started later is new enough, whatever has changed since
    token: str | None = None
    variables: Variables | None = None  # what the caller has set since it chose its pool, for the pool to take on
    latest: Variables = {}  # `variables` at the caller's newest load; this request may repeat an older load


class Imported(Record):
    """Says that the caller has imported or reloaded the modules in these files."""

    paths: list[bytes]


class Unload(Record):
    """Gives up a share in a resident, or a recipe that the caller has deposited and not loaded."""

    request: int
    share: int


class Describe(Record):
    """Asks for a resident's current description, as in `Loaded`."""

    request: int
    resident: int


class Reload(Record):
    """Builds one resident again, or replaces all the workers."""

    request: int
    resident: int | str | None = None  # its key or its name; None is for the whole pool
    token: str | None = None  # names the resident in place of `resident`; a pool that lacks it does nothing


class Broadcast(Record):
    """Calls a method of a resident in every worker.

    The answer lists each worker's packed `Returned`, or a `Failure` where its result cannot be sent.
    """

    request: int
    resident: int
    method: str  # this broadcast replaces the last one of the same method
    recipe: int  # the key of a deposit, which holds the method's name and its arguments


class Returned(Record):
    """One worker's result of a broadcast."""

    stream: bytes  # a pickle, or nothing if the result is the resident itself
    buffers: list[bytearray]  # the pickle's out-of-band buffers


class Ask(Record):
    """Asks a question that the coordinator answers at once, and that changes nothing.

    stats      a `PoolStats`
    files      a dict of each `Source` that the pool has read, and its `Reading`
    traits     a shared pool's `Traits`
    readiness  whether calls can be served now
    """

    request: int
    topic: Literal["stats", "files", "traits", "readiness"]


class Label(Record):
    """Gives a resident another name."""

    request: int
    resident: int
    name: str


class Listener(Record):
    """What a caller wants of the workers' log records, and where a debugger can reach its user."""

    levels: dict[str, int]  # of the loggers that have one; the root's is under ""
    disabled_up_to: int  # the level that was given to `logging.disable`
    terminal: bytes | None  # the path of the caller's terminal, if it has one
    has_threads: bool = True  # a caller with no threads reads records only while it waits for an answer


class Waiting(Record):
    """Says that one of this pool's workers has waited a long time for a pool, so that deadlocks can be found."""

    worker: int  # its peer number
    address: str | None  # of the pool that it waits on, or None once the wait is over


class Receipt(Record):
    """Follows each megabyte of log records. The caller sends the receipt back, to show that it is keeping up."""

    total: int  # the bytes of all the records before it


class Close(Record):
    """Asks for a `Goodbye` once what was submitted has finished. From the owner, it also ends the pool."""


# Each ZeroMQ message from a caller is a dict of these, by serial number.
FromCaller = (
    Hello
    | Submit
    | OpenMap
    | CloseMap
    | Credit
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
    | Ask
    | Label
    | Listener
    | Waiting
    | Receipt
    | Close
)


# --- Coordinator to caller


class Reply(Record):
    """The outcomes of consecutive items of one call."""

    call: int
    first: int  # the first item's position in its map, or 0
    outcomes: bytes  # a msgpack array of payloads
    seconds: float  # since the worker claimed the dispatch
    segment: int  # the worker's, which holds the large outcomes
    loan: int | None  # set if there are large outcomes; the caller must then `Release` the loan
    poll_after: bool = False  # the caller is the pool's only one, and so should poll for its next reply


class BatchReply(Record):
    """The outcome of a batch that the coordinator made, for one of the callers that had calls in it."""

    calls: list[int]
    places: list[int]  # of those calls in the batch
    outcomes: bytes  # as in `Reply`; the array has one outcome, which holds every call's
    segment: int  # as in `Reply`
    loan: int | None  # as in `Reply`, and shared with the batch's other callers


class Failed(Record):
    """Ends consecutive items of one call, which have no outcome."""

    call: int
    first: int  # as in `Reply`
    count: int  # of items
    failure: Failure


class Timing(Record):
    """Precedes the answer to a call whose span is recorded. Before a `Failed`, only `call` and `resident` are set."""

    call: int
    resident: str  # its name in the statistics; empty for a plain function
    worker: int | None = None  # its index
    device: str = ""
    runs: int = 0  # as in `Finished`
    calls: int = 0  # how many calls those runs served, other callers' included
    queue_seconds: float = 0.0
    copy_seconds: float = 0.0
    model_seconds: float = 0.0


class NoSuchCall(Record):
    """Answers the `Cancel` of a call that has ended, or never arrived."""

    call: int


class Answer(Record):
    """Answers any message that has a `request`."""

    request: int
    value: bytes = b""  # packed; the question's docstring says what it is
    failure: Failure | None = None


class Event(Record):
    """Something for a caller to write to the `gpupool` logger."""

    level: int  # as in `logging`
    message: str


class Log(Record):
    """A worker's log record, on its way to one caller."""

    caller: int  # its peer number
    fields: dict[str, str | int | float | bool | None]  # the attributes of the `LogRecord`
    last_logger: str | None  # the name of the logger that stopped its propagation in the worker, if any did
    written: list[str]  # the destinations that the worker's own handlers have written it to
    had_handlers: bool  # the record has passed at least one of the worker's own handlers
    call: int | None = None  # the call or map that logged the record, if known


class Reloaded(Record):
    """Says that workers or a resident have been replaced, so descriptions may be out of date."""


class Unmap(Record):
    """Says that nobody will write to this segment again, so its readers can let go of it."""

    segment: int


class Goodbye(Record):
    """Follows the last reply of a pool that was closed."""


# Each ZeroMQ message to a caller is a list of these.
ToCaller = (
    Hello
    | Reply
    | BatchReply
    | Failed
    | Timing
    | NoSuchCall
    | Answer
    | Event
    | Log
    | Receipt
    | Reloaded
    | Unmap
    | Goodbye
)


# --- Between the coordinator and a worker


class Part(Record):
    """Consecutive items of a dispatch that come from one caller, and from one map if any."""

    segment: int  # the caller's, so also its peer number
    origin: int
    map_id: int | None
    preludes: list[bytes]  # as in `Submit`, less those of a map that this worker already has
    items: list[bytes]  # as in `Submit`


class Run(Record):
    """A dispatch: items that one worker is to run."""

    ticket: int  # the number by which the worker claims the dispatch; its loan has the same number
    page: int  # its place in the journal
    target: Target
    parts: list[Part]
    is_batch: bool  # if not, the dispatch has one part, whose items run one by one
    divisible: bool  # as in `Submit`
    released: list[int]  # loans, as in `Release`
    call: int  # the first item's call; a stream that the item opens gets the same number
    pin: int | None
    poll_after: bool  # the pool's only caller may call again at once, so the worker should poll for that call
    runs_at_once: int  # how many runs may overlap; with 1, only preparing and finishing may; with 0, nothing may
    rank: int  # its calls' place in the queue's order; a higher one goes first
    gives_way: bool  # dispatches of a higher rank may run between its runs of the model
    trace: Trace | None = None  # the first item's span


class DropMap(Record):
    """Lets the worker forget a map's preludes."""

    segment: int  # the caller's
    map_id: int


class Build(Record):
    """Has the worker build a resident from its recipe."""

    resident: int
    token: str | None
    variables: Variables = {}  # the changes to the environment that the resident was loaded with
    kept: dict[bytes, int] = {}  # the keys, by path, of the resident's model files that the coordinator keeps open


class Unavailable(Record):
    """Says why a resident could not be built, so that code in the worker that uses its handle can raise the cause."""

    resident: int
    token: str | None
    failure: Failure


class Apply(Record):
    """Has the worker call a method, for a `Broadcast`."""

    resident: int
    recipe: int  # as in `Broadcast`
    origin: int


class Rebuild(Record):
    """Has the worker build a candidate: a new version of the resident, which waits for a `Switch`."""

    resident: int
    broadcasts: list[Apply]  # to repeat on the candidate


class Switch(Record):
    """Ends a rebuild."""

    resident: int
    to_candidate: bool  # whether the candidate takes the resident's place, or is freed
    pins: list[tuple[int, int]]  # the caller and number of each pin that keeps the old object until its close


class Drop(Record):
    """Has the worker free a resident."""

    resident: int


class Listeners(Record):
    """Tells a worker of every caller's `Listener`."""

    by_caller: dict[int, Listener]  # by peer number; the first gets the records that belong to no call


class Stop(Record):
    """Tells an idle worker to exit."""


class Finished(Record):
    """Says that the worker is done with a dispatch. Items that have no outcome in the journal are queued again."""

    ticket: int  # as in `Run`
    retire: str | None = None  # why the worker takes no more calls, if so
    device_error: Failure | None = None  # what the unfinished item raised as it broke the device
    opened_stream: bool = False  # the call returned a generator, which stays in this worker
    batch_raised: str | None = None  # the text of an error that has left a whole batch with no outcome
    runs: int = 0  # how many items the worker began; a batch counts as one
    run_seconds: float = 0.0  # spent on those items in the model or the user's code
    copy_seconds: float = 0.0  # spent reading their arguments and writing their results
    raised: int = 0  # how many calls have an exception as their outcome


# The owners of sources that were read by neither a factory nor a broadcast.
MODULES = "modules"  # read by an import
CALLS = "calls"  # read by a call

SourceKind = Literal["file", "folder", "link"]
Use = Literal[
    "module",  # it was imported
    "model",  # a session was built from it
    "kept",  # the same, from the coordinator's descriptor, as it has been deleted
    "read",  # Python code has opened it
    "named",  # it was named, looked for or left open, so native code may have read it
    "given",  # a call has opened it, and had its path as an argument
]


class Source(NamedTuple):
    """A file that a worker's answers may depend on. Workers must agree on its version for each owner."""

    owner: str  # the resident that was being built or updated, or MODULES or CALLS
    path: bytes  # by the name that was used
    kind: SourceKind  # says what counts as its version; see `source_version`
    broadcast: str = ""  # the method, if a broadcast has read it


class Reading(NamedTuple):
    """The version of a source that a worker has read, and how the worker used the file."""

    version: str
    use: Use


class Sources(Record):
    """What has changed among a worker's sources. It is sent before the answer or the build that depends on them."""

    readings: dict[Source, Reading | None] = {}  # None takes a source off the list
    data: set[bytes] = set()  # files that the worker writes, or that its calls read as they change
    databases: set[bytes] = set()  # files that the worker may change in place, with links followed
    made: dict[bytes, str] = {}  # files that were written during a build, with their versions
    has_read_argv: bool = False  # code in the worker has looked at `sys.argv`


class Overlap(Record):
    """How far the calls of a method that runs in stages may overlap."""

    runs_at_once: int  # the most runs in one worker at a time
    is_on_device: bool  # runs are on a GPU or the like, so the host can prepare the next without slowing this one


class ChoreDone(Record):
    """Answers a `Chore`."""

    value: bytes = b""  # the new resident's description, as in `Loaded`, or a broadcast's result
    failure: Failure | None = None  # what the factory or the method raised
    is_half_done: bool = False  # a broadcast's method raised, and may have changed the resident first
    needs: set[int] = set()  # the other residents that the factory or the method has used
    broke_device: bool = False  # the worker's GPU context is unusable now, so it must be replaced
    overlaps: dict[str, Overlap] = {}  # for each method that runs in stages
    models: list[bytes] = []  # the files of the sessions that were built, for the coordinator to keep open


class Freed(Record):
    """Lists the sessions that the worker has freed. It is sent when the list changes, and when a session reloads."""

    residents: dict[int, float] = {}  # each resident that lacks a session, and the seconds of that session's last load
    is_loading: bool = False
    reloaded: tuple[int | None, float] | None = None  # the resident whose session has just come back, and the seconds


MERGING = "merging"  # the claim that a session's rows do not affect each other


class Verdict(Record):
    """What the checks of one session's batching have found. The coordinator passes refutations on to all workers."""

    resident: int | None = None  # None for a session inside another resident
    used: frozenset[str] = frozenset()  # the claims that answers have relied on
    refuted: dict[str, str] = {}  # the claims that have turned out false, and how
    too_large: int = 0  # how many of the worker's own batches have just failed although their halves succeeded


Update = Apply | Rebuild | Switch  # the orders that change a resident
Chore = Build | Update | Drop
ToWorker = Run | DropMap | Chore | Unavailable | Release | Unmap | Verdict | Listeners | Stop
FromWorker = Hello | Event | Log | Sources | Verdict | Finished | ChoreDone | Freed

pack = msgpack.encode


def packed_array(count: int, packed_items: bytes | memoryview) -> bytes:
    """A msgpack array of items that are packed already, end to end."""
    return b"\xdd" + count.to_bytes(4) + packed_items
