"""The rule for a script's globals: as they were when the call was made, with the worker's own changes on top."""

import ast

import numpy as np

from gpupool.values.digest import Hasher
from tests.support.processes import in_pool
from tests.values import random_programs

REFUSAL = """
        def refusal(function):
            error = pool.submit(function).exception()
            return f"{type(error).__name__}: {error}"
"""


def test_random_programs_keep_the_rule(scripts):
    programs = [random_programs.program(seed) for seed in range(140)]
    show = "print(list(map(outcome, futures))); futures.clear()"
    body = "\n".join(line for lines, _ in programs for line in [*lines, show])
    printed = in_pool(scripts, random_programs.PRELUDE, body)
    for line, (lines, outcomes) in zip(printed, programs, strict=True):
        assert ast.literal_eval(line) == outcomes, "\n".join(lines)
    refused = [type(each) is tuple for _, outcomes in programs for each in outcomes]
    assert 0.1 < sum(refused) / len(refused) < 0.6


def test_a_new_object_is_not_taken_for_a_dead_one_with_its_id(scripts):
    definitions = """
        class Memo: pass
        def scaled():
            return cache.setdefault(1, scale), vars(memo).setdefault("x", scale), state["cache"].setdefault(1, scale)
        state = {}
        """
    body = """
        for scale in range(6):
            cache = memo = state["cache"] = None  # frees the old ones first
            cache, memo, state["cache"] = {}, Memo(), {}
            if scale % 2:
                print(*pool.apply(scaled))
        """
    assert in_pool(scripts, definitions, body) == ["1 1 1", "3 3 3", "5 5 5"]


def test_a_change_by_both_sides_is_named_at_any_depth_and_size(scripts):
    definitions = f"""
        import numpy as np
        deep = {{"a": [[[[[[0, 0]]]]]], **dict.fromkeys(range(5000))}}
        weights, seen = np.zeros(100_000), {{0}}
        def make_counter():
            calls = 0
            def counter():
                nonlocal calls
                calls += 1
            return counter
        tick = make_counter()
        def start():
            deep["a"][0][0][0][0][0][0] = weights[0] = 1
            seen.remove(0), seen.add(1), tick()
        {REFUSAL}
        """
    body = """
        deep["a"][0][0][0][0][0][1] = weights[1] = 2
        seen.add(2), tick(), tick()
        for function in (lambda: deep, lambda: weights, lambda: seen, lambda: tick()):
            print(refusal(function).partition(", so")[0])
        weights = weights.copy()
        print(pool.apply(lambda: weights[:2].tolist()))
        """
    start = "GpuPoolError: the caller and this worker have both changed the script's global"
    assert in_pool(scripts, definitions, body, "1, start") == [
        f"{start} 'deep', at 'a'",
        *(f"{start} {name!r}" for name in ("weights", "seen", "tick")),
        "[0.0, 2.0]",
    ]


def test_a_workers_changes_follow_calls_whose_versions_alternate(scripts):
    definitions = """
        import time
        state = {"epoch": 0, "log": []}
        def step(_):
            time.sleep(0.005)
            state["log"].append(state["epoch"])
            state["steps"] = state.get("steps", 0) + 1
        """
    body = """
        maps = []
        for state["epoch"] in (1, 2):
            maps.append(pool.map_async(step, range(40), 2))
        [each.get() for each in maps]
        seen = pool.apply(lambda: state)
        print(seen["steps"], seen["log"].count(1), seen["log"].count(2), seen["log"] != sorted(seen["log"]))
        """
    assert in_pool(scripts, definitions, body) == ["80 40 40 True"]


def test_a_loop_variable_that_names_an_entry_changes_nothing(scripts):
    definitions = f"""
        class Lazy: loaded = False
        models = {{"a": Lazy(), "b": Lazy()}}
        for model in models.values(): pass
        def start():
            for each in models.values(): each.loaded = True
        {REFUSAL}
        """
    body = """
        for model in [*models.values(), None]:
            print(pool.apply(lambda: [each.loaded for each in models.values()]))
        first = models["a"]
        print(refusal(lambda: first.loaded).partition(", and")[0])
        """
    assert in_pool(scripts, definitions, body, "1, start") == [
        *["[True, True]"] * 3,
        "GpuPoolError: the global 'first' is the object that was sent before as models['a']",
    ]


