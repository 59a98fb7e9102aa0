"""The server's pool, seen from plain processes."""

from types import ModuleType

import pytest

from gpupool.values.digest import Hasher
from tests.support import models

COUNTER = """
    import os, gpupool
    from tests.support.processes import note
    class Counter:
        def __init__(self, *_):
            self.count = 0
            note("loads", os.getpid())
        def add(self, amount=1):
            self.count += amount
            return self.count
        def __del__(self):
            note("freed")
    """


@pytest.fixture
def run(servers):
    servers.scripts.write("counter.py", COUNTER)
    (servers.folder / "model.onnx").write_bytes(models.add(1))

    def run(source, *second_pools, **env):
        lines = servers.scripts.run(source, second_pools, env={"TEST_SERVER": str(servers.folder), **env})
        servers.wait_until_nothing_is_left()
        return lines

    return run


def test_forked_and_spawned_children_use_the_same_resident(run, servers):
    source = """
        import multiprocessing, gpupool
        from counter import Counter
        counter = gpupool.preload(Counter, {"a", "b", "c"})
        def use(handle, amount):
            return (handle or counter).add(amount)
        if __name__ == "__main__":
            print(counter.add())
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as children:
                    print(children.apply(use, [counter, 10]), children.apply(use, [None, 100]), counter.add())
        """
    assert run(source) == ["1", "11 111 112", "122 222 223"]
    assert len(servers.loads()) == 1


def test_a_load_that_fails_leaves_nothing_of_its_resident_in_the_worker(run, servers):
    module = """
        import gc, threading, gpupool
        from counter import Counter
        gc.disable()  # as a collection might come by chance
        LOCK = threading.Lock()
        class FailsHalfway(Counter):
            def __init__(self):
                self.itself = self
                raise KeyError("halfway")
        class CannotBeDescribed(Counter):
            @gpupool.batched(length=lambda item: LOCK.locked())
            def add(self, amounts):
                return amounts
        """
    servers.scripts.write("failing.py", module)
    source = """
        import pathlib, failing, gpupool, pytest
        from tests.support.processes import notes
        kept = gpupool.preload(failing.Counter)
        for factory, cause in [(failing.CannotBeDescribed, "cannot pickle"), (failing.FailsHalfway, "halfway")]:
            pathlib.Path("freed").write_text("")
            with pytest.raises(gpupool.StartupError, match=cause):
                gpupool.preload(factory)
            print(len(notes(pathlib.Path("freed"))))
        """
    assert run(source, GPUPOOL_PROCESSES="1") == ["1", "1"]


def test_two_loads_in_one_process_are_two_residents_and_each_is_freed(run):
    source = """
        import pathlib, gpupool
        from counter import Counter
        from tests.support.processes import notes, wait_until
        first, second = gpupool.preload(Counter), gpupool.preload(Counter)
        print(first.add(), first.add(), second.add())
        gpupool.shared().unload(first)
        print(len(notes(pathlib.Path("freed"))))
        del second
        wait_until(lambda: len(notes(pathlib.Path("freed"))) == 2)
        print(gpupool.preload(Counter).add())
        """
    assert run(source) == ["1 2 1", "1", "1"]


def test_a_handle_may_stand_beside_its_class_and_be_used_during_import(run, servers):
    servers.scripts.write(
        "service.py",
        """
        import os, gpupool
        from counter import Counter
        session = gpupool.InferenceSession("model.onnx")
        class Model(Counter):
            def infer(self):
                return session.run(None, {session.get_inputs()[0].name: [1]})[0].item(), os.getpid()
        model = gpupool.preload(Model)
        warm = model.infer()
        def task(_):
            return model.infer()
        """,
    )
    source = """
        import gpupool, service
        with gpupool.Pool(2, devices="cpu") as cpus:
            print(service.warm[0], set(cpus.map(service.task, range(4))) == {service.warm})
        print(gpupool.shared().apply(service.task, [0]) == service.warm, len(gpupool.shared().stats().residents))
        """
    assert run(source) == ["2.0 True", "True 2"]
    assert len(servers.loads()) == 1


def test_handles_that_hold_other_handles_outlive_a_killed_pool(run):
    source = """
        import os, gpupool
        from counter import Counter
        from tests.support.processes import wait_until
        class Chain:
            def __init__(self, inner): self.inner = inner
            def add(self): return self.inner.add()
        counter = gpupool.preload(Counter)
        chain = gpupool.preload(Chain, counter)
        print(chain.add(), counter.add())
        connection = gpupool.shared()._link.connection()
        os.kill(gpupool.shared().stats().coordinator_pid, 9)
        connection.ended.wait()
        print(chain.add(), counter.add(), chain.add())
        """
    assert run(source) == ["1 2", "1 2 3"]


