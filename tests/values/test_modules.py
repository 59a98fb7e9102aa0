"""A module that the caller can use, a worker can use; and a module's own objects are the worker's."""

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
        import os
        MODELS, SETTINGS = {"main": None, "spare": [[]]}, {"rate": 1}
        WORDS, ORDER = set(map(str, range(100))) - set(map(str, range(90))), [1]
        DEFAULTS, UNUSED = {"rate": 1}, {"pid": os.getpid()}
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


def test_such_an_object_that_differs_from_the_start_is_copied_with_a_warning(scripts):
    scripts.write("registry.py", REGISTRY + "        def pid(): return UNUSED['pid']")
    definitions = """
        import logging, os, sys
        from registry import UNUSED, pid
        logging.basicConfig(stream=sys.stdout)
        """
    body = 'print(pool.apply(lambda: (UNUSED["pid"], pid() == os.getpid())) == (os.getpid(), True))'
    warning, result = sorted(in_pool(scripts, definitions, body), reverse=True)
    assert "'UNUSED' differs from registry.UNUSED" in warning
    assert result == "True"


def test_the_scripts_later_change_to_such_an_object_reaches_the_module_or_fails(scripts):
    scripts.write("registry.py", REGISTRY)
    body = """
        pool.apply(lambda: (read, SETTINGS, ORDER))
        SETTINGS["rate"] = 2
        print(pool.apply(lambda: (SETTINGS, read()[2])))
        ORDER.append(2)
        print(pool.submit(lambda: (ORDER, read())).exception())
        """
    reached, refusal = in_pool(scripts, "from registry import ORDER, SETTINGS, read", body)
    assert reached == "({'rate': 2}, {'rate': 2})"
    assert refusal.startswith("the script has changed its global 'ORDER'")
