"""Scripts and notebooks: what a function of `__main__` finds in a worker."""

import subprocess
import sys

import pytest

from tests.support.processes import in_pool

UNGUARDED = """
import gpupool
with open("runs", "a") as runs:
    runs.write("ran\\n")
offset = 10
def shift(x):
    return x + offset
with gpupool.Pool(2, devices="cpu") as pool:
    print(pool.map(shift, [1, 2]), pool.map(lambda x: shift(x) * 2, [3]))
"""


@pytest.mark.parametrize("way", ["file", "-c", "stdin", "-m"])
def test_a_script_with_no_guard_runs_once(scripts, way):
    scripts.write("script.py", UNGUARDED)
    arguments = {"file": ["script.py"], "-c": ["-c", UNGUARDED], "stdin": ["-"], "-m": ["-m", "script"]}[way]
    process = scripts.popen([sys.executable, *arguments], stdin=subprocess.PIPE)
    assert process.communicate(UNGUARDED) == ("[11, 12] [26]\n", "")
    assert (scripts.folder / "runs").read_text() == "ran\n"


def test_a_notebook_can_redefine_functions_and_classes(scripts):
    cells = [
        UNGUARDED,
        "pool = gpupool.Pool(1, devices='cpu')\nclass Box:\n    size = 1\ndef make(_): return Box()",
        "print(pool.map(make, [0])[0].size, pool.apply(shift, [0]))",
        "class Box:\n    size = 2\ndef shift(x): return -x",
        "box = pool.map(make, [0])[0]; print(box.size, type(box) is Box, pool.apply(shift, [5])); pool.terminate()",
    ]
    source = f"""
        from jupyter_client.manager import start_new_kernel
        import subprocess
        def show(message):
            if message["msg_type"] == "error" or message["content"].get("name") == "stdout":
                print(message["content"].get("text", message["content"]), end="")
        manager, client = start_new_kernel(stderr=subprocess.DEVNULL)
        try:
            for cell in {cells!r}:
                client.execute_interactive(cell, output_hook=show, timeout=60)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
        """
    assert scripts.run(source) == ["[11, 12] [26]", "1 10", "2 True -5"]
    assert (scripts.folder / "runs").read_text() == "ran\n"


def test_a_class_that_comes_back_is_untouched(scripts):
    definitions = """
        class Box:
            label = "caller's"
            def open(self): return 1
        def relabel(box):
            Box.label = "worker's"
            class Inner(Box): pass
            return box, Inner()
        method = Box.open
        """
    body = """
        box, inner = pool.apply(relabel, [Box()])
        print(type(box) is Box, isinstance(inner, Box), Box.label, Box.open is method)
        print(pool.apply(lambda: Box.label))
        """
    assert in_pool(scripts, definitions, body) == ["True True caller's True", "worker's"]


def test_what_an_initializer_sets_stays_over_two_maps(scripts):
    definitions = """
        import functools, itertools
        model = None
        registry = {}
        class State: pass
        state = State()
        def start(value):
            global model, unknown_to_the_script
            model = unknown_to_the_script = registry["model"] = state.model = State.model = value
        @functools.cache
        def counter(): return itertools.count()
        def read(_):
            return model, unknown_to_the_script, registry["model"], state.model, State.model, next(counter())
        """
    body = """
        print(*pool.map(read, [0])[0])
        import json.tool
        print(*pool.map(read, [0])[0], model, registry)
        """
    assert in_pool(scripts, definitions, body, "1, start, [7]") == ["7 7 7 7 7 0", "7 7 7 7 7 1 None {}"]