def test_a_replaced_worker_that_finds_new_weights_moves_the_whole_pool(run, servers):
    (servers.folder / "new.onnx").write_bytes(models.add(2))
    source = """
        import logging, os, sys, gpupool
        from tests.support.processes import wait_until, wait_until_gone
        logging.getLogger("gpupool").addHandler(logging.StreamHandler(sys.stdout))
        session = gpupool.InferenceSession("model.onnx")
        first, second = [worker.pid for worker in gpupool.shared().stats().workers]
        os.replace("new.onnx", "model.onnx")
        os.kill(first, 9)
        wait_until_gone([second])
        print({outputs[0].item() for outputs in session.map([{"x": [0]}] * 50)})
        """
    lines = run(source, GPUPOOL_PROCESSES="2")
    assert lines[-2:] == [f"{servers.folder}/model.onnx has changed, so the pool is moving to the new version", "{2.0}"]


@pytest.mark.parametrize(
    "read", ["TOP", "open(max(glob.glob('weights/*'))).read()"], ids=["at the top level", "the latest in a folder"]
)
def test_a_later_load_gets_changed_files_and_the_old_pool_ends_with_its_last_handle(run, servers, read):
    servers.scripts.write("weights/1", "old")
    servers.scripts.write("reader.py", f"import glob\nTOP = open('weights/1').read()\ndef make(): return [{read}]")
    source = f"""
        import gpupool
        from tests.support.processes import wait_until_gone
        handle = gpupool.preload("reader:make")
        print(handle.copy())
        old = gpupool.shared().stats().coordinator_pid
        with open("weights/{1 if read == "TOP" else 2}", "w") as file: file.write("newer")
        handle = gpupool.preload("reader:make")
        print(handle.copy())
        wait_until_gone([old])
        """
    assert run(source, r"weights(/1)? has changed.*reload\(\)") == ["['old']", "['newer']"]


@pytest.mark.parametrize(("value", "expected"), [("sys.argv[1]", ["a", "b"]), ("os.getpid()", ["same"])])
def test_programs_with_other_arguments_share_a_pool_only_if_it_has_not_read_them(run, servers, value, expected):
    servers.scripts.write("reader.py", f"import os, sys\ndef make(): return [{value}]")
    servers.scripts.write(
        "child.py", "import gpupool\nh = gpupool.preload('reader:make')\nprint(*h.copy(), flush=True)\nopen(0).read()"
    )
    source = """
        import subprocess, sys
        children, seen = [], []
        for argument in "ab":
            children.append(subprocess.Popen([sys.executable, "child.py", argument], stdin=-1, stdout=-1, text=True))
            seen.append(children[-1].stdout.readline().strip())
        print(*(["same"] if seen[0] == seen[1] else seen), sep="\\n")
        for child in children: child.stdin.close(), child.wait(), child.stdout.close()
        """
    assert run(source, *["sys.argv"] * (len(expected) - 1)) == expected


def test_a_handle_follows_a_repointed_link_into_a_new_pool_and_comes_back_in_the_old(run, servers):
    for number in (1, 2):
        (servers.folder / f"v{number}.onnx").write_bytes(models.add(number))
    servers.scripts.write("junk", "junk")
    source = """
        import logging, os, gpupool
        from tests.support.processes import wait_until
        logging.disable()
        os.symlink("v1.onnx", "current")
        session = gpupool.InferenceSession("current")
        def answer():
            future = gpupool.submit(session.run, None, {"x": [0]})
            return type(future.exception()).__name__ if future.exception() else future.result()[0].item()
        os.unlink("current")
        os.symlink("junk", "current")
        os.kill(gpupool.shared().stats().workers[0].pid, 9)
        print(answer())
        os.unlink("current")
        os.symlink("v2.onnx", "current")
        wait_until(lambda: answer() == 2)
        connection = gpupool.shared()._link.connection()
        os.kill(gpupool.shared().stats().coordinator_pid, 9)
        connection.ended.wait()
        print(answer())
        """
    assert run(source) == ["StartupError", "2.0"]


