"""Works out which server this process belongs to, and what has changed in the process since it chose its pool.

A server is a process with its descendants that run the same executable. Its processes share one pool.
"""

import hashlib
import multiprocessing
import os
import sys

import msgspec

from gpupool import context
from gpupool.protocol.host import ProcessInfo, naming_limits, process_info
from gpupool.protocol.messages import Server, Variables, pack

# The starts of the variables that servers set for their own use, in some of their processes and not in others.
_PLUMBING = (
    b"WERKZEUG_",
    b"RUN_MAIN",
    b"GUNICORN_PID",
    b"GUNICORN_FD",
    b"SERVER_SOFTWARE",
    b"LISTEN_",
    b"_MP_FORK_",
    b"CELERY_LOG_",
    b"UWSGI_RELOADS",
    b"UWSGI_ORIGINAL_PROC_NAME",
)

# These variables choose the GPUs, so it is no use to set them in a worker that is running.
_PLACEMENT = (b"CUDA_VISIBLE_DEVICES", b"CUDA_DEVICE_ORDER")

# The server as of the last shared pool that was used. A private pool's workers get it, so that they find that pool.
last_used: Server | None = None


def this_server() -> Server:
    """The server as this process sees it now. A worker belongs to that of its pool."""
    if context.worker is not None:
        return context.worker.server
    *_, top = _ancestry()
    path = dict.fromkeys(os.path.abspath(os.fsencode(entry)) for entry in sys.path if isinstance(entry, str))
    return Server((top.pid, top.started), os.fsencode(sys.executable), os.getcwdb(), list(path), _environment())


def without_settings(server: Server) -> Server:
    """The server without the variables that a running pool can take on. Only those that choose the GPUs are left."""
    placement = {name: value for name, value in server.environment.items() if name in _PLACEMENT}
    return msgspec.structs.replace(server, environment=placement)


def variables_set_since(server: Server, earlier: Variables) -> Variables:
    """The variables that differ from the server's now, or did `earlier`. One that has been deleted is None."""
    then, now = server.environment, _environment()
    names = (name for name in {*then, *now, *earlier} if not name.startswith(_PLUMBING + _PLACEMENT))
    return {name: now.get(name) for name in names if now.get(name) != then.get(name) or name in earlier}


def _environment() -> dict[bytes, bytes]:
    # Not `os.environb`, which goes stale when a library such as datasets puts a copy in place of `os.environ`.
    return {os.fsencode(name): os.fsencode(value) for name, value in os.environ.copy().items()}


def server_digest(server: Server) -> bytes:
    environment = sorted(pair for pair in server.environment.items() if not pair[0].startswith(_PLUMBING))
    return hashlib.sha256(
        pack([server.process, server.executable, server.directory, server.path, environment])
    ).digest()


def restarting_parent() -> tuple[int, int] | None:
    """The pid and start time of this web worker's master, which would restart it. None in any other process."""
    me, *ancestors = _ancestry()
    is_worker = me.is_fork or multiprocessing.parent_process() or "WERKZEUG_RUN_MAIN" in os.environ
    return (ancestors[0].pid, ancestors[0].started) if ancestors and is_worker else None


@naming_limits()
def _ancestry() -> list[ProcessInfo]:
    """This process, and its ancestors for as long as they run the same executable."""
    me = process_info(os.getpid())
    assert me is not None
    line = [me]
    # After USR2, gunicorn's old master is the new one's parent, but is about to go.
    while (parent := process_info(line[-1].parent)) and str(parent.pid) != os.environ.get("GUNICORN_PID"):
        try:
            is_kin = os.path.samefile(f"/proc/{parent.pid}/exe", "/proc/self/exe")
        except OSError:  # this process has changed user
            is_kin = line[-1].is_fork and line[-1].session == parent.session
        if not is_kin:
            break
        line.append(parent)
    return line