def test_a_deleted_global_is_gone_and_an_overruled_one_is_logged(scripts):
    definitions = """
        import logging, sys
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        limit, offset = 1, 0
        def start():
            global offset
            offset = 100
        """
    body = """
        pool.apply(lambda: limit + offset)
        del limit
        print(type(pool.submit(lambda: limit).exception()).__name__)
        offset = 5
        assert pool.apply(lambda: offset) == 100
        pool.close(), pool.join()
        """
    deleted, warning = in_pool(scripts, definitions, body, "1, start")
    assert deleted == "NameError" and "'offset', but a worker has assigned that name" in warning


def test_the_caller_lets_go_of_a_global_that_the_script_has_dropped(scripts):
    definitions = """
        import gc, weakref, numpy as np
        from tests.support.processes import wait_until
        array, table = np.zeros(3), {"a": np.zeros(3)}
        references = weakref.ref(array), weakref.ref(table["a"])
        """
    body = """
        pool.apply(lambda: (array, table))
        del array, table
        print(references[0]())
        wait_until(lambda: references[1]() is None)
        print(gc.callbacks)
        """
    assert in_pool(scripts, definitions, body) == ["None", "[]"]


def test_a_resident_sees_the_globals_of_its_load_however_it_is_called(scripts):
    definitions = """
        import sys
        LIMIT, config = 1, {"rate": 1}
        def helper(): return LIMIT, config["rate"]
        class Model:
            size = 1
            def read(self): return *helper(), self.size
            def count(self): config["calls"] = config.get("calls", 0) + 1
            def beside(self, callback): return LIMIT, callback(), LIMIT
            def stream(self): yield from (LIMIT for _ in range(2))
            def relay(self, other): return LIMIT, other.read(), LIMIT
            @property
            def limit(self): return LIMIT
        def task(): return helper(), old.read(), new.read(), old.limit, list(old.stream()), Model().read()
        """
    body = """
        old, function = pool.load(Model), pool.load(lambda: lambda: LIMIT)
        LIMIT = config["rate"] = Model.size = 2
        new = pool.load(Model)
        LIMIT = config["rate"] = Model.size = 3
        print(pool.apply(lambda model: (model.read(), LIMIT), [old]), old.read(), pool.apply(lambda: old.read()))
        print(*pool.apply(task))
        print(old.beside(lambda: LIMIT), new.relay(old), pool.apply(lambda: (function(), LIMIT)))
        old.count(), new.count(), pool.apply(lambda: old.count())
        print(pool.apply(lambda: config))
        pool.unload(old), pool.unload(new), pool.unload(function)
        print(pool.apply(lambda: (LIMIT, sys.getprofile())))
        """
    assert in_pool(scripts, definitions, body) == [
        "((1, 1, 1), 3) (1, 1, 1) (1, 1, 1)",
        "(3, 3) (1, 1, 1) (2, 2, 2) 1 [1, 1] (3, 3, 3)",
        "(1, 3, 1) (2, (1, 1, 1), 2) (1, 3)",
        "{'rate': 3, 'calls': 3}",
        "(3, None)",
    ]


def test_only_a_task_that_disagrees_with_a_resident_it_uses_is_slowed_down(scripts):
    definitions = """
        import cProfile, sys
        from concurrent.futures import ThreadPoolExecutor
        LIMIT = 1
        class Model:
            def read(self): return LIMIT
        def unrelated(): return LIMIT, sys.getprofile()
        def indirect():
            in_thread = ThreadPoolExecutor().submit(model.read).result()
            return sys.getprofile(), cProfile.Profile().runcall(model.read), in_thread
        """
    body = """
        model = pool.load(Model)
        LIMIT = 2
        print(pool.apply(lambda: (LIMIT, model.read())), pool.apply(unrelated), pool.apply(indirect))
        """
    assert in_pool(scripts, definitions, body) == ["(2, 1) (2, None) (None, 1, 1)"]


