"""Waiting on conditions, running scripts as users would, and looking at processes from outside."""

import os
import pickle
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

import cloudpickle
import psutil

ROOT = Path(__file__).parents[2]
# From 3.12, Python warns a script that forks while it has threads, as one with a pool does.
FORK_WARNING = "ignore:This process (pid=:DeprecationWarning"
# It skips the clean-up at exit, which ONNX Runtime does not survive once CUDA has failed.
_CALL = """
    import os, pathlib, pickle, sys
    sys.path[:], function = pickle.loads(pathlib.Path("call").read_bytes())
    pathlib.Path("result").write_bytes(pickle.dumps(pickle.loads(function)()))
    os._exit(0)
    """


def wait_until(condition, timeout=20, explain=lambda: "the condition never held"):
    """Returns the condition's first true value. A long wait looks less often, and leaves the cores to others."""
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < timeout, explain()
        time.sleep(min(0.005 + waited / 20, 0.2))
    return result


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until_gone(pids, timeout=20):
    wait_until(lambda: not any(map(is_alive, pids)), timeout, lambda: f"alive: {list(filter(is_alive, pids))}")


def wait_until_at_rest(*pids):
    """Waits until these processes, and this one's other threads, have done all that they can for now.

    A test of what must not happen waits so, where a pause would be too short on a busy machine: a thread that
    is only waiting for a core does not count as asleep.
    """

    def is_asleep(thread):
        try:
            return (thread / "stat").read_text().rpartition(")")[2].split()[0] == "S"
        except OSError:  # it has just ended
            return False

    def stays_asleep():
        for _ in range(10):
            threads = [thread for pid in ("self", *pids) for thread in Path(f"/proc/{pid}/task").iterdir()]
            if not all(is_asleep(each) for each in threads if int(each.name) != threading.get_native_id()):
                return False
            time.sleep(0.005)
        return True

    wait_until(stays_asleep, explain=lambda: "the processes never came to rest")


def once_blocked(action):
    """Calls `action` on another thread, once this process is at rest, and so its caller is waiting for something."""
    threading.Thread(target=lambda: (wait_until_at_rest(), action()), daemon=True).start()


def _links(pid):
    for entry in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            yield entry, os.readlink(entry)


def descriptors(pid="self"):
    """The kinds that a pool opens."""
    unix = {f"socket:[{line.split()[6]}]" for line in Path("/proc/net/unix").read_text().splitlines()}
    targets = (target for _, target in _links(pid))
    return Counter(
        target for target in targets if target in unix or target.startswith(("/memfd:", "anon_inode:[eventfd"))
    )


def shared_bytes(pool):
    """What the pool's segments and recipes hold. The coordinator has every one of them open."""
    total = 0
    for entry, target in _links(pool.stats().coordinator_pid):
        with suppress(OSError):
            total += entry.stat().st_blocks * 512 if "memfd:" in target and "journal" not in target else 0
    return total


def pool_pids(pool):
    stats = pool.stats()
    return [stats.coordinator_pid, *(worker.pid for worker in stats.workers)]


def kill_workers(pool):
    pids = pool_pids(pool)[1:]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not set(pids) & set(pool_pids(pool)))


def map_threads():
    """How many threads of this process own or feed a map."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return sum(any("/client/maps/" in frame.f_code.co_filename for frame, _ in stack) for stack in stacks)


def libraries(pid):
    return Path(f"/proc/{pid}/maps").read_text()


def note(path, text=""):
    """Appends a line, atomically."""
    with open(path, "a") as file:
        file.write(f"{text}\n")


def notes(path):
    return path.read_text().splitlines() if path.exists() else []


class Gate:
    """Holds tasks until the test opens it."""

    def __init__(self, folder, name="gate"):
        self._arrivals, self._open = folder / f"{name}.arrivals", folder / f"{name}.open"

    def __call__(self, value=None):
        note(self._arrivals, os.getpid())
        while not self._open.exists():
            time.sleep(0.005)
        return value

    def arrived(self, count=1):
        """The pids of the first `count` tasks."""
        wait_until(lambda: len(notes(self._arrivals)) >= count)
        return [int(pid) for pid in notes(self._arrivals)[:count]]

    def open(self):
        self._open.touch()


class Scripts:
    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    def popen(self, command, env=None, **options):
        env = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONWARNINGS": FORK_WARNING, **(env or {})}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        env = {name: value for name, value in env.items() if value is not None}
        self._started.append(subprocess.Popen(command, cwd=self.folder, env=env, **options))
        return self._started[-1]

    def start(self, source, **options):
        return self.popen([sys.executable, self.write("script.py", source)], **options)

    def run(self, source, second_pools=(), **options):
        """The lines that a script prints. It must succeed, and log only the causes of its `second_pools`."""
        process = self.start(source, **options)
        out, err = process.communicate(timeout=100)
        assert (process.returncode, len(err.splitlines())) == (0, len(second_pools)), f"{out}\n{err}"
        for cause, line in zip(second_pools, err.splitlines(), strict=True):
            assert re.search(f"a second pool, as .*{cause}", line), err
        return out.splitlines()

    def call(self, function, **options):
        """What a function returns in a new process, in which gpupool has no part."""
        (self.folder / "call").write_bytes(pickle.dumps((sys.path, cloudpickle.dumps(function))))
        process = self.start(_CALL, **options)
        out, err = process.communicate(timeout=100)
        assert process.returncode == 0, f"{out}\n{err}"
        return pickle.loads((self.folder / "result").read_bytes())

    def end_all(self):
        for process in self._started:
            with process:
                if process.poll() is None:
                    for descendant in psutil.Process(process.pid).children(recursive=True):
                        with suppress(psutil.NoSuchProcess):
                            descendant.kill()
                    process.kill()


def in_pool(scripts, definitions, body, arguments="1"):
    """The lines printed by a script that runs `body` with a `pool`."""
    body = textwrap.indent(textwrap.dedent(body), "    ")
    header = f"with gpupool.Pool({arguments}, devices='cpu') as pool:"
    return scripts.run(f"import gpupool\n{textwrap.dedent(definitions)}\n{header}\n{body}")


def run_example(scripts, name, *arguments, env):
    process = scripts.popen([sys.executable, ROOT / "examples" / name, *arguments], env=env)
    out, err = process.communicate(timeout=100)
    assert process.returncode == 0, f"{out}\n{err}"
    return out.splitlines()
