"""The modes that a stream sets hold for all its steps, and reach nothing else."""

import asyncio
import contextlib
import contextvars
import decimal
import os
import signal
import sqlite3
import sys
import threading
import time
from types import ModuleType

import numpy as np
import pytest

import gpupool
from tests.support import models
from tests.support.processes import in_pool, wait_until

local = threading.local()
variable = contextvars.ContextVar("variable", default=None)
PLAIN = (None, None, 28, "warn")


def modes():
    return getattr(local, "mode", None), variable.get(), decimal.getcontext().prec, np.geterr()["over"]


def count_threads():
    return len(os.listdir("/proc/self/task"))


def set_modes(digits):
    local.mode = decimal.getcontext().prec = digits
    variable.set(digits)
    np.seterr(over="raise")


def seem_to_import_jax():
    sys.modules["jax"] = ModuleType("jax")


class Model:
    def __init__(self):
        self.closed_in, self.running = [], 0

    def modes(self):
        return modes()

    def stream(self, digits):
        set_modes(digits)
        try:
            while True:
                yield modes()
        finally:
            self.closed_in.append(modes())

    async def async_stream(self, digits):
        set_modes(digits)
        try:
            while True:
                yield modes()
        finally:
            self.closed_in.append(modes())

    def alone(self):
        self.running += 1
        time.sleep(0.002)
        self.running -= 1
        return self.running == 0

    def alone_each_step(self):
        for _ in range(20):
            yield self.alone()


@pytest.fixture(scope="module")
def pool(_nothing_outlives_the_module):
    """Its worker seems to have imported a library that keeps modes in threads, for which `local` stands."""
    with gpupool.Pool(1, seem_to_import_jax, devices="cpu") as pool:
        yield pool


@pytest.mark.parametrize("method", ["stream", "async_stream"])
def test_modes_hold_for_the_whole_stream_and_reach_no_other_call(pool, method):
    model = pool.load(Model)
    assert model.modes() == PLAIN
    threads = pool.apply(count_threads)
    streams = {digits: getattr(model, method)(digits) for digits in (5, 7)}
    for _ in range(3):
        for digits, stream in streams.items():
            assert next(stream) == (digits, digits, digits, "raise")
            assert model.modes() == pool.apply(modes) == PLAIN
    for stream in streams.values():
        stream.close()
    wait_until(lambda: pool.apply(count_threads) <= threads)  # an earlier test's thread may have ended too
    assert model.closed_in == [(5, 5, 5, "raise"), (7, 7, 7, "raise")]
    assert model.modes() == PLAIN


def test_a_stream_runs_in_a_worker_that_gevent_has_patched():
    patch = "from gevent import monkey; monkey.patch_all()"
    with gpupool.Pool(1, exec, [patch, {}], devices="cpu", timeout=20) as pool:
        pool.apply(seem_to_import_jax)
        assert list(pool.load(Model).alone_each_step()) == [True] * 20


def test_without_such_a_library_a_stream_can_use_what_belongs_to_the_main_thread():
    class Table:
        def __init__(self):
            self.database = sqlite3.connect(":memory:")

        def rows(self):
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            set_modes(5)
            for (number,) in self.database.execute("values (1), (2)"):
                yield number, modes()[1:3]

    with gpupool.Pool(1, devices="cpu") as pool:
        steps = [(each, pool.apply(modes)[1:3]) for each in pool.load(Table).rows()]
        assert steps == [((number, (5, 5)), PLAIN[1:3]) for number in (1, 2)]


def test_steps_and_calls_still_run_one_at_a_time(pool):
    model = pool.load(Model)
    seen = []
    readers = [threading.Thread(target=lambda: seen.extend(model.alone_each_step())) for _ in range(2)]
    for reader in readers:
        reader.start()
    seen += [model.alone() for _ in range(20)]
    for reader in readers:
        reader.join()
    assert seen == [True] * 60


def test_a_stream_starts_with_the_modes_that_the_initializer_set():
    class Reader:
        def stream(self):
            yield modes()[1:]

    with gpupool.Pool(1, set_modes, [9], devices="cpu") as pool:
        pool.apply(seem_to_import_jax)
        assert list(pool.load(Reader).stream()) == [(9, 9, "raise")]


def test_a_stream_can_use_a_session_of_its_pool(pool):
    class Counter:
        def __init__(self, session):
            self.session = session

        def stream(self, x):
            for _ in range(3):
                (x,) = self.session.run(None, {"x": x})
                yield x.tolist()

    session = pool.session(models.add(1))
    x = np.zeros(2, np.float32)
    steps = pool.load(Counter, session).stream(x)
    assert [(each, session.run(None, {"x": x})[0].tolist()) for each in steps] == [([n, n], [1, 1]) for n in (1, 2, 3)]


def test_a_stream_that_is_closed_early_cleans_up_with_the_globals_of_its_load(scripts):
    definitions = """
        version = "loaded"
        class Reader:
            def stream(self):
                try:
                    yield
                finally:
                    print(version)
    """
    body = """
        stream = pool.load(Reader).stream()
        next(stream)
        version = "later"
        pool.apply(lambda: version)
        stream.close()
        pool.apply(abs, [0])
    """
    assert in_pool(scripts, definitions, body, "1") == ["loaded"]


