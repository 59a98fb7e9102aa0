"""asyncio, streams, pins and options."""

import asyncio
import os
import signal
import sys
import time

import numpy as np
import pytest

import gpupool
from tests.support.processes import ROOT, Gate, note, notes, pool_pids, shared_bytes, wait_until, wait_until_gone


class Service:
    def __init__(self):
        self.sums = {}

    def run(self, function, *args):
        return function(*args)

    def accumulate(self, key, value):
        self.sums[key] = self.sums.get(key, 0) + value
        return self.sums[key], os.getpid()

    def count(self, stop, log=None):
        try:
            for value in range(stop):
                log and note(log, value)
                yield value
        finally:
            log and note(log, "closed")
        return "done"

    def fail_after_one(self):
        yield os.getpid()
        raise KeyError("second")

    async def later(self, value):
        await asyncio.sleep(0)
        return value

    async def count_later(self, stop):
        for value in range(stop):
            yield await self.later(value)


@pytest.fixture(scope="module")
def service(pool):
    return pool.load(Service)


@pytest.mark.parametrize("where", ["pool", "local"])
def test_acall_and_astream(pool, service, where):
    target = service if where == "pool" else Service()

    async def main():
        with pytest.raises(ValueError, match="invalid literal"):
            await gpupool.acall(target.run, int, "x")
        streams = [
            [value async for value in gpupool.astream(method, 3)] for method in (target.count, target.count_later)
        ]
        return await gpupool.acall(target.later, value=5), streams

    assert asyncio.run(main()) == (5, [[0, 1, 2]] * 2)


def test_cancelled_async_calls_are_skipped_and_their_memory_comes_back(tmp_path):
    gate, log = Gate(tmp_path), tmp_path / "log"

    async def main(pool, service):
        blocker = asyncio.create_task(gpupool.acall(service.run, gate))
        calls = [gpupool.acall(service.run, lambda x: note(log, x[0]) or x, np.full(10_000, n)) for n in range(200)]
        tasks = [asyncio.create_task(call) for call in calls]
        await asyncio.to_thread(gate.arrived)  # so the loop is not blocked meanwhile
        for task in tasks[1::2]:
            task.cancel()
        await asyncio.to_thread(wait_until, lambda: pool.stats().queued == 100)
        gate.open()
        return [array[0] for array in (await asyncio.gather(blocker, *tasks[::2]))[1:]]

    with gpupool.Pool(1, devices="cpu") as pool:
        assert asyncio.run(main(pool, pool.load(Service))) == list(range(0, 200, 2))
        assert list(map(int, notes(log))) == list(range(0, 200, 2))
        wait_until(lambda: shared_bytes(pool) < 10_000)


def test_a_stream_advances_only_as_it_is_read_and_holds_no_worker(tmp_path):
    with gpupool.Pool(1, devices="cpu") as pool:
        service = pool.load(Service)
        stream = service.count(10, tmp_path / "log")
        assert (next(stream), next(stream), service.run(abs, -1)) == (0, 1, 1)
        assert notes(tmp_path / "log") == ["0", "1"]
        del stream
        wait_until(lambda: notes(tmp_path / "log")[-1] == "closed")


def test_a_stream_ends_or_fails_as_its_generator_does(pool, service):
    def relay():
        yield (yield from service.count(2))

    assert list(relay()) == [0, 1, "done"]
    assert [list(each) for each in gpupool.imap(service.count, [1, 2])] == [[0], [0, 1]]
    stream = service.fail_after_one()
    next(stream)
    with pytest.raises(KeyError, match="second"):
        next(stream)
    assert list(stream) == []


@pytest.mark.parametrize("why", ["reload", "maxtasksperchild"])
def test_a_stream_keeps_its_worker_when_that_is_being_replaced(why):
    with gpupool.Pool(1, maxtasksperchild=2 if why != "reload" else None, devices="cpu") as pool:
        service = pool.load(Service)
        old, stream = pool_pids(pool)[1], service.count(5)
        assert next(stream) == 0
        if why == "reload":
            pool.reload()
        assert service.run(os.getpid) != old
        assert list(stream) == [1, 2, 3, 4]
        wait_until_gone([old])


