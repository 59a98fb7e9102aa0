import asyncio
import concurrent.futures
import copy
import dataclasses
import inspect
import os
import pickle
import signal
import sys
import threading
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import gpupool
from tests.support.processes import Gate, in_pool, note, notes, once_blocked, wait_until


@dataclasses.dataclass
class Config:
    rate: int


class Model:
    def __init__(self, scale=2, log=None):
        self.scale, self.log = scale, log
        self.labels, self.config, self.weights = {"a": [1]}, Config(22050), np.ones(3)
        self.lock = threading.Lock()
        if log:
            note(log, f"built {os.getpid()}")

    def __call__(self, x):
        return x * self.scale

    def submit(self, x, *, plus=0):
        return x * self.scale + plus

    def where(self, _=None):
        return os.getpid()

    @property
    def negate(self):
        return lambda x: -x

    def __del__(self):
        if self.log:
            note(self.log, "freed")


@pytest.fixture(scope="module")
def model(pool):
    return pool.load(Model, scale=3)


def test_a_handle_calls_its_resident_and_reserves_no_names(pool, model):
    assert (model(2), model.submit(2, plus=1), model.negate(2)) == (6, 7, -2)
    assert gpupool.submit(model.submit, 1, plus=1).result() == 4
    assert list(gpupool.imap(model, range(100))) == list(range(0, 300, 3))
    assert pool.map(model.submit, [1]) == pool.map(model, [1]) == [3]
    assert pickle.loads(pickle.dumps(model))(1) == copy.deepcopy(model)(1) == 3


def test_the_free_functions_work_on_local_objects():
    local = Model()
    assert gpupool.submit(local, 2).result() == 4
    assert isinstance(gpupool.submit(local, None).exception(), TypeError)
    assert [type(result) for result in gpupool.imap(local, [1, None], return_exceptions=True)] == [int, TypeError]


def test_plain_attributes_arrive_as_read_only_copies(pool, model):
    assert (model.scale, model.labels, model.config.rate) == (3, {"a": [1]}, 22050)
    for change in (lambda: model.labels["a"].append(2), lambda: setattr(model.config, "rate", 1)):
        with pytest.raises(TypeError, match="read-only copy"):
            change()
    assert not model.weights.flags.writeable
    with pytest.raises(AttributeError, match=r"Model\.lock is not plain data"):
        _ = model.lock
    with pytest.raises(AttributeError, match="each worker has its own Model"):
        model.scale = 4
    assert not hasattr(model, "absent")


def test_in_its_own_pool_a_handle_is_the_local_object(pool, model):
    assert pool.apply(lambda: (type(model) is Model, model.where() == os.getpid())) == (True, True)
    wrapper = pool.load(lambda inner: lambda x: inner(x) + 1, model)
    assert wrapper(2) == 7


def test_in_another_pool_a_handle_calls_its_own(pool, model):
    own = {worker.pid for worker in pool.stats().workers}
    with gpupool.Pool(2, devices="cpu") as cpus:
        results = cpus.map(lambda x: (model(np.full(50_000, x))[0], model.where()), range(20))
    assert [value for value, _ in results] == list(range(0, 60, 3))
    assert {pid for _, pid in results} <= own


def test_a_factory_by_name_is_not_imported_in_the_caller(scripts):
    scripts.write("heavy.py", "class Model:\n    def ping(self): return 'pong'")
    source = """
        import sys, gpupool
        with gpupool.Pool(1, devices="cpu") as pool:
            print(pool.load("heavy:Model").ping(), "heavy" in sys.modules)
        """
    assert scripts.run(source) == ["pong False"]


@pytest.mark.parametrize(
    ("factory", "cause"), [("no_such_module:Model", ModuleNotFoundError), (lambda: 1 / 0, ZeroDivisionError)]
)
def test_a_failed_load_gives_the_cause_and_leaves_the_pool_usable(pool, model, factory, cause):
    with pytest.raises(gpupool.StartupError, match=cause.__name__) as caught:
        pool.load(factory)
    assert isinstance(caught.value.__cause__, cause)
    assert model(1) == 3


def test_unload_waits_for_calls_already_made_and_then_refuses(pool, tmp_path):
    gate = Gate(tmp_path)
    handle = pool.load(lambda: gate)
    futures = [gpupool.submit(handle, value) for value in range(8)]
    once_blocked(gate.open)
    pool.unload(handle)
    assert (tmp_path / "gate.open").exists()
    assert [future.result() for future in futures] == list(range(8))
    for call in (handle, lambda: pool.apply(lambda: handle())):
        with pytest.raises(ValueError, match="has been unloaded"):
            call()
    with pytest.raises(ValueError, match="not a handle of this pool"):
        pool.unload(gate)


def test_unload_frees_a_resident_that_tasks_have_used_as_a_global(scripts):
    source = """
        import pathlib, gpupool
        from tests.client.test_handles import Model
        log = pathlib.Path("log")
        def use(): return model(1) + table["model"](1)
        def plain(): return model(1)
        with gpupool.Pool(1, devices="cpu") as pool:
            model = pool.load(Model, log=log)
            table = {"model": model}
            print(pool.apply(use), pool.apply(plain))
            pool.unload(model)
            print(log.read_text().split()[-1])
        """
    assert scripts.run(source) == ["4 2", "freed"]