class Detector:
    """Each `video` holds a lock while it yields, in another way."""

    def __init__(self):
        self.lock, self.slots, self.async_lock = threading.Lock(), threading.Semaphore(), asyncio.Lock()

    @contextlib.contextmanager
    def locked(self):
        with self.lock:
            yield

    def video(self):
        with self.lock:
            yield from range(3)

    def video_by_acquire(self):
        self.lock.acquire()
        try:
            yield from range(3)
        finally:
            self.lock.release()

    def video_by_wrapper(self):
        def inner():
            with self.locked():
                yield from range(3)

        for frame in inner():  # noqa: UP028 (as a decorator would)
            yield frame

    def video_by_iterators(self):
        for _, (frame, _) in enumerate(zip(self.video(), "abc", strict=True)):
            yield frame

    def video_by_closure(self):
        frames = self.video()
        return (next(frames) for _ in range(3))

    def video_by_attribute(self):
        self.sources = [self.video()]
        for _ in range(3):
            yield self.next_frame()

    def next_frame(self):
        return next(self.sources[0])

    async def video_by_async_wrapper(self):
        for frame in self.video():
            yield frame

    def video_by_exit_stack(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.lock)
            yield from range(3)

    def video_by_semaphore(self):
        with self.slots:
            yield from range(3)

    async def video_by_asyncio(self):
        async with self.async_lock:
            for frame in range(3):
                yield frame

    async def image(self):
        with self.lock:
            self.slots.acquire(blocking=True)
            self.slots.release()
        async with self.async_lock:
            return "boxes"

    def wait_for_another_lock(self):
        other = threading.Lock()
        other.acquire()
        threading.Timer(1.6, other.release).start()
        with other:
            return "waited"


@pytest.mark.parametrize("way", [name for name in vars(Detector) if name.startswith("video")])
def test_a_stream_whose_lock_another_call_needs_is_closed_and_says_why(way):
    with gpupool.Pool(1, devices="cpu") as pool:
        detector = pool.load(Detector)
        stream, innocent = getattr(detector, way)(), pool.load(Detector).video()
        assert (next(stream), next(innocent), detector.image()) == (0, 0, "boxes")
        with pytest.raises(gpupool.GpuPoolError, match=r"deadlock: .* Yield outside the lock"):
            next(stream)
        assert list(innocent) == [1, 2]


def test_a_stream_that_is_closed_for_its_lock_cleans_up_before_the_call_goes_on():
    class Camera:
        def __init__(self):
            self.lock, self.database = threading.Lock(), sqlite3.connect(":memory:")
            self.database.execute("create table log (event)")

        def video(self):
            try:
                with self.lock:
                    yield 0
            finally:
                time.sleep(0.1)  # the lock is free by now
                self.database.execute("insert into log values ('closed')")  # which only the main thread may do

        def image(self):
            with self.lock:
                return self.database.execute("select * from log").fetchall()

    with gpupool.Pool(1, devices="cpu") as pool:
        camera = pool.load(Camera)
        stream = camera.video()
        assert (next(stream), camera.image()) == (0, [("closed",)])


def test_a_stream_keeps_a_lock_that_nobody_needs(pool):
    with gpupool.pinned(pool.load(Detector)) as detector:
        stream = detector.video()
        assert (next(stream), detector.wait_for_another_lock(), list(stream)) == (0, "waited", [1, 2])


def test_a_generator_that_a_residents_thread_reads_keeps_its_lock_beside_a_stream(pool):
    class Recorder(Detector):
        def start(self):
            self.frames, self.recorded, self.has_begun = self.video(), [], threading.Event()
            self.thread = threading.Thread(target=self.record)
            self.thread.start()
            self.has_begun.wait()

        def record(self):
            for frame in self.frames:
                self.recorded.append(frame)
                self.has_begun.set()
                time.sleep(0 if frame else 2)

        def count(self):
            yield from range(3)

        def finish(self):
            with self.lock:
                self.thread.join()
                return self.recorded

    with gpupool.pinned(pool.load(Recorder)) as recorder:
        stream = recorder.count()
        assert next(stream) == 0
        recorder.start()
        assert (recorder.finish(), list(stream)) == ([0, 1, 2], [1, 2])


def test_a_stream_is_closed_for_its_lock_though_its_resident_has_a_thread():
    class Watched(Detector):
        def __init__(self):
            super().__init__()
            threading.Thread(target=self.watch, daemon=True).start()

        def watch(self):
            time.sleep(600)

        def stream(self):
            yield from self.video()

    with gpupool.Pool(1, devices="cpu") as pool:
        detector = pool.load(Watched)
        stream = detector.stream()
        assert (next(stream), detector.image()) == (0, "boxes")


def test_a_methods_own_tasks_may_wait_for_each_others_lock_beside_a_stream(pool):
    class Client:
        def __init__(self):
            self.lock = asyncio.Lock()

        async def stream(self):
            for number in range(2):
                yield number

        @contextlib.asynccontextmanager
        async def locked(self):
            async with self.lock:
                yield

        async def hold(self, seconds):
            async with self.locked():
                return await asyncio.sleep(seconds, self.lock.locked())

        async def both(self):
            return await asyncio.gather(self.hold(1.6), self.hold(0))

    client = pool.load(Client)
    stream = client.stream()
    assert (next(stream), client.both(), list(stream)) == (0, [True, True], [1])


def test_a_stream_on_its_own_thread_gets_the_lock_that_a_paused_one_holds():
    with gpupool.Pool(1, lambda: sys.modules.update(jax=ModuleType("jax")), devices="cpu") as pool:
        detector = pool.load(Detector)
        first = detector.video()
        assert (next(first), list(detector.video())) == (0, [0, 1, 2])
        with pytest.raises(gpupool.GpuPoolError, match="deadlock"):
            next(first)


def test_streams_that_wait_to_be_closed_do_not_count_against_max_pending():
    with gpupool.Pool(1, devices="cpu", max_pending=1) as pool:
        call = pool.load(lambda: lambda function, *args: function(*args))
        streams = [call(lambda: (n for n in range(3))) for _ in range(5)]
        running = gpupool.submit(call, time.sleep, 0.3)
        wait_until(lambda: running.running() or running.done())
        streams.clear()
        assert call(abs, -1) == 1
