import mmap
import os

import pytest

from gpupool.protocol import host
from gpupool.protocol.host import free_memory, usable_cores


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


V1, V2 = "4:cpu,cpuacct:/a/b\n3:memory:/a/b\n", "0::/a/b\n"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (V2, {"a/b/cpu.max": "150000 100000"}, 2),
        (V2, {"a/b/cpu.max": "max 100000", "a/cpu.max": "400000 100000"}, 4),
        (V2, {"cpu.max": "20000 100000"}, 1),
        (V2, {"a/b/cpu.max": "max 100000"}, 64),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "150000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 2),
        (V1, {"cpu,cpuacct/a/b/cpu.cfs_quota_us": "-1", "cpu,cpuacct/a/b/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_quota_caps_64_cores(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    monkeypatch.setattr(host, "ROOT", machine(tmp_path, {"proc/self/cgroup": groups, **files}))
    assert usable_cores() == cores


@pytest.mark.parametrize(("limit", "free"), [("5000", 1570), ("max", 1024_000)])
def test_free_memory_counts_a_containers_limit_and_its_reclaimable_cache(tmp_path, monkeypatch, limit, free):
    files = {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 1000 kB\n",
        "proc/self/cgroup": V2,
        "sys/fs/cgroup/a/memory.max": limit,
        "sys/fs/cgroup/a/memory.current": "4000",
        "sys/fs/cgroup/a/memory.stat": "anon 3400\nactive_file 200\ninactive_file 300\nslab_reclaimable 70\nslab 100\n",
    }
    monkeypatch.setattr(host, "ROOT", machine(tmp_path, files))
    assert free_memory() == free


def test_small_requests_add_up_to_a_memory_error(monkeypatch):
    taken = 0
    monkeypatch.setattr(host, "free_memory", lambda: (100 << 20) - taken)
    monkeypatch.setattr(host._reading, "stale_at", 0)
    with pytest.raises(MemoryError, match="is free"):
        for _ in range(2000):
            host.require_memory(100_000)
            taken += 100_000
    assert 80 << 20 < taken < 90 << 20


def test_private_memory_leaves_out_segments_where_statm_shows_nothing_shared(monkeypatch):
    with mmap.mmap(-1, 64 << 20) as segment:
        segment.write(bytes(64 << 20))
        usual, words = host.private_memory(), host._words
        monkeypatch.setattr(
            host, "_words", lambda path: [*words(path)[:2], "0"] if path.name == "statm" else words(path)
        )
        assert abs(host.private_memory() - usual) < 16 << 20


def test_a_fork_is_told_from_an_exec_without_flags(scripts):
    source = """
        import os, pathlib, re
        from gpupool.protocol.host import process_info
        read = pathlib.Path.read_bytes
        def without_flags(path):
            return re.sub(rb"(\\) (\\S+ ){6})\\d+", rb"\\g<1>0", read(path)) if path.name == "stat" else read(path)
        pathlib.Path.read_bytes = without_flags
        print(process_info(os.getpid()).is_fork, flush=True)
        os.wait() if os.fork() else print(process_info(os.getpid()).is_fork)
        """
    assert scripts.run(source) == ["False", "True"]
