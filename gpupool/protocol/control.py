"""The control socket: a Unix socket beside ZeroMQ. It passes descriptors, proves the peer's user, and is the lifeline.

A lifeline is a caller's open control socket: when it closes, each side knows that the other has gone.

This socket and ZeroMQ's have abstract names, so there is no file to leak or to be cleaned away. Such names have no
permissions, so each side checks the other's user id.
"""

import errno
import os
import re
import socket
import struct
import threading
import weakref
import zlib
from collections.abc import Sequence
from contextlib import suppress

from msgspec import msgpack

from gpupool.forks import after_fork, notice_fork
from gpupool.protocol.host import NO_DESCRIPTOR, naming_limits
from gpupool.protocol.messages import ControlAnswer, ControlRequest, Fetch, Granted, PoolSetup, Record, pack

MAX_PACKET = 64 << 10

_decode_answer = msgpack.Decoder(ControlAnswer).decode
_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
# Sockets that a new coordinator will inherit, each with the thread that is starting that coordinator. Under gevent,
# starting a process runs the fork hooks, which must leave that thread's sockets open.
_to_pass_on: weakref.WeakKeyDictionary[socket.socket, int] = weakref.WeakKeyDictionary()


def pool_name(setup: PoolSetup) -> str:
    """Returns a shared pool's name, or else the command line of the program that started the pool."""
    argv = setup.inheritance.argv
    program = b" ".join([*map(os.path.basename, argv[:1]), *argv[1:]])
    return (setup.sharing and setup.sharing.name) or program.decode(errors="backslashreplace")[:80]


def new_address(setup: PoolSetup) -> str:
    """Makes a pool's address, which is the name of its control socket.

    A shared pool's address contains its key, so that it can still be found once it is outdated. Every address ends in a
    checksum of the pool's name, for `may_be_called`.
    """
    key = setup.sharing.key if setup.sharing else ""
    return f"gpupool-{os.geteuid()}-{key}{os.urandom(8).hex()}{_checksum(pool_name(setup))}"


def may_be_called(address: str, name: str) -> bool:
    """Whether `name` can be this pool's name or its coordinator's pid. It needs no answer from the pool."""
    if address.endswith(_checksum(name)):
        return True
    if name.isdecimal():
        with suppress(ConnectionError, PermissionError), connect(address) as link:
            return int(name) == _peer(link)[0]
    return False


def _checksum(name: str) -> str:
    return f"{zlib.crc32(name.encode(errors='backslashreplace')):08x}"


def addresses(key: str = "", user: int | None = None) -> list[str]:
    """Lists the addresses of a user's pools, or of the shared ones whose keys begin with `key`."""
    prefix = f"gpupool-{os.geteuid() if user is None else user}-{key}"
    with open("/proc/net/unix", errors="replace") as sockets:
        return sorted(set(re.findall(rf" @({prefix}[0-9a-f]+)$", sockets.read(), re.MULTILINE)))


def zmq_endpoint(address: str) -> str:
    return f"ipc://@{address}.zmq"


def listen(address: str) -> socket.socket:
    notice_fork()
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    _to_pass_on[listener] = threading.get_ident()
    try:
        listener.bind(f"\0{address}")
    except OSError:
        listener.close()
        raise
    listener.listen(socket.SOMAXCONN)
    return listener


@naming_limits()
def connect(address: str) -> socket.socket:
    """Connects to a pool's control socket, and checks that the pool is this user's."""
    notice_fork()
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    _open_sockets.add(link)
    try:
        link.settimeout(None)  # whatever socket.setdefaulttimeout says
        link.connect(f"\0{address}")
        if peer_user(link) != os.geteuid():
            raise PermissionError(f"the pool belongs to user {peer_user(link)}, not to user {os.geteuid()}")
    except BaseException:
        link.close()
        raise
    return link


def pair() -> tuple[socket.socket, socket.socket]:
    """Returns a connected pair: this process's lifeline, and the end for a coordinator that it is about to start."""
    notice_fork()
    ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    _open_sockets.add(ends[0])
    _to_pass_on[ends[1]] = threading.get_ident()
    ends[0].settimeout(None)
    return ends


def peer_user(link: socket.socket) -> int:
    return _peer(link)[1]


def _peer(link: socket.socket) -> tuple[int, ...]:
    """The pid, user and group at the far end."""
    return struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII")))


def send(link: socket.socket, message: Record, fds: Sequence[int] = ()) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
    link.sendmsg([pack(message)], rights, socket.MSG_NOSIGNAL)


def receive(link: socket.socket) -> tuple[bytes, int | None]:
    """Returns one packet, and the descriptor that came with it."""
    # socket.recv_fds ignores its flags, and the descriptor must not reach a program that we exec.
    data, rights, flags, _ = link.recvmsg(MAX_PACKET, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
    if not rights and flags & socket.MSG_CTRUNC:
        raise OSError(errno.EMFILE, NO_DESCRIPTOR)
    if not data and not rights:
        raise ConnectionResetError("the other side has gone")
    return data, struct.unpack("i", rights[0][2])[0] if rights else None


def ask(link: socket.socket, request: ControlRequest, fds: Sequence[int] = ()) -> tuple[ControlAnswer, int | None]:
    """Sends a request, and returns the answer and the descriptor that came with it."""
    send(link, request, fds)
    return read_answer(link)


def read_answer(link: socket.socket) -> tuple[ControlAnswer, int | None]:
    data, fd = receive(link)
    return _decode_answer(data), fd


def fetch(address: str, peer: int, key: int) -> int:
    """Returns the descriptor of a segment, a recipe or a model's file that the coordinator holds."""
    with connect(address) as link:
        answer, fd = ask(link, Fetch(peer, key))
    if not isinstance(answer, Granted) or fd is None:
        raise ConnectionError(f"the coordinator no longer holds segment {key}")
    return fd


def _close_inherited() -> None:
    """Closes the sockets in a forked child, which would otherwise keep its dead parent's lifelines open."""
    of_other_threads = [link for link, thread in _to_pass_on.items() if thread != threading.get_ident()]
    for link in [*_open_sockets, *of_other_threads]:
        link.close()


after_fork(_close_inherited)