def test_what_an_initializer_stores_inside_a_global_survives_the_callers_changes(scripts):
    definitions = """
        import argparse
        args = argparse.Namespace(model=None, epoch=0, layers=[], nested={"rate": 1})
        registry, loaded = {}, []
        holder = argparse.Namespace(registry=registry)
        parent, child = argparse.Namespace(model=None), argparse.Namespace()
        parent.child, child.parent = child, parent
        def start():
            args.model = registry["model"] = parent.model = 7
            args.layers.append(7)
            loaded.append(7)
        def read():
            models = args.model, args.layers[0], holder.registry["model"], child.parent.model, loaded[0]
            return set(models), args.epoch, args.nested["rate"], parent.child is child
        """
    body = """
        print(pool.apply(read))
        nested = args.nested
        args.epoch, nested["rate"] = 1, 2
        registry["other"] = parent.other = 0
        print(pool.apply(read))
        """
    assert in_pool(scripts, definitions, body, "1, start") == ["({7}, 0, 1, True)", "({7}, 1, 2, True)"]


def test_names_imported_from_a_module_are_the_workers_own(scripts):
    scripts.write("marks.py", "MISSING = object()\ndef is_missing(x): return x is MISSING")
    definitions = """
        from os import environ as env
        from random import random, seed
        from numpy.random import rand
        from marks import MISSING, is_missing
        import random as module, numpy
        def draw():
            seed(1), numpy.random.seed(1)
            return random(), rand(), env["WHOSE"], is_missing(MISSING)
        """
    body = "print(pool.apply(draw) == (module.Random(1).random(), numpy.random.RandomState(1).rand(), 'mine', True))"
    assert in_pool(scripts, definitions, body, "1, env={'WHOSE': 'mine'}") == ["True"]


def test_cached_properties_and_single_dispatch(scripts):
    definitions = """
        import functools
        class Box:
            @functools.cached_property
            def size(self): return 3
        @functools.singledispatch
        def size(value): return 0
        @size.register
        def _(value: Box): return value.size
        """
    assert in_pool(scripts, definitions, "print(pool.map(size, [Box(), 1]))") == ["[3, 0]"]


def test_a_task_keeps_what_it_assigns(scripts):
    definitions = """
        calls = 0
        def count():
            global calls
            calls += 1
            return calls
        """
    assert in_pool(scripts, definitions, "print([pool.apply(count) for _ in range(3)], calls)") == ["[1, 2, 3] 0"]


def test_each_call_sees_the_globals_as_they_were_when_it_was_made(scripts):
    definitions = """
        import time
        class Settings: pass
        def read(_, zero=0.0):
            time.sleep(0.002)
            return scale, table["scale"], Settings.scale
        def plain(zero=0.0): return scale, zero
        table = {}
        """
    body = """
        maps, singles = [], []
        for scale in (1, 2, 1, True):
            table["scale"] = Settings.scale = scale
            maps.append(pool.map_async(read, range(20), 1))
            singles.append(pool.submit(plain))
            plain.__defaults__ = (-plain.__defaults__[0],)
        print(*[set(result.get()) for result in maps])
        print(*[future.result() for future in singles])
        """
    assert in_pool(scripts, definitions, body) == [
        "{(1, 1, 1)} {(2, 2, 2)} {(1, 1, 1)} {(True, True, True)}",
        "(1, 0.0) (2, -0.0) (1, 0.0) (True, -0.0)",
    ]


def test_definitions_keep_their_identities_and_may_refer_to_each_other(scripts):
    definitions = """
        import dataclasses, enum, pickle, typing, xml.dom.minidom
        MISSING = object()
        class Colour(enum.Enum):
            RED = 1
        class Pair(typing.NamedTuple):
            left: int
        @dataclasses.dataclass
        class Base:
            colour: Colour
        class Derived(Base):
            def __init__(self): super().__init__(Colour.RED)
        Base.kinds = [Derived]
        class Refusal(Exception): pass
        def even(n): return n == 0 or odd(n - 1)
        def odd(n): return n != 0 and even(n - 1)
        def check(item, default=MISSING):
            if item is None: raise Refusal("no")
            parsed = xml.dom.minidom.parseString("<a/>").firstChild.tagName
            return default is MISSING, even(10), parsed, pickle.loads(pickle.dumps(item)), Base.kinds[0]()
        """
    body = """
        first, second, error = pool.map(check, [Pair(1), Base(Colour.RED), None], return_exceptions=True)
        print(first, second[3] == Base(Colour.RED), type(error) is Refusal)
        """
    assert in_pool(scripts, definitions, body) == [
        "(True, True, 'a', Pair(left=1), Derived(colour=<Colour.RED: 1>)) True True"
    ]