def test_equal_preloads_in_two_modules_stay_apart_in_every_process(run, servers):
    servers.scripts.write("making.py", "import gpupool, counter\ndef make(): return gpupool.preload(counter.Counter)")
    for name in ("first", "second"):
        servers.scripts.write(
            f"{name}.py",
            """
            import gpupool, counter, making
            direct = gpupool.preload(counter.Counter)
            indirect = making.make()
            def add(amount): return direct.add(amount), indirect.add(2 * amount)
            """,
        )
    source = """
        import gpupool, first, second
        print(*gpupool.shared().apply(second.add, [1]))
        with gpupool.Pool(1, devices="cpu") as cpus:  # where a handle arrives before its module is imported
            print(*cpus.apply(lambda handle: __import__("second").add(10), [second.direct]))
        print(*first.add(0), *second.add(0))
        """
    assert run(source) == ["1 2", "11 22", "0 0 11 22"]
    assert len(servers.loads()) == 4


def test_an_edit_above_a_preload_makes_no_second_copy_after_a_reload(run, servers):
    service = "import gpupool, counter\ntotal = gpupool.preload(counter.Counter)\ndef add(): return total.add()"
    servers.scripts.write("service.py", service)
    source = """
        import pathlib, gpupool, service
        path = pathlib.Path("service.py")
        path.write_text("# a comment\\n" + path.read_text())
        gpupool.shared().reload()
        print(gpupool.shared().apply(service.add), service.total.add())
        """
    assert run(source) == ["1 2"]


def test_a_variable_that_is_set_later_reaches_the_same_pool_and_another_value_gets_a_new_one(run):
    source = """
        import copy, os, gpupool
        def load():
            handle = gpupool.preload(lambda: [os.environ.get("MODE"), os.getpid()])
            kept.append(handle)
            return handle.copy()
        kept, pool = [], gpupool.shared()
        _, worker = load()
        os.environ = copy.deepcopy(os.environ)
        for value in ("a", "b", None):
            os.environ.update(MODE=value) if value else os.environ.pop("MODE")
            mode, its_worker = load()
            print(mode, its_worker == worker, gpupool.shared() is pool)
        """
    assert run(source, *["MODE.*GPUPOOL_IGNORE"] * 2) == ["a True True", "b False True", "None False True"]


@pytest.mark.parametrize("module", ["models", "models.net"])
def test_a_load_after_a_change_of_the_path_gets_the_module_that_its_name_now_means(run, servers, module):
    servers.scripts.write("models/weights.txt", "")
    for folder in "ab":
        servers.scripts.write(f"{folder}/{module.replace('.', '/')}.py", f"def make(): return [{folder!r}]")
    source = f"""
        import sys, gpupool
        gpupool.shared()
        for folder in "ab":
            sys.path.append(folder)
            print(*gpupool.preload("{module}:make").copy())
            sys.path.pop()
        """
    assert run(source, "sys.path's .*/a[.]", "sys.path's .*/b[.]") == ["a", "b"]


def test_a_process_that_only_calls_functions_gets_the_code_on_disk(run, servers):
    servers.scripts.write("scoring.py", "def score(): return 1")
    servers.scripts.write(
        "child.py", "import gpupool, scoring\nprint(gpupool.shared().apply(scoring.score), flush=True)\nopen(0).read()"
    )
    source = """
        import pathlib, subprocess, sys
        def start():
            child = subprocess.Popen([sys.executable, "child.py"], stdin=-1, stdout=-1, text=True)
            print(child.stdout.readline().strip())
            return child
        old = start()
        pathlib.Path("scoring.py").write_text("def score(): return 22")
        for child in (old, start()): child.communicate()
        """
    assert run(source, "scoring.py has changed") == ["1", "22"]


def test_a_factory_may_use_whatever_can_reach_a_worker(run, servers):
    servers.scripts.write("elsewhere/plugin.py", "def make(): return [7]")
    servers.scripts.write("locks.py", "import threading\nlock = threading.Lock()")
    source = """
        import functools, importlib.util, sys, gpupool
        from locks import lock
        from gpupool.digests import digest
        spec = importlib.util.spec_from_file_location("plugin", "elsewhere/plugin.py")
        spec.loader.exec_module(sys.modules.setdefault("plugin", plugin := importlib.util.module_from_spec(spec)))
        class Model:
            @functools.cached_property
            def is_locked(self): return lock.locked()
        print(gpupool.preload(Model).is_locked, gpupool.preload(plugin.make).copy(), len(digest(Model)))
        """
    assert run(source) == ["False [7] 32"]


