"""The rule for a script's globals: a call sees the caller's, and a worker keeps its copies until those change."""

import ast
import os
import sys

import numpy as np

from gpupool.values.digest import Hasher
from tests.support.manual import output_of
from tests.support.processes import in_pool
from tests.values import random_graphs, random_programs

REFUSAL = """
        def refusal(function):
            error = pool.submit(function).exception()
            return f"{type(error).__name__}: {error}"
"""


def test_random_programs_keep_the_rule(scripts):
    programs = [random_programs.program(seed) for seed in range(140)]
    printed = in_pool(scripts, *random_programs.script(programs), "1, start")
    for line, each in zip(printed, programs, strict=True):
        assert ast.literal_eval(line) == each.outcomes, "\n".join([*each.start, f"# {each.initializer}", *each.lines])
    refused = [type(outcome) is tuple for each in programs for outcome in each.outcomes]
    assert 0.05 < sum(refused) / len(refused) < 0.5


def test_random_graphs_arrive_whole_and_keep_the_workers_changes(scripts):
    (kept,) = output_of(scripts.popen([sys.executable, random_graphs.__file__, "0", "60"]))
    assert int(kept) > 5000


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


def test_a_change_that_would_undo_the_initializers_is_named_at_any_depth_and_size(scripts):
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
    start = "GpuPoolError: the caller and the initializer have both changed the script's global"
    assert in_pool(scripts, definitions, body, "1, start") == [
        f"{start} 'deep', at 'a'",
        *(f"{start} {name!r}" for name in ("weights", "seen", "tick")),
        "[0.0, 2.0]",
    ]


def test_a_workers_changes_follow_calls_whose_versions_alternate(scripts):
    definitions = """
        import queue
        state = {"epoch": 0, "log": []}
        def step(_):
            state["log"].append(state["epoch"])
            state["steps"] = state.get("steps", 0) + 1
        """
    body = """
        maps = []
        for state["epoch"] in (1, 2):
            items = queue.Queue()
            maps.append((items, pool.imap(step, iter(items.get, None))))
        for items, results in maps * 3:
            items.put(0), next(results)
        for items, _ in maps:
            items.put(None)
        print(pool.apply(lambda: state))
        """
    assert in_pool(scripts, definitions, body) == [str({"epoch": 2, "log": [1, 2] * 3, "steps": 6})]


def test_a_loop_variable_that_names_an_entry_changes_nothing(scripts):
    definitions = """
        class Lazy: loaded = False
        models = {"a": Lazy(), "b": Lazy()}
        for model in models.values(): pass
        def start():
            for each in models.values(): each.loaded = True
        """
    body = """
        for model in [*models.values(), None]:
            print(pool.apply(lambda: [each.loaded for each in models.values()]))
        first = models["a"]
        print(pool.apply(lambda: [first.loaded, first is models["a"]]))
        """
    assert in_pool(scripts, definitions, body, "1, start") == ["[True, True]"] * 4


def test_a_name_that_the_initializer_has_assigned_refuses_another_value(scripts):
    definitions = f"""
        offset = same = None
        def start():
            global offset, same, undefined
            offset = same = undefined = [100]
        {REFUSAL}
        """
    body = """
        print(pool.apply(lambda: offset + same + undefined))
        offset, same, undefined = 5, [100], 5
        for task in (lambda: offset, lambda: undefined):
            print(refusal(task).partition(", so")[0])
        offset = None
        del undefined
        print(pool.apply(lambda: offset + same + undefined))
        """
    start = "GpuPoolError: the caller and the initializer have both changed the script's global"
    printed = in_pool(scripts, definitions, body, "1, start")
    assert printed == ["[100, 100, 100]", f"{start} 'offset'", f"{start} 'undefined'", "[100, 100, 100]"]


