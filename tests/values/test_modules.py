"""A module that the caller can use, a worker can use; and a module's own objects are the worker's."""

import pytest

from tests.support.processes import in_pool

BY_FILE = """
        import importlib.util, sys, types
        def by_file(name, path, register=True):
            spec = importlib.util.spec_from_file_location(name, path)
            module = importlib.util.module_from_spec(spec)
            if register: sys.modules[name] = module
            spec.loader.exec_module(module)
            return module
        class Echo:
            def __call__(self, net): return net, net()
"""


def write_net(scripts, path, answer):
    scripts.write(path, f"class Net:\n    def __call__(self): return {answer}")


def test_modules_that_are_loaded_by_file_name(scripts):
    for folder in "abcd":
        write_net(scripts, f"{folder}/net.py", repr(folder))
    write_net(scripts, "net.py", "'the one on the path'")
    scripts.write("e/__init__.py", "from .inner import Net")
    write_net(scripts, "e/inner.py", "'e'")
    body = """
        echo = pool.load(Echo)
        paths = "a/net.py", "b/net.py", "c/net.py", "e/__init__.py"
        for name, path in zip(["net", "net", "no.such.net", "package"], paths):
            net, answer = echo(by_file(name, path).Net())
            print(answer, type(net) is sys.modules[name].Net)
        print(pool.load(by_file("loose", "d/net.py", register=False).Net)())
        sys.modules["made"] = made = types.ModuleType("made")
        exec("def answer(): return 'f'", vars(made))
        print(pool.apply(made.answer), pool.apply(lambda: made.answer()))
        model = pool.load(sys.modules["net"].Net)
        pool.reload()
        print(model())
        """
    assert in_pool(scripts, BY_FILE, body) == ["a True", "b True", "c True", "e True", "d", "f f", "b"]


def test_folders_that_join_the_path_after_the_pool_has_started(scripts):
    for name in ("late/named.py", "late/lazy.py", "front/twice.py", "twice.py", "brief/space/gone.py"):
        write_net(scripts, name, repr(name))
    definitions = """
        import sys
        def run(name): return __import__(name).Net()()
        """
    body = """
        print(type(pool.submit(run, "lazy").exception()).__name__)
        sys.path.append("late"), sys.path.insert(0, "front")
        print(pool.apply(run, ["lazy"]), pool.apply(run, ["twice"]), pool.load("named:Net")())
        sys.path.append("brief")
        from space import gone
        sys.path.pop()
        print(pool.apply(gone.Net()))
        """
    assert in_pool(scripts, definitions, body) == [
        "ModuleNotFoundError",
        "late/lazy.py front/twice.py late/named.py",
        "brief/space/gone.py",
    ]


def test_a_worker_searches_later_folders_in_its_callers_order(scripts):
    for name in ("a/one.py", "b/one.py", "b/two.py", "c/two.py", "a/three.py", "c/three.py", "b/colorsys.py"):
        write_net(scripts, name, repr(name[0]))
    definitions = """
        import sys
        def run(name): return __import__(name).Net()()
        """
    body = """
        sys.path.insert(0, "a"), sys.path.append("c")
        pool.apply(int)
        sys.path.insert(1, "b")
        print(*pool.map(run, ["one", "two"]))
        sys.path.insert(0, sys.path.pop())
        sys.path.remove("b"), sys.path.insert(3, "b")  # between two that the worker started with
        print(*pool.map(run, ["three", "colorsys"]))
        """
    assert in_pool(scripts, definitions, body) == ["a b", "c b"]


def test_sending_a_sentinel_loads_no_module_that_was_imported_lazily(scripts):
    scripts.write("heavy.py", "print('loaded')")
    definitions = """
        import importlib.util, sys
        spec = importlib.util.find_spec("heavy")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        sys.modules["heavy"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["heavy"])
        MISSING = object()
        """
    assert in_pool(scripts, definitions, "print(pool.apply(lambda: MISSING is not None))") == ["True"]