def test_lost_state_is_an_error_and_other_pins_carry_on():
    with gpupool.Pool(2, devices="cpu", retries=3) as pool:
        service = pool.load(Service)
        with gpupool.pinned(service) as a, gpupool.pinned(service) as b, gpupool.pinned(service) as c:
            pins = dict(zip("abc", (a, b, c), strict=True))
            futures = {key: [gpupool.submit(pin.accumulate, key, n) for n in range(50)] for key, pin in pins.items()}
            workers = {}
            for key, each in futures.items():
                sums, pids = zip(*(future.result() for future in each), strict=True)
                assert list(sums) == np.cumsum(range(50)).tolist()
                (workers[key],) = set(pids)
            if workers["c"] == workers["b"]:  # it went to whichever was less busy
                a, b, workers["a"], workers["b"] = b, a, workers["b"], workers["a"]
            assert workers["a"] == workers["c"] != workers["b"]
            other = "a" if b is pins["a"] else "b"
            stream = a.count(3)
            os.kill(workers["a"], signal.SIGKILL)
            for _ in range(2):
                for call in (lambda: a.accumulate("a", 1), lambda: c.accumulate("c", 1)):
                    with pytest.raises(gpupool.WorkerLost, match="SIGKILL"):
                        call()
            with pytest.raises(gpupool.WorkerLost, match="pinned to is gone"):
                next(stream)
            assert b.accumulate(other, 1) == (1226, workers["b"])
        with pytest.raises(ValueError, match="block has ended"):
            b.accumulate("b", 1)


def test_options_set_one_methods_timeout_and_retries(tmp_path):
    from tests.support.faults import fail_first

    with gpupool.Pool(1, devices="cpu", timeout=0.5) as pool:
        service = pool.load(Service)
        assert gpupool.options(service.run, timeout=None)(time.sleep, 0.7) is None
        with pytest.raises(gpupool.TaskTimeout, match=r"0\.1 s"):
            gpupool.submit(gpupool.options(service.run, timeout=0.1), time.sleep, 100).result()
        assert (
            gpupool.options(service.run, retries=1, timeout=30)(fail_first, tmp_path / "log", 1, "exit") == "recovered"
        )
        with pytest.raises(TypeError, match="unknown option 'time_out'"):
            gpupool.options(service.run, time_out=1)


def test_mypy_checks_a_users_calls_through_a_handle(scripts, cache):
    program = scripts.write(
        "typed.py",
        """
        from collections.abc import Iterator
        import gpupool
        class Model:
            def __init__(self, path: str) -> None: ...
            def score(self, text: str) -> float: return 0
            def words(self, text: str) -> Iterator[str]: yield text
        model = gpupool.preload(Model, "path")
        gpupool.preload(Model, 1)  # wrong
        model.score(1)  # wrong
        model.scoer("a")  # wrong
        a: float = gpupool.submit(gpupool.options(model.score, timeout=1), "a").result()
        gpupool.submit(model.score, 1)  # wrong
        session = gpupool.InferenceSession("model.onnx")
        gpupool.submit(session.run, None, {"x": 1})
        session.run(None)  # wrong
        async def main() -> None:
            b: str = await gpupool.acall(model.score, "a")  # wrong
            with gpupool.pinned(model) as pinned:
                async for word in gpupool.astream(pinned.words, "a"):
                    word + 1  # wrong
        """,
    )
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--follow-imports=silent",
        "--cache-dir",
        cache.mkdir("mypy"),
        program.name,
    ]
    report, _ = scripts.popen(command, env={"MYPYPATH": str(ROOT)}).communicate()
    wrong = {number for number, line in enumerate(program.read_text().splitlines(), 1) if "# wrong" in line}
    assert {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line} == wrong, report


def test_a_pinned_map_that_turns_slow_keeps_its_order_and_can_be_stopped(pool):
    class Log:
        def __init__(self):
            self.items = []

        def add(self, item):
            self.items.append(item)
            time.sleep(0.02 * (item >= 3000))

        def read(self):
            return self.items

    with gpupool.pinned(pool.load(Log)) as log:
        results = gpupool.imap(log.add, range(20_000))
        for _ in range(3010):
            next(results)
        results.close()
        items = log.read()
    assert items[:3010] == list(range(3010)) and items == sorted(items) and len(items) < 3200