def test_a_resident_goes_on_when_a_task_has_changed_a_later_version(scripts):
    definitions = """
        log = []
        class Model:
            def read(self): return log
        """
    body = """
        model = pool.load(Model)
        log.append("caller")
        pool.apply(lambda: log.append("task"))
        print(model.read(), pool.apply(lambda: model.read()))
        """
    assert in_pool(scripts, definitions, body) == ["['caller', 'task'] ['caller', 'task']"]


def test_a_writable_memmap_writes_to_its_file(scripts):
    definitions = """
        import tempfile, numpy as np
        store = np.lib.format.open_memmap("store.npy", "w+", np.int32, (5, 4))
        backwards, plain = store[::-1, 1], np.asarray(store)
        np.save("other.npy", store)
        private = np.load("other.npy", mmap_mode="c")
        nameless = np.memmap(tempfile.TemporaryFile(), np.int32, "w+", shape=2)
        def write(row):
            store[row, 0], backwards[row], plain[row, 2], private[row, 3] = row, row, 7, 9
            store.flush()
        def fill(view): view[...] = 8
        """
    body = """
        pool.map(write, range(4))
        store[4, 0] = 5  # no change to a copy, so no conflict
        pool.apply(fill, [store[0, 3:]]), pool.apply(write, [0])
        print(np.load("store.npy").T.tolist(), pool.apply(lambda: int(store[4, 0])), np.load("other.npy").any())
        print(pool.apply(lambda: nameless.tolist()), pool.submit(lambda: fill(nameless)).exception())
        """
    assert in_pool(scripts, definitions, body) == [
        "[[0, 1, 2, 3, 5], [0, 3, 2, 1, 0], [7, 7, 7, 7, 0], [8, 0, 0, 0, 0]] 5 False",
        "[0, 0] assignment destination is read-only",
    ]


def test_async_maps_copy_their_items_before_they_return(scripts):
    definitions = """
        import threading, time, numpy as np
        class Item:
            def __init__(self): self.data = np.ones(5000)
            def total(self): return int(self.data.sum()) * scale
        def total(item):
            time.sleep(0.001)
            return item.total() if isinstance(item, Item) else int(sum(item))
        scale = 1
        """
    body = """
        lists, rows, items = [[1] for _ in range(50)], np.ones((50, 2)), [Item() for _ in range(50)]
        results = [pool.map_async(total, each, 2) for each in (lists, rows, tuple(items))]
        results.append(pool.starmap_async(total, [[each] for each in lists], 2))
        rows[:] = scale = 0
        for one, item in zip(lists, items):
            one.clear(), item.data.fill(0)
        print(*[set(result.get()) for result in results])
        try: pool.map_async(id, [[], threading.Lock()]).get()
        except TypeError as error: print(error)
        """
    assert in_pool(scripts, definitions, body) == ["{1} {2} {5000} {1}", "cannot pickle '_thread.lock' object"]


def test_an_instance_that_its_class_holds_is_one_object(scripts):
    definitions = """
        class Settings: pass
        Settings.default = settings = Settings()
        """
    body = "print(pool.apply(lambda: settings is Settings.default), pool.apply(lambda: Settings.default is settings))"
    assert in_pool(scripts, definitions, body) == ["True True"]


def test_a_workers_changes_stay_when_the_script_is_not_the_main_module(scripts):
    source = """
        import gpupool
        log = []
        with gpupool.Pool(1, devices="cpu") as pool:
            print([pool.apply(lambda: log.append(1) or len(log)) for _ in range(3)])
        """
    scripts.write("inner.py", source)
    assert scripts.run("exec(open('inner.py').read(), {'__name__': '__main__'})") == ["[1, 2, 3]"]


def test_memmaps_of_equal_contents_have_different_digests(tmp_path):
    first, second = (np.memmap(tmp_path / name, mode="w+", shape=4) for name in "ab")
    assert Hasher().hexdigest(first) == Hasher().hexdigest(first[:]) != Hasher().hexdigest(second)