def test_the_initializer_can_assign_a_name_that_its_code_does_not_mention(scripts):
    definitions = f"""
        table, rows = None, []
        def start(): globals().update(table="filled", rows=[1], extra=2)
        {REFUSAL}"""
    body = """
        print(pool.apply(lambda: (table, rows, extra)), pool.apply(lambda: eval("table")))
        table = "other"
        print(refusal(lambda: table))
        """
    kept, refused = in_pool(scripts, definitions, body, "1, start")
    assert kept == "('filled', [1], 2) filled"
    assert "both changed the script's global 'table'" in refused


def test_every_process_of_a_named_pool_sees_the_initializers_work(scripts, servers):
    source = """
        import subprocess, sys, gpupool
        state, rows, model = {"offset": 0, "scale": 1}, [], None
        def start():
            global model
            state["offset"], model = 100, "loaded"
            rows.append(1)
        def read(): return state, rows, model
        pool = gpupool.shared(sys.argv[1], initializer=start, devices="cpu", processes=1)
        if sys.argv[2:]:
            print(*pool.apply(read))
            state["scale"] = 2
        else:
            subprocess.run([sys.executable, *sys.argv, "second"], check=True)
        print(*pool.apply(read))
        """
    command = [sys.executable, scripts.write("script.py", source), f"globals-{os.getpid()}"]
    printed = output_of(scripts.popen(command, env={"TEST_SERVER": str(servers.folder)}))
    assert printed == [f"{{'offset': 100, 'scale': {scale}}} [1] loaded" for scale in (1, 2, 1)]


def test_an_object_whose_attribute_the_caller_changes_stays_one_object(scripts):
    definitions = """
        class Client:
            def __init__(self): self.limit, self.link = 1, None
            def ask(self):
                self.link = self.link or {"owner": self, "is_open": True}
                return self.link["owner"].limit, self.link["owner"] is self, self.link["is_open"]
            def __del__(self):
                if self.link: self.link["is_open"] = False
        client = Client()
        """
    body = "print([pool.apply(lambda: client.ask()) for client.limit in (1, 2, 3)])"
    assert in_pool(scripts, definitions, body) == [str([(limit, True, True) for limit in (1, 2, 3)])]


def test_code_that_runs_as_a_global_arrives_sees_the_calls_globals(scripts):
    definitions = """
        import threading
        SCALE, OFFSETS = 1, [0]
        class Scaled:
            def __getstate__(self): return {"x": 2}
            def __setstate__(self, state): self.y, self.lock = state["x"] * SCALE + OFFSETS[0], threading.Lock()
        """
    body = """
        pool.apply(lambda: (SCALE, OFFSETS))
        SCALE, OFFSETS[0], one, table = 5, 1, Scaled(), {"a": Scaled()}
        print(pool.apply(lambda: (one.y, table["a"].y)))
        """
    assert in_pool(scripts, definitions, body) == ["(11, 11)"]


def test_a_tasks_changes_give_way_to_the_callers(scripts):
    definitions = """
        import numpy as np
        rng, total, log = np.random.default_rng(0), 0, []
        def draw():
            global total
            total += 1
            log.append(total)
            return rng.random(), total, len(log)
        """
    body = """
        here = np.random.default_rng(0).random(2).tolist()
        print([pool.apply(draw) for _ in range(2)] == [(here[0], 1, 1), (here[1], 2, 2)])
        rng.random(), log.extend("abcd")
        total = 10
        print(pool.apply(draw) == (here[1], 11, 5))
        """
    assert in_pool(scripts, definitions, body) == ["True", "True"]


def test_a_worker_that_has_missed_a_value_still_takes_the_callers_return_to_an_earlier_one(scripts):
    definitions = """
        count, state, seen = 0, {"count": 0}, []
        def step():
            global count
            count, state["count"] = count + 1, state["count"] + 1
            seen.append(None)
            return count, state["count"], len(seen)
        """
    body = """
        pool.apply(step)
        with gpupool.Pool(1, devices="cpu") as other:
            count = state["count"] = 5
            seen.append(None)
            other.apply(step)
        count = state["count"] = 0
        seen.clear()
        print(pool.apply(step), pool.apply(step))
        """
    assert in_pool(scripts, definitions, body) == ["(1, 1, 1) (2, 2, 2)"]


