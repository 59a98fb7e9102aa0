"""Works out which server this process belongs to, and what must be the same in processes that share a pool.

A server is a process with its descendants that run the same executable.
"""

import multiprocessing
import os
import re
import sys
from collections.abc import Iterator
from itertools import islice

from gpupool import context
from gpupool.protocol.host import ProcessInfo, naming_limits, process_info
from gpupool.protocol.messages import Server, Variables

# The variables that servers set for their own use, in some of their processes or for each job.
_SERVERS_OWN = re.compile(
    rb"""WERKZEUG_(RUN_MAIN|SERVER_FD) | RUN_MAIN | UWSGI_(RELOADS|ORIGINAL_PROC_NAME)
    | GUNICORN_(PID|FD|DIRTY_SOCKET) | SERVER_SOFTWARE | LISTEN_(PID|FDS|FDNAMES)
    | _MP_FORK_.* | CELERY_LOG_.* | celery_dummy_proxy
    | FORKED_BY_MULTIPROCESSING | MULTIPROCESSING_FORKING_DISABLE | MP_MAIN_FILE
    | RQ_(JOB|WORKER|EXECUTION)_ID | LITSERVE_WORKER_ID | PYTEST_CURRENT_TEST""",
    re.VERBOSE,
)
# These variables mark a web or task worker that its master has started by exec, and would restart.
_CHILD_MARKERS = ("WERKZEUG_RUN_MAIN", "FORKED_BY_MULTIPROCESSING", "RQ_JOB_ID")
_MOST_ENTRIES = 256  # the most files that are looked at in one folder of `sys.path`

# These variables choose the GPUs, so it is no use to set them in a worker that is running.
PLACEMENT = (b"CUDA_VISIBLE_DEVICES", b"CUDA_DEVICE_ORDER")

# The server of the shared pool that was last used. A private pool's workers get it, so as to find that shared pool.
last_used: Server | None = None
_with_modules: set[bytes] = set()  # the entries of `sys.path` that are known to hold modules


def this_server() -> Server:
    """The server as this process sees it now. A worker belongs to its pool's server."""
    if context.worker is not None:
        return context.worker.setup.inheritance.server
    *_, top = _ancestry()
    path = dict.fromkeys(os.path.abspath(os.fsencode(entry)) for entry in sys.path if isinstance(entry, str))
    _with_modules.add(directory := os.getcwdb())  # even if empty, as the server may soon write there
    empty = [entry for entry in path if entry not in _with_modules and _holds_no_modules(entry)]
    _with_modules.update(path.keys() - empty)
    return Server((top.pid, top.started), os.fsencode(sys.executable), directory, list(path), empty, _environment())


def _holds_no_modules(entry: bytes) -> bool:
    """Whether an entry of `sys.path` is a folder with nothing in it but folders of data, as Dask gives each worker."""
    try:
        return all(each.is_dir() and not any(map(_may_be_code, _entries(each.path))) for each in _entries(entry))
    except OSError:  # a zip file, or a name that only some import hook knows
        return False


def _entries(folder: bytes) -> Iterator[os.DirEntry[bytes]]:
    with os.scandir(folder) as entries:
        yield from islice(entries, _MOST_ENTRIES)


def _may_be_code(entry: os.DirEntry[bytes]) -> bool:
    return entry.is_dir() or entry.name.endswith((b".py", b".pyc", b".so"))


def variables_set_since(server: Server, earlier: Variables) -> Variables:
    """Gives the variables that now differ from the server's, and those in `earlier`. A deleted one is None."""
    then, now = server.environment, _environment()
    names = {*then, *now, *earlier}.difference(PLACEMENT)
    return {name: now.get(name) for name in names if now.get(name) != then.get(name) or name in earlier}


def _environment() -> dict[bytes, bytes]:
    """The variables that a shared pool's workers get, and so that decide who shares it."""
    # Not `os.environb`, which goes stale when a library such as datasets puts a copy in place of `os.environ`.
    variables = {os.fsencode(name): os.fsencode(value) for name, value in os.environ.copy().items()}
    ignored = [name.strip() for name in variables.get(b"GPUPOOL_IGNORE", b"").split(b",")]
    if wrong := next((name for name in ignored if re.search(rb"[\s=;:*]", name)), None):
        raise ValueError(f"GPUPOOL_IGNORE must be whole names with commas between them, not {os.fsdecode(wrong)!r}")
    return {name: value for name, value in variables.items() if not (name in ignored or _SERVERS_OWN.fullmatch(name))}


def restarting_parent() -> tuple[int, int] | None:
    """The pid and start time of this web worker's master, which would restart it. None in any other process."""
    me, *ancestors = _ancestry()
    is_worker = me.is_fork or multiprocessing.parent_process() or any(name in os.environ for name in _CHILD_MARKERS)
    return (ancestors[0].pid, ancestors[0].started) if ancestors and is_worker else None


@naming_limits()
def _ancestry() -> list[ProcessInfo]:
    """This process, and its ancestors for as long as they run the same executable."""
    me = process_info(os.getpid())
    assert me is not None
    line = [me]
    # After USR2, gunicorn's old master is the new one's parent, but is about to go.
    old_master = os.environ.get("GUNICORN_PID")
    while (parent := process_info(line[-1].parent)) and str(parent.pid) != old_master:
        try:
            is_kin = os.path.samefile(f"/proc/{parent.pid}/exe", "/proc/self/exe")
        except OSError:  # this process has changed user
            is_kin = line[-1].is_fork and line[-1].session == parent.session
        if not is_kin:
            break
        line.append(parent)
    return line
