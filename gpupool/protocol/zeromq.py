"""The ZeroMQ sockets: one ROUTER in the coordinator, and callers' DEALERs, named by peer number.

High-water marks are off, because a ROUTER would drop messages in silence beyond them. What bounds the
queues is `max_pending` and each map's read-ahead.
"""

import os
from typing import TypeAlias

import zmq
from zmq.backend import Socket as _Backend
from zmq.backend import zmq_poll

from gpupool.protocol.control import zmq_endpoint
from gpupool.protocol.messages import MAX_MESSAGE

Socket: TypeAlias = "zmq.Socket[bytes]"
Context: TypeAlias = "zmq.Context[Socket]"

# Plain integers: arithmetic on pyzmq's enums costs more than the calls that they are for.
_POLLIN, _SNDMORE, _DONTWAIT = int(zmq.POLLIN), int(zmq.SNDMORE), int(zmq.DONTWAIT)
_PEER_BYTES = 8


def new_context() -> Context:
    return zmq.Context()


def bind_router(address: str) -> Socket:
    router = _open(new_context(), zmq.ROUTER)
    router.set(zmq.IPC_FILTER_UID, os.geteuid())
    router.set(zmq.MAXMSGSIZE, MAX_MESSAGE)
    router.set(zmq.BACKLOG, 1024)
    router.bind(zmq_endpoint(address))
    return router


def connect_dealer(context: Context, address: str, peer: int, send_only: bool = False) -> Socket:
    dealer = _open(context, zmq.DEALER)
    dealer.set(zmq.ROUTING_ID, _route(peer) + b">" * send_only)
    # Once the coordinator has gone, anybody could take its name.
    dealer.set(zmq.RECONNECT_IVL, -1)
    dealer.connect(zmq_endpoint(address))
    return dealer


def descriptor(socket: Socket) -> int:
    """It only signals a change: read until `is_readable` is false before waiting on it."""
    return socket.fileno()


def is_readable(socket: Socket) -> bool:
    return bool(zmq_poll([(socket, _POLLIN)], 0))  # `socket.get` spends longer on enums than on the question


def send(dealer: Socket, data: bytes) -> bool:
    """False once its connection has gone, where a blocking send would wait for ever."""
    try:
        _Backend.send(dealer, data, _DONTWAIT)
    except zmq.Again:
        return False
    return True


def send_routed(router: Socket, peer: int, data: bytes) -> None:
    _Backend.send(router, _route(peer), _SNDMORE)
    _Backend.send(router, data)


def receive_routed(router: Socket) -> tuple[int, bytes]:
    route, frame = router.recv(), router.recv(copy=False)
    while frame.more:  # no message of ours has more parts
        frame = router.recv(copy=False)
    return int.from_bytes(route[1 : 1 + _PEER_BYTES]), frame.bytes


def _route(peer: int) -> bytes:
    return b"p" + peer.to_bytes(_PEER_BYTES)  # names that begin with a zero byte are ZeroMQ's own


def _open(context: Context, kind: int) -> Socket:
    socket = context.socket(kind)
    for option in (zmq.LINGER, zmq.SNDHWM, zmq.RCVHWM):
        socket.set(option, 0)
    return socket