def test_a_worker_frees_a_global_that_the_script_has_deleted_or_rebound(scripts):
    scripts.write("watch.py", "import weakref\nwatched = weakref.WeakValueDictionary()\ndef alive(): return [*watched]")
    definitions = """
        import numpy as np, watch
        array, table, kept = np.zeros(3), {"a": np.zeros(3)}, np.zeros(3)
        """
    body = """
        pool.apply(lambda: watch.watched.update(array=array, entry=table["a"], kept=kept))
        del array
        table = None
        print(pool.apply(watch.alive), type(pool.submit(lambda: array).exception()).__name__)
        """
    assert in_pool(scripts, definitions, body) == ["['kept'] NameError"]


def test_a_global_that_is_read_through_a_string_is_never_out_of_date(scripts):
    definitions = """
        import pandas
        limit, allowed, settings = 1, [1], {"a": [1]}
        def query(): return len(pandas.DataFrame({"x": range(9)}).query("x > @limit and x in @allowed"))
        def look_up(name): return getattr(__import__("__main__"), name, "missing")
        """
    body = """
        pool.apply(lambda: (limit, allowed, settings))
        limit = 2
        print(pool.apply(look_up, ["limit"]))
        allowed += 2, 3, 4
        print(pool.apply(query))
        settings["a"].append(2)
        print(pool.apply(lambda: eval("settings")), pool.apply(lambda name: globals()[name], ["allowed"]))
        """
    assert in_pool(scripts, definitions, body) == ["missing", "2", "{'a': [1, 2]} [1, 2, 3, 4]"]


def test_a_global_that_a_string_might_name_is_missing_if_it_cannot_be_sent(scripts):
    definitions = f"""
        import threading
        class Broken:
            def __reduce__(self): return int, ("no number",)
        lock, broken, fine = 1, 2, 3
        def calculate(text): return eval(text)
        def decorated(): return "@lock"
        {REFUSAL}"""
    body = """
        pool.apply(lambda: (lock, broken, fine))
        lock, broken, fine = threading.Lock(), Broken(), 4
        print(pool.apply(calculate, ["fine + 1"]), pool.apply(decorated))
        for task in (lambda: eval("lock"), lambda: eval("broken"), lambda: (eval("1"), lock), lambda: broken):
            print(refusal(task).partition(":")[0])
        """
    assert in_pool(scripts, definitions, body) == ["5 @lock", "NameError", "NameError", "TypeError", "ValueError"]


def test_an_object_that_a_task_has_left_still_finds_the_globals_that_it_uses(scripts):
    definitions = """
        SCALE, model = 3, None
        class Model:
            def run(self): return SCALE
        def build():
            global model
            model = Model()
        """
    assert in_pool(scripts, definitions, "pool.apply(build); print(pool.apply(lambda: model.run()))") == ["3"]


def test_an_object_that_the_initializer_has_built_never_reads_a_global_that_has_been_bound_anew(scripts):
    definitions = f"""
        SCALE = 3
        class Model:
            def run(self): return SCALE
        class Loaded:
            def run(self): return model.run()
        def start():
            global model
            model = Model()
        {REFUSAL}"""
    body = """
        earlier = pool.load(Loaded)
        print(pool.apply(lambda: model.run()))
        SCALE = 4
        print(refusal(lambda: model.run()), *pool.submit(lambda: model.run()).exception().__notes__)
        later = pool.load(Loaded)
        print(earlier.run(), type(gpupool.submit(later.run).exception()).__name__)
        print(pool.apply(lambda: (SCALE, model.run())))
        """
    before, refused, *after = in_pool(scripts, definitions, body, "1, start")
    assert (before, after) == ("3", ["3 NameError", "(4, 4)"])
    assert refused.startswith("NameError: name 'SCALE' is not defined The script has deleted 'SCALE' or given it")