def test_a_librarys_singleton_is_the_workers_own(scripts):
    scripts.write(
        "site-packages/journal/__init__.py",
        "import os\nclass Logger: pass\nlogger = Logger()\nlogger.pid = os.getpid()",
    )
    scripts.write("clients.py", "import threading\nguard = threading.Lock()")
    definitions = """
        import os, sys
        sys.path.append("site-packages")
        import clients, journal
        from journal import logger as log
        from clients import guard
        """
    body = """
        def check(): return log is journal.logger, log.pid == os.getpid(), guard is clients.guard
        print(*pool.apply(check), *gpupool.shared(devices="cpu", processes=1).load(lambda: check)())
        """
    assert in_pool(scripts, definitions, body) == ["True True True True True True"]


REGISTRY = """
        MODELS, SETTINGS = {"main": None, "spare": [[]]}, {"rate": 1}
        WORDS, ORDER = set(map(str, range(100))) - set(map(str, range(90))), [1]
        DEFAULTS = {"rate": 1}
        def start(): MODELS["main"] = "loaded"
        def read(defaults=DEFAULTS): return list(MODELS), MODELS["spare"], SETTINGS, len(WORDS), ORDER
"""


def test_an_object_of_the_users_module_is_the_workers_own(scripts):
    scripts.write("registry.py", REGISTRY)
    definitions = """
        from registry import MODELS, WORDS, read, start
        holder = [MODELS]
        """
    body = """
        print(pool.apply(lambda: (holder[0]["main"], MODELS.update(extra=1), WORDS.add("a"))))
        inner = MODELS["spare"][0]
        print(pool.apply(lambda: (inner.append(1), read())[1]))
        """
    printed = in_pool(scripts, definitions, body, "1, start")
    assert printed == ["('loaded', None, None)", "(['main', 'spare', 'extra'], [[1]], {'rate': 1}, 11, [1])"]


def test_what_a_worker_does_to_such_an_object_is_no_change_of_the_scripts(scripts):
    scripts.write("registry.py", REGISTRY)
    scripts.write("tasks.py", "import registry\ndef add(n): registry.ORDER.append(n)\ndef start(): registry.start()")
    body = """
        pool.map(tasks.add, [2, 3])
        print(pool.apply(lambda: (ORDER, MODELS["main"])))
        """
    printed = in_pool(scripts, "import tasks; from registry import MODELS, ORDER", body, "1, tasks.start")
    assert printed == ["([1, 2, 3], 'loaded')"]


SETTINGS = """
        import os, numpy as np, pandas as pd
        OPTIONS, ORDER, WEIGHTS = {"rate": 1, "sizes": [1], "pid": os.getpid()}, [1], np.zeros(1)
        FRAME = pd.DataFrame({"n": [1]})
        OTHER_FRAME, rng, other_rng, LATE = FRAME.copy(), np.random.default_rng(), np.random.default_rng(), None
        def read(options=OPTIONS): return options["rate"], options["sizes"], ORDER, int(WEIGHTS[0]), int(FRAME.n[0])
"""


@pytest.mark.parametrize("first", ["None", "pool.apply(settings.read)", "pool.apply(look)"])
def test_the_scripts_change_to_such_an_object_holds_in_the_module_too(scripts, first):
    scripts.write("settings.py", SETTINGS)
    scripts.write("other.py", "from settings import ORDER as STEPS\ndef steps(): return STEPS")
    definitions = """
        import other, settings
        settings.LATE = ["set"]
        from settings import FRAME, LATE, OPTIONS, ORDER, WEIGHTS, rng
        def everything(): return FRAME, LATE, OPTIONS, ORDER, WEIGHTS, rng
        def change(n):
            OPTIONS["rate"] = WEIGHTS[0] = FRAME.loc[0, "n"] = n
            OPTIONS["sizes"].append(n), ORDER.append(n)
        def look():
            is_one = everything()[-1] is settings.rng and LATE is settings.LATE and ORDER is other.steps()
            return settings.read(), settings.OPTIONS["pid"], is_one
        """
    body = f"""
        {first}
        for n in (2, 3):
            change(n)
            print(pool.apply(look) == look())
        """
    assert in_pool(scripts, definitions, body) == ["True", "True"]


