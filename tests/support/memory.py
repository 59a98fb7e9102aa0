"""A stand-in for a container's memory limit, and counts of what has run."""

from gpupool.protocol import host
from tests.support.processes import pool_pids, wait_until_at_rest

MB = 1 << 20


def limit_free_memory(monkeypatch, folder, free):
    """Puts this process in a pretend cgroup that has `free` bytes left."""
    files = {
        "proc/meminfo": f"MemAvailable: {1 << 30} kB",
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": str(free),
        "sys/fs/cgroup/memory.current": "0",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    monkeypatch.setattr(host, "ROOT", folder)
    monkeypatch.setattr(host._reading, "stale_at", 0)


def completed_at_rest(pool):
    """How many items have ended once no more run, though some may wait."""
    wait_until_at_rest(*pool_pids(pool))
    return pool.stats().completed