def test_an_object_that_the_initializer_has_built_keeps_a_global_that_the_script_has_only_deleted(scripts):
    definitions = """
        table = [3]
        def start():
            global look_up
            look_up = lambda: table[0]
        def task(): return look_up()
        """
    body = """
        del table
        print(pool.apply(task))
        table = [4]
        print(type(pool.submit(task).exception()).__name__)
        """
    assert in_pool(scripts, definitions, body, "1, start") == ["3", "NameError"]


def test_an_entry_is_kept_beside_changed_ones_whatever_constants_they_have_in_common(scripts):
    definitions = """
        import datetime, enum, logging, pathlib, re, threading, numpy as np, pandas as pd
        Kind = enum.Enum("Kind", "A")
        def common():
            return logging.getLogger("a"), Kind.A, pathlib.Path("a"), re.compile("a"), datetime.date.min, np.dtype(int)
        class Lazy:
            def __init__(self, *shared):
                self.shared, self.frame, self.rng = shared, pd.DataFrame([1]), np.random.default_rng(0)
        def fill(shared=(*common(), "long " * 99, tuple(range(99)), pd.NA, np.add)):
            a, b, c, d, e = (Lazy(*shared) for _ in range(5))
            return {"a": a, "b": b, "c": (c,), "path": pathlib.Path("d")}, d, [e]
        models, one, listed = fill()
        def load():
            all = [models["a"], models["b"], models["c"][0], one, listed[0]]
            return [vars(each).setdefault("lock", new := threading.Lock()) is not new for each in all]
        """
    body = """
        pool.apply(load)
        models["a"].frame[0], models["e"], missing = 2, 1, pd.NA
        models["a"].rng.random(), pool.apply(lambda: missing)
        print(pool.apply(load))
        """
    assert in_pool(scripts, definitions, body) == ["[False, True, True, True, True]"]


def test_objects_that_are_made_only_to_be_pickled_change_no_entry(scripts):
    definitions = """
        import pandas as pd
        class Ring:
            def __init__(self): self.count = 0
            def __getstate__(self):
                ring = [self.count]
                ring.append(ring)
                return ring
            def __setstate__(self, ring): self.count = ring[0]
        state = {"scale": 1, "frame": pd.DataFrame({"n": [0], "s": ["x"]}), "ring": Ring()}
        def count():
            state["frame"]["n"] += 1
            state["ring"].count += 1
            return int(state["frame"]["n"][0]), state["ring"].count
        """
    body = 'print([pool.apply(count) for state["scale"] in range(3)])'
    assert in_pool(scripts, definitions, body, "1, count") == ["[(2, 2), (3, 3), (4, 4)]"]


def test_what_a_library_shares_between_independent_objects_does_not_tie_them_together(scripts):
    definitions = """
        import datetime, dateutil.tz, numpy as np, pandas as pd
        class Timed(dict): pass
        class Hooked(dict):
            def hook(self): pass
        def pairs():
            frame, record = pd.DataFrame({"x": [0, 0], "c": pd.Categorical(["a", "b"])}), np.dtype([("x", int)])
            now = datetime.datetime.now(dateutil.tz.tzoffset("a", 3600))
            hooked = [Hooked(x=np.zeros(1, int)) for _ in range(2)]
            for each in hooked: each["hook"] = each.hook
            yield from (hooked, [Timed(x=np.zeros(1, int), at=now) for _ in range(2)])
            yield np.zeros(2, record), np.zeros(2, record)
            yield from ([frame.copy(), frame.copy()], [frame.iloc[:1], frame.iloc[1:]], [frame[:], frame.assign()])
        def count():
            for each in (workers, both["workers"]): each["x"] += 1
            return [int(np.max(each["x"])) for each in (callers, both["callers"], workers, both["workers"])]
        """
    body = """
        for (callers, workers), both in zip(pairs(), (dict(zip(["callers", "workers"], each)) for each in pairs())):
            pool.apply(lambda: callers), pool.apply(count)
            callers["x"] += 5
            both["callers"]["x"] += 5
            print(pool.apply(count))
        """
    assert in_pool(scripts, definitions, body) == ["[5, 5, 2, 2]"] * 6