def test_a_global_that_cannot_be_sent_is_named(scripts):
    definitions = """
        import threading
        guard = threading.Lock()
        def guarded(x):
            with guard: return x
        """
    body = """
        error = pool.submit(guarded, 1).exception()
        print(error, *error.__notes__, pool.apply(abs, [-1]))
        """
    (line,) = in_pool(scripts, definitions, body)
    assert "cannot pickle '_thread.lock'" in line and "global 'guard'" in line and line.endswith(" 1")


def test_a_traceback_shows_the_scripts_own_lines(scripts):
    lines = in_pool(
        scripts, "def fail():\n    raise KeyError(1)  # here", "print(pool.submit(fail).exception().__cause__)"
    )
    assert "    raise KeyError(1)  # here" in lines


def test_workers_share_the_callers_path_directory_arguments_and_output(scripts):
    scripts.write("lib/helper.py", "import os, sys\ndef where(): print(os.getcwd(), sys.argv[1:], end='!')")
    definitions = "import sys; sys.path.append('lib'); sys.argv.append('-x'); import helper"
    assert in_pool(scripts, definitions, "pool.apply(helper.where)") == [f"{scripts.folder} ['-x']!"]


def test_a_module_that_makes_a_pool_as_it_is_imported_gets_one_clear_error(scripts):
    scripts.write(
        "eager.py",
        """
        import gpupool
        with open("imports", "a") as imports: imports.write("x")
        pool = gpupool.Pool(1, devices="cpu")
        def double(x): return 2 * x
        """,
    )
    process = scripts.start("import eager; eager.pool.map(eager.double, range(50), 1)")
    _, err = process.communicate()
    assert process.returncode == 1
    assert "gpupool.shared()" in err.splitlines()[-1]
    assert (scripts.folder / "imports").read_text() == "xx"


def test_a_module_can_call_its_resident_while_it_is_being_imported(scripts):
    scripts.write("service/kinds.py", "class Item: pass\nclass Model:\n    def echo(self, item): return item")
    scripts.write(
        "service/__init__.py",
        """
        import gpupool
        from service.kinds import Item, Model
        if gpupool.current_worker() is None:
            pool = gpupool.Pool(1, devices="cpu")
            model = pool.load(Model)
            warm = [model.echo(Item()), gpupool.submit(model.echo, Item()).result()]
            warm += gpupool.imap(model.echo, [Item()])
            warm += pool.map_async(model.echo, [Item()], callback=len).get()
            warm += [pool.apply_async(Item, callback=id).get()]
        """,
    )
    assert scripts.run("import service; print([type(item) is service.Item for item in service.warm])") == [
        str([True] * 5)
    ]


def test_a_manager_proxy_works_as_an_argument(scripts):
    definitions = "import multiprocessing; queue = multiprocessing.get_context('fork').Manager().Queue()"
    assert in_pool(scripts, definitions, "pool.apply(lambda q: q.put(5), [queue]); print(queue.get())") == ["5"]


def test_100_mb_passes_a_64_mb_dev_shm(scripts):
    mount = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    script = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    if subprocess.run([*mount, script, "sh", "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespace")
    source = """
        import shutil, numpy as np, gpupool
        with gpupool.Pool(1, devices="cpu") as pool:
            print(shutil.disk_usage("/dev/shm").total >> 20, pool.apply(np.negative, [np.ones(10**8, "i1")]).sum())
        """
    process = scripts.popen([*mount, script, "sh", sys.executable, scripts.write("script.py", source)])
    assert process.communicate() == ("64 -100000000\n", "")


def test_a_global_that_a_resident_deletes_is_there_again_for_its_next_call(scripts):
    source = """
        import gpupool
        LIMIT = 5
        class Model:
            def take(self):
                global LIMIT
                value = LIMIT
                del LIMIT
                return value
        with gpupool.Pool(1, devices="cpu") as pool:
            model = pool.load(Model)
            print(model.take() + model.take())
        """
    assert scripts.run(source) == ["10"]
