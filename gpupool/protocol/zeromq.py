"""The ZeroMQ sockets: one ROUTER in the coordinator, and callers' DEALERs, named by peer number.

High-water marks are off, because a ROUTER would drop messages in silence beyond them. The queues are
bounded instead by `max_pending`, each caller's `Backlog` and each map's credit.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import compress
from typing import Any, TypeAlias

import zmq
from zmq.backend import Socket as _Backend
from zmq.backend import zmq_poll

from gpupool.protocol.control import zmq_endpoint
from gpupool.protocol.host import require_descriptors, require_threads
from gpupool.protocol.messages import MAX_MESSAGE

Socket: TypeAlias = "zmq.Socket[bytes]"
Context: TypeAlias = "zmq.Context[Socket]"

# Plain integers: arithmetic on pyzmq's enums costs more than the calls that they are for.
_POLLIN, _SNDMORE, _DONTWAIT = int(zmq.POLLIN), int(zmq.SNDMORE), int(zmq.DONTWAIT)
_PEER_BYTES = 8

# The needs of a context with two connected sockets, including two descriptors that wake the reading threads.
_DESCRIPTORS, _THREADS = 11, 2

# A caller uses pyzmq's library through `PyDLL`, whose calls keep the GIL, so that only one thread is in a socket at a
# time. A lock would not do: a signal handler that calls the pool could find it held. None of these calls waits.
_library = ctypes.PyDLL(sys.modules[_Backend.__module__].__file__)
_library.zmq_msg_data.restype = ctypes.c_void_p
_send, _receive = _library.zmq_send, _library.zmq_msg_recv
_DID_NOT_FAIL = (-1).__ne__


def require_room(more_threads: int) -> None:
    """Raises unless there is room for ZeroMQ and for `more_threads`. Without room, ZeroMQ aborts the process."""
    require_threads(_THREADS + more_threads)
    require_descriptors(_DESCRIPTORS)


class Frame(ctypes.Structure):
    """One message that has arrived."""

    _fields_ = (("_zmq_msg_t", ctypes.c_uint64 * 8),)

    def read(self) -> bytes:
        me = ctypes.byref(self)
        return ctypes.string_at(_library.zmq_msg_data(me), _library.zmq_msg_size(me))

    def __del__(self, close: Any = _library.zmq_msg_close, byref: Any = ctypes.byref) -> None:
        """The functions are bound as defaults, as the module's globals may be gone at exit."""
        close(byref(self))


class Dealers:
    """A caller's two sockets. Sending and receiving are single steps, which any thread may take at any time.

    One sends and one receives, as a send on the receiving socket could clear its descriptor's signal of a new message.
    """

    def __init__(self, address: str, peer: int, more_threads: int) -> None:
        """Connects, after making sure that the caller can also start `more_threads`."""
        require_room(more_threads)
        context: Context = zmq.Context()
        self._unclosed = {None: context}  # popped in one step, so that only one thread closes it
        self._sockets = [connect_dealer(context, address, peer, send_only) for send_only in (False, True)]
        self._inbox, self._sender = (ctypes.c_void_p(each.underlying) for each in self._sockets)
        self.descriptor = self._sockets[0].fileno()
        self._arrived: list[Frame] = []

    def greet(self, data: bytes) -> bool:
        """Sends from the socket that receives, so that the coordinator's answer proves that socket connected."""
        return _send_from(self._inbox, data)

    def send(self, data: bytes) -> bool:
        """Returns False while the socket has no connection, and once it is closed."""
        return _send_from(self._sender, data)

    def oldest(self) -> Frame | None:
        """Returns the oldest message that has not been discarded. After None, `descriptor` signals the next."""
        if not self._arrived:
            frame = Frame()
            place = ctypes.byref(frame)
            _library.zmq_msg_init(place)
            # This says "receive into the frame, and append it unless that failed" as one call into C, so that no
            # thread can be stopped holding a message that others cannot see.
            self._arrived.extend(
                compress((frame,), map(_DID_NOT_FAIL, map(_receive, (place,), (self._inbox,), (_DONTWAIT,))))
            )
        frames = self._arrived[:1]
        return frames[0] if frames else None

    def discard(self, frame: Frame) -> None:
        try:  # noqa: SIM105 (`suppress` would cost more than the rest)
            self._arrived.remove(frame)
        except ValueError:  # another thread has discarded it
            pass

    def close(self) -> None:
        self._inbox.value = self._sender.value = None  # ZeroMQ refuses a null socket
        if context := self._unclosed.pop(None, None):
            context.destroy()


def _send_from(socket: ctypes.c_void_p, data: bytes) -> bool:
    """Sends, and tries again after any failure: a signal can cause one, and its handler can overwrite `errno`."""
    size = len(data)
    return _send(socket, data, size, _DONTWAIT) == size or any(
        _send(socket, data, size, _DONTWAIT) == size for _ in range(3)
    )


def bind_router(address: str) -> Socket:
    router = _open(zmq.Context(), zmq.ROUTER)
    router.set(zmq.IPC_FILTER_UID, os.geteuid())
    router.set(zmq.MAXMSGSIZE, MAX_MESSAGE)
    router.set(zmq.BACKLOG, 1024)
    router.bind(zmq_endpoint(address))
    return router


def connect_dealer(context: Context, address: str, peer: int, send_only: bool = False) -> Socket:
    dealer = _open(context, zmq.DEALER)
    dealer.set(zmq.ROUTING_ID, _route(peer) + b">" * send_only)
    # Never reconnect: once the coordinator has gone, any user could bind its socket's name.
    dealer.set(zmq.RECONNECT_IVL, -1)
    dealer.set(zmq.IMMEDIATE, send_only)  # or else messages would queue for a connection that may never be made
    dealer.connect(zmq_endpoint(address))
    return dealer


def readiness(socket: Socket) -> Callable[[], object]:
    """Returns a function whose result is true if the socket can be read.

    A socket's descriptor signals only a change, so read until this is false before waiting on the descriptor.
    """
    return partial(zmq_poll, [(socket, _POLLIN)], 0)  # `socket.get` spends longer on enums than on the question


def send_routed(router: Socket, peer: int, data: bytes) -> None:
    _Backend.send(router, _route(peer), _SNDMORE)
    _Backend.send(router, data)


def receive_routed(router: Socket) -> tuple[int, bytes]:
    """Returns the sender's peer number and its message."""
    route, frame = router.recv(), router.recv(copy=False)
    while frame.more:  # no message of ours has more parts
        frame = router.recv(copy=False)
    return int.from_bytes(route[1 : 1 + _PEER_BYTES]), frame.bytes


@lru_cache(maxsize=1024)
def _route(peer: int) -> bytes:
    return b"p" + peer.to_bytes(_PEER_BYTES)  # names that begin with a zero byte are ZeroMQ's own


def _open(context: Context, kind: int) -> Socket:
    socket = context.socket(kind)
    for option in (zmq.LINGER, zmq.SNDHWM, zmq.RCVHWM):
        socket.set(option, 0)
    return socket