def test_reading_a_data_frame_is_no_change(scripts):
    definitions = """
        import pandas as pd
        def make(): return pd.DataFrame({"n": pd.array([0, None]), "at": pd.to_datetime(["2020", "2021"], utc=True)})
        frame, state = make(), {"frame": make(), "schema": [[0], pd.Int64Dtype()]}
        def count():
            for each in (frame, state["frame"]): each["n"] += 1
            state["schema"][0][0] += 1
            return int(frame["n"][0]), int(state["frame"]["n"][0]), state["schema"][0][0]
        """
    body = """
        pool.apply(count)
        for each in (frame, state["frame"]): each.values, repr(each), each.T
        state["scale"] = state["schema"][1].itemsize
        print(pool.apply(count))
        frame.loc[0, "n"] = 10
        print(pool.apply(count))
        """
    assert in_pool(scripts, definitions, body) == ["(2, 2, 2)", "(11, 3, 3)"]


def test_the_users_objects_in_a_data_frame_are_still_shared(scripts):
    definitions = """
        import pandas as pd
        class Item: pass
        items = [Item(), [1]]
        frame = pd.DataFrame({"item": items})
        def same(): return [one is other for one, other in zip(frame["item"], items)]
        """
    body = """
        pool.apply(lambda: len(frame))
        print(pool.apply(same))
        items = [Item(), [1]]
        pool.apply(lambda: len(items))
        frame = pd.DataFrame({"item": items})
        print(pool.apply(same))
        """
    assert in_pool(scripts, definitions, body) == ["[True, True]"] * 2


def test_a_global_that_shares_with_one_key_outlasts_changes_to_the_others(scripts):
    definitions = """
        state = {"early": [], "weights": [[0]]}
        optimizer = [state["weights"][0]]
        def step():
            optimizer.append(None)
            optimizer[0][0] += 1
            return len(optimizer) - 1, state["weights"][0][0]
        """
    body = """
        pool.apply(lambda: state)
        print(pool.apply(step))
        state["early"].append([])
        print(pool.apply(step))
        state["weights"][0][0] = 10
        print(pool.apply(step))
        """
    assert in_pool(scripts, definitions, body) == ["(1, 1)", "(2, 2)", "(1, 11)"]


def test_objects_that_serve_as_keys_stay_the_keys(scripts):
    definitions = """
        import collections, dataclasses
        class Item: pass
        @dataclasses.dataclass(frozen=True)
        class Pair: left: int
        items, first = [Item(), Item()], Pair(1)
        counts, pairs = collections.Counter({items[0]: 1, Item(): 1}), {first, Pair(2)}
        def make_numbers():
            made = collections.defaultdict(lambda: len(made))
            return made
        numbers = make_numbers()
        def count():
            counts.update(list(counts))
            return counts[items[0]], [*counts.values()], Pair(1) in pairs, numbers[len(numbers)]
        """
    body = """
        print(pool.apply(count))
        counts[Item()] = 5
        print(pool.apply(count))
        """
    assert in_pool(scripts, definitions, body) == ["(2, [2, 2], True, 0)", "(3, [3, 3, 6], True, 1)"]


def test_an_object_that_can_be_given_attributes_stays_one_object(scripts):
    definitions = """
        import datetime, functools
        class Token(str): pass
        class Day(datetime.date): pass
        double, token, day = functools.partial(pow, 2), Token("a"), Day(2020, 1, 1)
        everything = [double, token, day]
        """
    body = "print(pool.apply(lambda: [one is other for one, other in zip(everything, (double, token, day))]))"
    assert in_pool(scripts, definitions, body) == ["[True, True, True]"]


def test_an_equal_object_in_anothers_place_is_shared_like_any_other(scripts):
    body = """
        rows, picked = [[], []], []
        pool.apply(lambda: rows)
        rows[0] = []
        rows.reverse()
        pool.apply(lambda: rows)
        picked.append(rows[1])
        print(pool.apply(lambda: [picked[0] is row for row in rows]))
        """
    assert in_pool(scripts, "", body) == ["[False, True]"]