def test_a_resident_that_another_was_built_from_stays_until_that_one_goes(tmp_path):
    with gpupool.Pool(1, devices="cpu") as pool:
        inner = pool.load(Model, log=tmp_path / "log")
        outer = pool.load(lambda model: lambda x: model(x), inner)
        pool.unload(inner)
        pool.submit(os._exit, 1).exception()
        assert outer(1) == 2
        pool.unload(outer)
        wait_until(lambda: notes(tmp_path / "log")[-1] == "freed")


def test_each_load_builds_once_in_every_worker(pool, tmp_path):
    _kept = pool.load(Model, log=tmp_path / "log")  # a resident is freed with its last handle
    assert sorted(notes(tmp_path / "log")) == sorted(f"built {worker.pid}" for worker in pool.stats().workers)


def poll(future):
    while not future.done():
        time.sleep(0.01)
    return future.result()


WAITS = {
    "call": lambda method, *args: method(*args),
    "acall": lambda method, *args: asyncio.run(gpupool.acall(method, *args)),
    "wait": lambda method, *args: concurrent.futures.wait([gpupool.submit(method, *args)]).done.pop().result(),
    "poll": lambda method, *args: poll(gpupool.submit(method, *args)),
    "imap": lambda method, *args: list(gpupool.imap(method, [partial(*args)])),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_call_that_would_wait_on_itself_raises(wait):
    with gpupool.Pool(1, devices="cpu") as first, gpupool.Pool(1, devices="cpu") as second:
        here, there = (pool.load(lambda: lambda function, *args: function(*args)) for pool in (first, second))
        with pytest.raises(gpupool.GpuPoolError, match="deadlock"):
            here(WAITS[wait], there, lambda handle: pickle.loads(handle)(abs, -1), pickle.dumps(here))
        assert here(there, abs, -1) == 1


def test_two_pools_that_wait_on_each_other_raise(tmp_path):
    gate = Gate(tmp_path)
    with gpupool.Pool(1, devices="cpu") as first, gpupool.Pool(1, devices="cpu") as second:
        here, there = first.load(lambda: abs), second.load(lambda: abs)
        futures = [first.submit(lambda: there(gate(-1))), second.submit(lambda: here(gate(-1)))]
        gate.arrived(2)
        gate.open()
        others = [future.result() for future in futures if "deadlock" not in str(future.exception(60))]
        assert others in ([], [1])  # one may go on, once the other has failed


def test_a_broadcast_that_waits_for_a_worker_which_waits_for_it_is_a_deadlock(tmp_path):
    gate = Gate(tmp_path)
    with gpupool.Pool(1, devices="cpu") as first, gpupool.Pool(1, devices="cpu") as second:
        here, there = first.load(lambda: abs), second.load(lambda: abs)
        broadcast = first.submit(lambda: gpupool.broadcast(there, gate(-1)))
        call = second.submit(lambda: here(gate(-1)))
        gate.arrived(2)
        gate.open()
        assert "deadlock" in str(call.exception(60))
        assert broadcast.result(60) == [1]


def test_two_broadcasts_that_wait_for_each_other_are_a_deadlock(tmp_path):
    gate = Gate(tmp_path)
    with gpupool.Pool(2, devices="cpu") as first, gpupool.Pool(1, devices="cpu") as second:
        here, there = first.load(lambda: abs), second.load(lambda: abs)
        futures = [
            first.submit(lambda: gpupool.broadcast(there, gate(-1))),
            second.submit(lambda: gpupool.broadcast(here, gate(-1))),
        ]
        gate.arrived(2)
        gate.open()
        assert "deadlock" in str([future.exception(60) for future in futures])
        assert (here(-1), there(-1)) == (1, 1)


def test_a_pinned_call_to_a_waiting_worker_is_a_deadlock_beside_an_idle_one(tmp_path):
    gate = Gate(tmp_path)

    def pin_to_both_workers(here):
        with gpupool.pinned(here) as one, gpupool.pinned(here) as other:
            one(0), other(0)
            gate()
            return one(-1), other(-1)

    with gpupool.Pool(2, devices="cpu") as first, gpupool.Pool(1, devices="cpu") as second:
        here, there = first.load(lambda: abs), second.load(lambda: abs)
        futures = [second.submit(pin_to_both_workers, here)]
        gate.arrived()
        futures.append(first.submit(lambda: there(gate(-1))))
        gate.arrived(2)
        gate.open()
        assert "deadlock" in str([future.exception(60) for future in futures])


def test_a_worker_that_computes_beside_a_call_back_into_its_pool_is_no_deadlock():
    def start_and_compute(there, here):
        future = gpupool.submit(there, lambda: pickle.loads(here)(abs, -1))
        until = time.process_time() + 2.5
        while time.process_time() < until:
            pass
        return future.done()

    with gpupool.Pool(1, devices="cpu") as first, gpupool.Pool(1, devices="cpu") as second:
        here, there = (pool.load(lambda: lambda function, *args: function(*args)) for pool in (first, second))
        assert here(start_and_compute, there, pickle.dumps(here)) is False


class Chat:
    def configure(self, _=None):
        return self

    def reply(self, prompt):
        yield from prompt.split()

    async def reply_later(self, prompt):
        yield prompt

    def transcribe(self, audio):
        return (word for word in audio.split()), "en"


def test_a_method_that_returns_its_own_object_returns_the_handle(pool):
    chat = pool.load(Chat)
    with gpupool.pinned(chat) as one:
        assert one.configure() is one
        assert list(gpupool.imap(one.configure, range(2))) == [one, one]
    assert gpupool.broadcast(chat.configure) == [chat, chat]
    assert pool.load(bytes, b"value").strip() == b"value"
    with gpupool.Pool(1, devices="cpu") as single:
        chat = single.load(Chat)
        assert chat.configure() is gpupool.submit(chat.configure).result() is chat
        assert list(single.load(Chat).configure().reply("still here")) == ["still", "here"]


def test_a_method_that_returns_one_of_several_copies_raises(pool):
    chat = pool.load(Chat)
    future, results = gpupool.submit(chat.configure), gpupool.imap(chat.configure, [1])
    for call in (chat.configure, future.result, results.next):
        with pytest.raises(gpupool.GpuPoolError, match=r"only one of 2 workers.*broadcast\(handle\.configure"):
            call()


def test_a_mode_setter_of_any_class_reaches_every_worker_if_it_returns_its_object(pool):
    class Pipeline:
        device, readings = "cpu", 0

        def to(self, device):
            self.device = device
            return self

        def cpu(self):
            self.readings += 1
            return self.readings

        def state(self):
            return self.device, self.readings

    pipeline = pool.load(Pipeline)
    assert (pipeline.to("gpu"), pipeline.cpu()) == (pipeline, 1)
    assert sorted(gpupool.broadcast(pipeline.state)) == [("gpu", 0), ("gpu", 1)]


def test_new_workers_repeat_each_setting_of_a_mode_and_no_method_that_only_has_its_name():
    class Net:
        def __init__(self):
            self.modes, self.batches = {}, []
            sys.modules["torch.nn"] = SimpleNamespace(Module=Net)

        def to(self, **modes):
            self.modes |= modes
            return self

        def eval(self, batch):
            self.batches.append(batch)

    with gpupool.Pool(1, devices="cpu") as pool:
        net = pool.load(Net).to(dtype="half").to(device="gpu").to(dtype="double").to(dtype="half")
        net.eval("batch")
        pool.reload()
        assert (net.modes, net.batches) == ({"dtype": "half", "device": "gpu"}, [])


def test_a_load_that_a_signal_handler_ends_is_freed(pool, tmp_path):
    gate = Gate(tmp_path)

    def build_slowly():
        gate()

    def interrupt_once_building():
        gate.arrived()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    usual = signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    try:
        threading.Thread(target=interrupt_once_building).start()
        with pytest.raises(ZeroDivisionError):
            pool.load(build_slowly)
    finally:
        signal.signal(signal.SIGUSR1, usual)
        gate.open()
    wait_until(lambda: "build_slowly" not in str(pool.stats().residents))


def test_gevents_patches_keep_no_model_and_block_no_callback_even_after_a_load(scripts):
    source = """
        import gpupool
        with gpupool.Pool(1, devices="cpu") as pool:
            model = pool.load(dict)
            from gevent import monkey
            monkey.patch_all(ssl=False)
            pool.apply_async(abs, [-1], callback=print).get()
            del model
            print(pool.stats().residents)
        """
    assert scripts.run(source) == ["1", "[]"]


def test_a_generator_method_looks_like_one(pool):
    chat = pool.load(Chat)
    for handle in (chat, pickle.loads(pickle.dumps(chat))):
        methods = handle.reply, handle.reply_later, handle.transcribe
        assert list(map(inspect.isgeneratorfunction, methods)) == [True, True, False]
    assert str(inspect.signature(chat.reply)) == "(prompt)"


def test_a_generator_inside_a_result_says_what_to_write(pool):
    with pytest.raises(Exception, match="yield from segments"):
        pool.load(Chat).transcribe("good day")


def test_a_call_back_into_a_pool_with_a_free_worker_succeeds(pool, model):
    with gpupool.Pool(1, devices="cpu") as other:
        relay = other.load(lambda: lambda x: model(x))
        assert pool.apply(lambda: relay(2)) == 6


def test_a_child_that_is_forked_from_c_does_not_free_its_parents_resident(scripts):
    lines = in_pool(
        scripts,
        "import os; from tests.support.uwsgi import fork_from_c",
        """
        model = pool.load(dict, answer=42)
        if not (child := fork_from_c()):
            model.get("answer")
            del model
            pool.stats()
            os._exit(0)
        print(os.waitpid(child, 0)[1], model.get("answer"))
        """,
        "1",
    )
    assert lines == ["0 42"]