def test_a_module_is_not_imported_for_such_an_object_and_gets_it_when_it_is(scripts):
    scripts.write("registry.py", REGISTRY)
    definitions = """
        import sys
        from registry import DEFAULTS, ORDER, SETTINGS
        SETTINGS["rate"] = 2
        ORDER.append(2)
        def look(does_import):
            SETTINGS, ORDER, DEFAULTS
            return __import__("registry").read()[2::2] if does_import else "registry" in sys.modules
        """
    body = "print(pool.apply(look, [False]), pool.apply(look, [True]))"
    assert in_pool(scripts, definitions, body) == ["False ({'rate': 2}, [1, 2])"]
    body = 'DEFAULTS["rate"] = 2\nfor _ in range(2): print(pool.submit(look, True).exception())'
    refusals = in_pool(scripts, definitions, body)
    assert [each.startswith("the script's global 'DEFAULTS' differs") for each in refusals] == [True, True]


def test_a_module_has_the_version_of_such_an_object_that_the_running_code_has(scripts):
    scripts.write("registry.py", REGISTRY)
    definitions = """
        from registry import ORDER, SETTINGS, read
        def look(): return read()[2::2] if (SETTINGS, ORDER) else None
        class Model:
            def look(self): return look()
        """
    body = """
        model = pool.load(Model)
        SETTINGS["rate"] = 2
        ORDER.append(2)
        for _ in range(2): print(pool.apply(look), model.look())
        """
    assert in_pool(scripts, definitions, body) == ["({'rate': 2}, [1, 2]) ({'rate': 1}, [1])"] * 2


def test_a_change_that_a_module_would_miss_fails_and_leaves_the_module_as_it_was(scripts):
    source = """
        LABELS, CONFIG, NET, CACHE = ["a"], {"db": {"port": 1}}, [[0]], []
        DB, OPTIMIZER = CONFIG["db"], [NET[0]]
        def read(labels=LABELS): return labels, LABELS, CONFIG, DB, NET, OPTIMIZER
        def start():
            global CACHE
            CACHE = ["loaded"]
        """
    scripts.write("held.py", source)
    definitions = """
        from held import CACHE, CONFIG, LABELS, NET, OPTIMIZER, read, start
        before = repr(read())
        LABELS.append("b"), CONFIG["db"].update(port=2), NET[0].append(1), CACHE.append(1)
        """
    body = """
        for task in (lambda: LABELS, lambda: CONFIG, lambda: NET, lambda: CACHE) * 2:
            print(str(pool.submit(task).exception()).partition(" in the worker")[0])
        print(repr(pool.apply(read)) == before)
        print(pool.apply(lambda: (NET, OPTIMIZER, read())[2][-2:]))
        """
    refusals = [f"the script's global {n!r} differs from held.{n}" for n in ("LABELS", "CONFIG", "NET", "CACHE")]
    assert in_pool(scripts, definitions, body, "1, start") == [*refusals * 2, "True", "([[0, 1]], [[0, 1]])"]


def test_a_change_before_the_first_call_keeps_the_initializers_work_in_the_module_or_fails(scripts):
    scripts.write("registry.py", REGISTRY + "        def prepare(): start(), SETTINGS.update(rate=5), ORDER.append(5)")
    definitions = """
        from registry import MODELS, ORDER, SETTINGS, prepare, read
        MODELS["spare"].append(1), SETTINGS.update(rate=2), ORDER.append(2)
        """
    body = """
        print(pool.apply(lambda: (MODELS["main"], read()[1])))
        for task in (lambda: SETTINGS, lambda: ORDER): print(pool.submit(task).exception())
        """
    kept, keyed, whole = in_pool(scripts, definitions, body, "1, prepare")
    assert kept == "('loaded', [[], 1])"
    assert "initializer have both changed the script's global 'SETTINGS', at 'rate'" in keyed
    assert "initializer have both changed the script's global 'ORDER'" in whole


def test_objects_from_before_and_after_a_reload_stay_apart(scripts):
    scripts.write("registry.py", REGISTRY)
    body = """
        pool.apply(lambda: (read, SETTINGS))
        old, SETTINGS = SETTINGS, importlib.reload(registry).SETTINGS
        SETTINGS["rate"] = 2
        print(pool.apply(lambda: (SETTINGS, old, registry.SETTINGS)))
        """
    printed = in_pool(scripts, "import importlib, registry; from registry import SETTINGS, read", body)
    assert printed == ["({'rate': 2}, {'rate': 1}, {'rate': 2})"]