def test_a_global_can_be_sent_when_one_that_it_shares_with_no_longer_can(scripts):
    body = """
        everything = [[1]]
        some = [everything[0]]
        pool.apply(lambda: everything), pool.apply(lambda: some)
        everything.append(threading.Lock())
        print(pool.apply(lambda: some))
        """
    assert in_pool(scripts, "import threading", body) == ["[[1]]"]


LINKED = """
    class Document:
        pickles = 0
        def __init__(self, corpus): self.corpus = corpus
        def __getstate__(self):
            Document.pickles += 1
            return vars(self)
    def index(size):
        corpus = []
        corpus += [Document(corpus) for _ in range(size)]
        return dict(enumerate(corpus))
    imported = index(300)
    def pickles(): return Document.pickles
    """


def test_linked_objects_are_each_pickled_only_a_few_times(scripts, servers):
    scripts.write("linked.py", LINKED)
    definitions = """
        from linked import imported, index, pickles
        documents = index(300)
        def start(): return documents
        """
    body = """
        documents["more"] = 1
        print(pool.apply(lambda: documents[0].corpus[7] is documents[7] and imported[0].corpus[7] is imported[7]))
        print(gpupool.shared(devices="cpu", processes=1).load(start).get("more"))
        print(0 < pickles() / 600 < 10, 0 < pool.apply(pickles) / 600 < 10)
        """
    assert in_pool(scripts, definitions, body, "1, start") == ["True", "1", "True True"]
    servers.wait_until_nothing_is_left()


def test_a_small_dict_of_settings_is_pickled_only_when_it_has_changed(scripts):
    definitions = """
        import argparse, sys
        settings, arguments = {"scale": 1, "layers": [1]}, argparse.Namespace(rate=1)
        def read(): return settings["scale"], *settings["layers"], arguments.rate
        def call():
            pickles = []
            sys.setprofile(lambda frame, event, _: frame.f_code.co_name == "reducer_override" and pickles.append(1))
            result = pool.apply(read)
            sys.setprofile(None)
            return result, bool(pickles)
        """
    body = """
        call(), call()
        print(call())
        for change in ('settings["scale"] = True', 'settings["layers"].append(2)', "arguments.rate = 3"):
            exec(change)
            print(call(), call())
        """
    assert in_pool(scripts, definitions, body) == [
        "((1, 1, 1), False)",
        *(f"({each}, True) ({each}, False)" for each in [(True, 1, 1), (True, 1, 2, 1), (True, 1, 2, 3)]),
    ]


def test_threads_that_meet_a_global_at_once_send_one_object(scripts):
    definitions = """
        import sys
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        def add(_):
            table[0].append(None)
            return len(table[0])
        """
    body = """
        for _ in range(10):
            table = {n: [] for n in range(300)}
            with ThreadPoolExecutor(4) as threads:
                print(sorted(threads.map(lambda n: pool.apply(add, [n]), range(8))))
        """
    assert set(in_pool(scripts, definitions, body)) == {str(list(range(1, 9)))}