def test_apps_in_a_named_pool_each_get_their_own_module_of_one_name(run, servers):
    for name in "ab":
        servers.scripts.write(f"{name}/helper.py", f"def name(): return {name!r}")
        servers.scripts.write(
            f"{name}/app.py",
            f"""
            import gpupool, helper
            handle = gpupool.shared({str(servers.folder)!r}).load(lambda: [helper.name()])
            print(*handle.copy(), flush=True)
            open(0).read()
            """,
        )
    source = """
        import subprocess, sys
        apps = []
        for name in "ab":
            apps.append(subprocess.Popen([sys.executable, f"{name}/app.py"], stdin=-1, stdout=-1, text=True))
            print(apps[-1].stdout.readline().strip())
        for app in apps: app.communicate()
        """
    assert run(source, "the module helper means another file.*sys.path") == ["a", "b"]


def test_a_name_shares_a_pool_across_environments_and_close_detaches_one_caller(run, servers):
    source = f"""
        import subprocess, sys, os, gpupool
        from counter import Counter
        pool = gpupool.shared({str(servers.folder)!r})
        counter = pool.load(Counter)
        print(counter.add(), flush=True)
        if "INNER" in os.environ:
            pool.close()
            pool.join()
        else:
            subprocess.run([sys.executable, __file__], env=dict(os.environ, INNER="1"))
            print(counter.add(), pool.stats().callers)
        """
    assert run(source) == ["1", "2", "3 1"]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"GPUPOOL_PROCESSES": "two"}, "GPUPOOL_PROCESSES must be a whole number"),
        ({"GPUPOOL_DEVICES": "gpu"}, "GPUPOOL_DEVICES must be auto, cuda, cpu or GPU positions"),
        ({"GPUPOOL_DEVICES": "0, 1", "CUDA_VISIBLE_DEVICES": ""}, "devices=[0, 1] needs a GPU"),
    ],
)
def test_a_wrong_default_is_named(run, env, message):
    source = "import gpupool\ntry: gpupool.shared()\nexcept Exception as error: print(error)"
    assert run(source, **env)[0].startswith(message)


def test_another_librarys_object_works_unchanged(run):
    from voice import download_voice

    source = f"""
        import sys, gpupool
        voice = gpupool.preload("piper:PiperVoice.load", {download_voice()!r})
        print(voice.config.sample_rate, "onnxruntime" in sys.modules)
        print([len(chunk.audio_int16_bytes) > 10_000 for chunk in voice.synthesize("One. Two.")])
        """
    assert run(source) == ["22050 False", "[True, True]"]


def test_equal_recipes_have_one_digest_in_every_process(scripts):
    source = """
        import dataclasses, enum, functools, pathlib, numpy as np, gpupool
        from gpupool.values.digest import Hasher
        digest = Hasher().hexdigest
        class Kind(enum.Enum):
            A = 1
        @dataclasses.dataclass
        class Model:
            words: set
            @property
            def known(self): return "a" in {"a", "b", "c"} and Model
        words = set("many different words to shuffle".split())
        options = gpupool.SessionOptions(logid="x")
        print(digest([Model(words), Kind.A, dict.fromkeys(sorted(words)), np.ones(3), pathlib.Path("x"), options]))
        print(digest(functools.partial(lambda: words)))
        """
    assert scripts.run(source, env={"PYTHONHASHSEED": "1"}) == scripts.run(source, env={"PYTHONHASHSEED": "2"})


def test_recipes_that_differ_have_different_digests(tmp_path):
    import numpy as np

    def closure(value):
        return lambda: value

    values = [1, 1.0, True, "1", b"1", [1], (1,), {1}, {1: 2}, {2: 1}, [[1], 2], [1, [2]], np.ones(2), np.ones(2, "f4")]
    values += [np.ones((1, 2)), closure(1), closure(2), lambda: 1, lambda: 2, int, float, abs, len, range(2), range(3)]
    record = type("Record", (dict,), {"__getattr__": dict.get})
    values += [record(a=1), record(a=2), {1: 1, 2: 2}, {2: 2, 1: 1}, lambda a: a, lambda *a: a]
    values += [np.memmap(tmp_path / name, mode="w+", shape=4) for name in "ab"]
    values += [ModuleType("settings"), ModuleType("settings")]
    values[-1].level = 2
    assert len(set(map(Hasher().hexdigest, values))) == len(values)