def test_a_sessions_own_attributes_are_as_they_were_at_the_call(scripts):
    definitions = """
        from tests.support.models import model_bytes
        def read(): return session.threshold, session.labels
        """
    body = """
        session = pool.session(model_bytes("g (float[1] x) => (float[1] y) { y = Identity(x) }"))
        session.labels = []
        for session.threshold in range(3):
            print(pool.apply(read))
            session.labels.append(0)
        """
    assert in_pool(scripts, definitions, body) == ["(0, [])", "(1, [0])", "(2, [0, 0])"]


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
        wait_until(lambda: all(each() is None for each in references))
        print(gc.callbacks)
        """
    assert in_pool(scripts, definitions, body) == ["[]"]


def test_the_caller_lets_go_of_an_entry_and_of_what_the_initializer_has_used(scripts):
    definitions = """
        import weakref, numpy as np
        from tests.support.processes import wait_until
        class Holder: table = np.zeros(3)
        named, used = [np.zeros(3)], [np.zeros(3)]
        state = {"deleted": np.zeros(3), "replaced": [np.zeros(3)], "named": named, "n": 1}
        arrays = map(weakref.ref, [state["deleted"], state["replaced"][0], Holder.table, named[0], used[0]])
        arrays = list(arrays)
        def start(): len(used)
        """
    body = """
        pool.apply(lambda: (state["n"], Holder.table))
        del state["deleted"], state["named"], Holder.table, named, used
        state["replaced"] = None
        wait_until(lambda: all(each() is None for each in arrays))
        print(pool.apply(lambda: state))
        """
    assert in_pool(scripts, definitions, body, "1, start") == ["{'replaced': None, 'n': 1}"]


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


def test_a_resident_keeps_its_own_version_and_what_its_factory_has_assigned(scripts):
    definitions = """
        log, tokenizer, config = [], None, {"epoch": 0}
        class Model:
            def __init__(self):
                global tokenizer, later
                tokenizer = later = config["device"] = "built"
            def read(self, given): return log, tokenizer, later, config, given["epoch"]
        def task():
            log.append("task")
            return model.read(config), log, tokenizer, later, config
        """
    body = """
        model = pool.load(Model)
        log.append("caller")
        tokenizer = later = config["device"] = config["epoch"] = 1
        pool.apply(task)
        for each in (model.read(config), *pool.apply(task)):
            print(each)
        """
    assert in_pool(scripts, definitions, body) == [
        *["([], 'built', 'built', {'epoch': 0, 'device': 'built'}, 1)"] * 2,
        *["['caller', 'task', 'task']", "1", "1", "{'epoch': 1, 'device': 1}"],
    ]


def test_any_kind_of_resident_sees_the_globals_of_its_load(scripts):
    definitions = """
        import functools, types
        def read(*_): return LIMIT
        class Model:
            def read(self): return LIMIT
        """
    body = """
        wrappers = lambda: functools.partial(read, 0), lambda: functools.lru_cache(0)(read), lambda: Model().read
        for factory in (*wrappers, lambda: types.SimpleNamespace(read=read)):
            LIMIT = 1
            model = pool.load(factory)
            LIMIT = 2
            print(pool.apply(lambda: (getattr(model, "read", model)(), LIMIT)))
        """
    assert in_pool(scripts, definitions, body) == ["(1, 2)"] * 4


def test_a_resident_that_is_a_function_is_told_from_others_with_the_same_code(scripts):
    definitions = """
        LIMIT = 1
        def helper(): return LIMIT
        def make(): return lambda: LIMIT
        """
    body = """
        named, early = pool.load(lambda: helper), pool.load(make)
        LIMIT = 2
        late = pool.load(make)
        for task in (lambda: (helper(), named()), lambda: (early(), late())):
            future = pool.submit(task)
            print(future.result() if future.exception() is None else str(future.exception()).split("'")[2])
        """
    assert in_pool(scripts, definitions, body) == ["LIMIT", "LIMIT"]


def test_globals_that_come_to_hold_each_others_objects_are_pickled_only_a_few_times(scripts):
    definitions = """
        class Node:
            def __getstate__(self):
                counts[0] += 1
                return vars(self)
        counts = [0]
        """
    body = """
        names = [f"list_{n}" for n in range(10)]
        for name in names:
            exec(f"{name} = [Node()]; pool.apply(lambda: len({name}))")
        for name in names:
            exec(f"{name}[0].links = [globals()[each][0] for each in names]")
        counts[0] = 0
        print(pool.apply(lambda: (list_0[0].links[9] is list_9[0], list_9[0].links[0] is list_0[0])), counts[0])
        """
    (printed,) = in_pool(scripts, definitions, body)
    shared, _, pickles = printed.rpartition(" ")
    assert shared == "(True, True)"
    assert int(pickles) < 100


def test_a_call_fails_where_a_resident_cannot_be_given_its_globals(scripts):
    definitions = f"""
        import functools, sys
        from concurrent.futures import ThreadPoolExecutor
        LIMIT = 1
        def in_thread(function):
            with ThreadPoolExecutor(1) as threads: return threads.submit(function).result()
        def helper(): return LIMIT
        class Model:
            size = 1
            def read(self): return helper()
            def read_size(self): return self.size
            def read_nothing(self): return 0
            def read_in_thread(self): return in_thread(helper)
        {REFUSAL}
        """
    body = """
        model, wrapped = pool.load(Model), pool.load(lambda: functools.partial(helper))
        LIMIT = Model.size = 2
        print(pool.apply(lambda: (in_thread(model.read_nothing), model.read_in_thread(), in_thread(helper))))
        for task in (
            lambda: (LIMIT, in_thread(model.read)),
            lambda: (Model, in_thread(model.read_size)),
            lambda: (LIMIT, sys.setprofile(None), model.read()),
            lambda: (helper(), wrapped()),
        ):
            message = refusal(task)
            print(message.split("'")[2], message.partition("cannot, as ")[2].partition(".")[0])
        print(pool.apply(lambda: (LIMIT, model.read())))
        """
    assert in_pool(scripts, definitions, body) == [
        "(0, 1, 2)",
        "LIMIT it was called from another thread",
        "Model it was called from another thread",
        "LIMIT the call has set a profiler of its own",
        "LIMIT it cannot be told for whom helper is running",
        "(2, 1)",
    ]


def test_a_memmap_whose_file_has_been_replaced_keeps_its_contents(scripts):
    definitions = """
        import os, numpy as np
        def mapped(name, mode):
            np.save(name, np.ones(3))
            return np.load(name, mmap_mode=mode)
        early, late, writable = mapped("early.npy", "r"), mapped("late.npy", "r"), mapped("writable.npy", "r+")
        """
    body = """
        pool.apply(lambda: late[0])
        for name in ("early.npy", "late.npy", "writable.npy"):
            np.save("new.npy", np.zeros(3)), os.replace("new.npy", name)
        print(pool.apply(lambda: [int(each[0]) for each in (early, late, writable)]), pool.apply(sum, [writable]))
        print(pool.submit(lambda: writable.fill(2)).exception())
        """
    assert in_pool(scripts, definitions, body) == ["[1, 1, 1] 3.0", "assignment destination is read-only"]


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


def test_an_instance_that_its_class_holds_is_unpickled_with_that_classes_methods(scripts):
    definitions = """
        import dataclasses
        @dataclasses.dataclass(frozen=True, slots=True)
        class Colour: name: str
        Colour.RED = red = Colour("red")
        Colour.ALL = {red, Colour("blue")}
        """
    body = 'print(pool.apply(lambda: (red is Colour.RED, Colour("red") in Colour.ALL, Colour("blue") in Colour.ALL)))'
    assert in_pool(scripts, definitions, body) == ["(True, True, True)"]


def test_a_class_has_its_methods_and_constants_before_its_instances_arrive(scripts):
    definitions = """
        class Word:
            WIDTH = 2
            def __init__(self, text): self.text = text
            def key(self): return self.text[: self.WIDTH]
            def __hash__(self): return hash(self.key())
            def __eq__(self, other): return self.key() == other.key()
        Word.ALL, Word.known = {Word("abc")}, (known := {Word("def")})
        class Single:
            instance = None
            def __new__(cls):
                cls.instance = cls.instance or super().__new__(cls)
                return cls.instance
        class Unnamed(Single): instance = None
        single, Unnamed().size = Single(), 1
        """
    body = """
        print(pool.apply(lambda: (Word("ab") in Word.ALL, Word("de") in known)))
        for single.size in (1, 2):
            print(pool.apply(lambda: (single.size, Single() is single, Unnamed().size)))
        """
    assert in_pool(scripts, definitions, body) == ["(True, True)", "(1, True, 1)", "(2, True, 1)"]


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
