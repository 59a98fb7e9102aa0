"""A pool answers from one version of its code and weights, and leaves data alone."""

import bz2
import importlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import gpupool
from gpupool.coordinator.core.versions import MOST_MOVES
from tests.support import models
from tests.support.processes import wait_until, wait_until_gone

LIBRARY = """
    import bz2, ctypes, functools, os, pathlib, sqlite3, time

    def read(name="current/weights.pt"):
        return int(pathlib.Path(name).read_text())

    def run(session):
        return int(session.run(None, {"x": [0]})[0].item())

    def session():
        import onnxruntime
        return onnxruntime.InferenceSession("current/model.onnx")

    LITERAL = "current/weights.npy"
    cached, kept = functools.cache(read), None

    class Model:
        def __init__(self, way):
            self.way, self.weights, self.parts = way, None, {}
            # Each way has a method, as a path that is written here would count for all of them.
            if hasattr(self, f"load_{way}"):
                self.weights = getattr(self, f"load_{way}")()

        def load_resolved(self):
            return read(os.path.realpath("current/weights.pt"))

        def load_optional(self):
            return read("current/override") if pathlib.Path("current/override").exists() else 1

        def load_native(self):
            assert os.path.isfile("current/weights.bin")
            return int(os.popen("cat current/weights.bin").read())

        def load_latest(self):
            return int(max(os.listdir("current/checkpoints")))

        def load_bz2(self):
            return int(bz2.open("current/weights.bz2").read())

        def load_left_open(self):
            return int(os.read(ctypes.CDLL(None).open(b"fixed.idx", os.O_RDONLY), 9))

        def load_memmap(self):
            import numpy
            self.mapped = numpy.memmap("current/weights.bin")
            return int(self.mapped.tobytes())

        def load_update(self):
            with open(os.open("fixed.idx", os.O_RDWR)) as file:
                return int(file.read())

        def use(self, path):
            self.weights = int(os.popen("cat " + path).read())

        def by_map(self):
            import numpy
            if self.weights is None: self.weights = numpy.memmap("current/weights.bin")
            return int(self.weights.tobytes())

        def by_array(self):
            if self.weights is None: self.weights = read("current/" + "weights.npy")
            return self.weights

        @functools.cached_property
        def session(self):
            return session()

        def __call__(self, _):
            time.sleep(0.01)
            return getattr(self, f"by_{self.way}", lambda: self.weights)()

        def by_session(self):
            return run(self.session)

        def by_attribute(self):
            if self.weights is None: self.weights = read()
            return self.weights

        def by_cache(self):
            return cached()

        def by_global(self):
            global kept
            if kept is None: kept = read()
            return kept

        def by_key(self):
            for name in ("constant", "current/weights.pt"):
                if name not in self.parts:
                    self.parts[name] = read(name)
                    return 1 if name == "constant" else self.parts[name]
            return self.parts[name]

        def by_import(self):
            import late
            return late.WEIGHTS

    class Literal(Model):
        def __init__(self, way):
            self.way, self.weights = way, int(os.popen("cat " + LITERAL).read())

    class Proxy:
        __dict__ = property(lambda self: os._exit(1))

    class Reader:
        def __init__(self, path):
            self.proxy = Proxy()
            self.log, self.calls = open("log", "a"), 0
            self.database = sqlite3.connect("cache.db", isolation_level=None, timeout=30)
            self.database.execute("create table if not exists seen (n)")
            self.outputs = os.listdir("outputs")

        def __call__(self, item):
            time.sleep(0.005)
            self.calls += 1
            print(item, file=self.log, flush=True)
            self.database.execute("insert into seen values (1)")
            pathlib.Path(f"outputs/{os.getpid()}-{self.calls}").write_text("7")
            return read("current/weights.pt"), read(f"items/{item}"), run(session())
    """


def deploy(folder, version):
    release = folder / f"v{version}"
    (release / "checkpoints").mkdir(parents=True)
    (release / "checkpoints" / str(version)).touch()
    for name in ("weights.pt", "weights.bin", "weights.npy", "../fixed.idx"):
        (release / name).write_text(str(version))
    (release / "weights.bz2").write_bytes(bz2.compress(b"%d" % version))
    (release / "model.onnx").write_bytes(models.add(version))
    if version > 1:
        (release / "override").write_text(str(version))
    (folder / "next").symlink_to(release)
    (folder / "next").replace(folder / "current")


@pytest.fixture(autouse=True)
def folder(scripts, monkeypatch):
    scripts.write("library.py", LIBRARY)
    scripts.write("late.py", "WEIGHTS = int(open('current/weights.pt').read())")
    scripts.write("constant", "1")
    deploy(scripts.folder, 1)
    monkeypatch.chdir(scripts.folder)
    monkeypatch.syspath_prepend(scripts.folder)
    return scripts.folder


def pids(pool):
    return {worker.pid for worker in pool.stats().workers}


def replace_one_worker(pool):
    """Returns the pids of the others, once every seat can serve again."""
    victim, *others = pids(pool)
    os.kill(victim, 9)
    wait_until(lambda: victim not in pids(pool) and [w.state for w in pool.stats().workers] == ["idle"] * 2)
    return others


AT_LOAD = ["resolved", "optional", "native", "latest", "bz2", "literal", "left_open", "memmap", "update", "broadcast"]
IN_A_CALL = ["session", "attribute", "cache", "global", "key", "import", "array", "map"]


@pytest.mark.parametrize("way", AT_LOAD + IN_A_CALL)
def test_a_replacement_that_reads_new_weights_takes_the_whole_pool_with_it(folder, way, caplog):
    with gpupool.Pool(2, devices="cpu") as pool:
        model = pool.load("library:Literal" if way == "literal" else "library:Model", way)
        if way == "broadcast":
            gpupool.broadcast(model.use, "current/weights.bin")
        wait_until(lambda: set(gpupool.imap(model, range(8))) and min(w.completed for w in pool.stats().workers) > 2)
        deploy(folder, 2)
        assert (set(gpupool.imap(model, range(8))), pool.stats().restarts) == ({1}, 0)
        others = replace_one_worker(pool)
        wait_until(lambda: 2 in list(gpupool.imap(model, range(4))))
        if way != "key":  # whose first call in each worker answers from another file
            assert set(gpupool.imap(model, range(20))) == {2}
        wait_until_gone(others)
    wait_until(lambda: "changed, so the pool is moving to the new version" in caplog.text)


@pytest.mark.parametrize("way", ["factory", "broadcast", "session"])
@pytest.mark.parametrize("calls", ["write", "read again"])
def test_loaded_weights_keep_to_one_version_though_calls_use_their_file(way, calls):
    path = Path("latest.onnx" if way == "session" else "latest.pt")

    def train(version):
        content = models.add(version) if way == "session" else b"%d" % version
        if calls == "write":
            pool.apply(lambda: path.exists() and path.read_bytes())
            pool.apply(Path.write_bytes, [path, content])
        else:
            path.write_bytes(content)
            pool.map(lambda _: (time.sleep(0.02), path.read_bytes()), range(6), chunksize=1)

    class Model:
        def use(self):
            self.weights = int(path.read_text())
            return self

        def run(self, *_):
            return [[self.weights]]

    with gpupool.Pool(2, devices="cpu") as pool:
        train(1)
        model = (
            pool.session(path)
            if way == "session"
            else pool.load(Model if way == "broadcast" else lambda: Model().use())
        )
        if way == "broadcast":
            gpupool.broadcast(model.use)
        train(1)
        train(22)
        wait_until_gone(replace_one_worker(pool))
        assert {model.run(None, {"x": [0]})[0][0] for _ in range(8)} == {22}


def test_a_replacement_that_cannot_load_the_new_weights_leaves_the_others_alone(folder, caplog):
    with gpupool.Pool(2, devices="cpu") as pool:
        model = pool.load("library:Model", "resolved")
        assert model(0) == 1
        victim, other = pids(pool)
        (folder / "v1/weights.pt").write_text("junk")
        os.kill(victim, 9)
        wait_until(lambda: "trying again" in caplog.text)
        assert (model(0), other in pids(pool)) == (1, True)


def test_broadcasts_of_a_file_that_is_rewritten_between_them_replace_nobody(folder, caplog):
    with gpupool.Pool(2, devices="cpu") as pool:
        model = pool.load("library:Model", "broadcast")
        for version in range(2 * MOST_MOVES):
            (folder / "latest.pt").write_text(str(version))
            gpupool.broadcast(model.use, "latest.pt")
        assert (model(0), pool.stats().restarts, caplog.messages) == (version, 0, [])
        (folder / "latest.pt").write_text("77")
        wait_until_gone(replace_one_worker(pool))
        assert set(gpupool.imap(model, range(8))) == {77}


def test_files_that_may_be_data_replace_each_worker_at_most_once_after_a_crash(folder):
    def read(name, index):
        time.sleep(0.01)
        return Path(f"{name}.npy").read_text() if gpupool.current_worker().index == index else None

    def rewrite_between_reads(name):
        for index, text in enumerate(["1", "22"]):  # each worker sees one version only
            Path(f"{name}.npy").write_text(text)
            wait_until(lambda index=index, text=text: text in pool.starmap(read, [(name, index)] * 4))
        return pool.stats().restarts

    with gpupool.Pool(2, devices="cpu") as pool:
        assert rewrite_between_reads("before") == 0
        os.kill(pool.stats().workers[1].pid, 9)
        assert [rewrite_between_reads(f"after {number}") for number in range(3)] == [2, 2, 2]


def test_the_coordinator_lists_what_any_worker_has_read_and_how(folder):
    def listed():
        files = {os.path.relpath(os.fsdecode(source.path)): each.use for source, each in pool._files_read().items()}
        return {name: use for name, use in files.items() if not name.startswith("..")}

    with gpupool.Pool(2, devices="cpu") as pool:
        session, model = pool.session("current/model.onnx"), pool.load("library:Model", "attribute")
        literal = pool.load("library:Literal", "")
        assert (model(0), literal(0)) == (1, 1)
        pool.apply(Path.read_text, [Path("v1/weights.pt")])
        pool.unload(session)
        assert listed() == {
            "library.py": "module",
            "current/weights.npy": "named",
            "current/weights.pt": "read",
            "v1/weights.pt": "given",
        }


def test_a_path_deep_in_an_argument_counts_though_only_native_code_reads_it(folder):
    with gpupool.Pool(2, devices="cpu") as pool:
        settings = SimpleNamespace(files={"weights": Path("current/weights.bin")})
        model = pool.load(lambda settings: [subprocess.getoutput(f"cat {settings.files['weights']}")], settings)
        deploy(folder, 2)
        wait_until_gone(replace_one_worker(pool))
        assert model.copy() == ["2"]


def test_the_watched_functions_pass_for_the_built_in_ones():
    def use():
        kind = type("Kind", (), {"opener": open})
        with kind().opener("constant") as file:
            return file.read(), shutil.rmtree.avoids_symlink_attacks, open, os.listdir

    with gpupool.Pool(1, devices="cpu") as pool:
        assert pool.apply(use) == ("1", True, open, os.listdir)


def test_broadcasts_leave_no_wrappers_behind():
    with gpupool.Pool(1, devices="cpu") as pool:
        count = pool.load(lambda: lambda: len(os.supports_fd))
        assert len({gpupool.broadcast(count)[0] for _ in range(3)}) == 1


def test_two_residents_may_hold_two_versions_of_a_file(folder):
    with gpupool.Pool(2, devices="cpu") as pool:
        first = pool.session("current/model.onnx")
        deploy(folder, 2)
        second = pool.session("current/model.onnx")
        assert [each.run(None, {"x": [0]})[0].item() for each in (first, second)] == [1, 2]
        pool.unload(first)
        others = replace_one_worker(pool)
        assert (second.run(None, {"x": [0]})[0].item(), others[0] in pids(pool)) == (2, True)


def test_data_logs_and_caches_that_change_replace_nobody_while_all_goes_well(folder, caplog):
    for name in ("items", "outputs"):
        (folder / name).mkdir()
    with gpupool.Pool(2, devices="cpu") as pool:
        Path("cache.db").touch()
        reader = pool.load("library:Reader", "cache.db")
        for version in range(2, 8):
            deploy(folder, version)
            for item in range(6):
                (folder / f"items/{item}").write_text(str(version))
            if version == 5:
                assert pool.stats().restarts == 0
                replace_one_worker(pool)
            count = 1 if version == 2 else 6
            assert set(gpupool.imap(reader, range(count))) == {(version,) * 3}
            assert pool.map(lambda item: int(Path(f"items/{item}").read_text()), range(count)) == [version] * count
        assert pool.stats().restarts <= 2  # the other worker too, if it has not read some item again by then
    assert caplog.text.count("changed") <= 1


@pytest.mark.parametrize(("name", "argument"), [("input.txt", None), ("input.pt", "input.pt")])
def test_an_input_that_is_rewritten_costs_no_worker_its_state(name, argument):
    results = {}

    def read(path, index):
        time.sleep(0.01)
        if gpupool.current_worker().index == index:
            results[len(results)] = Path(path or name).read_text()
            return results[len(results) - 1]

    with gpupool.Pool(2, devices="cpu") as pool:
        before = pids(pool)
        for index, text in enumerate(["1", "22"]):  # each worker sees one version only
            Path(name).write_text(text)
            wait_until(lambda index=index, text=text: text in pool.starmap(read, [(argument, index)] * 4))
        assert (pids(pool), pool.stats().restarts) == (before, 0)


WRITES = [f"open('scratch', '{mode}').write(str(os.getpid()))" for mode in ("w", "r+")]


@pytest.mark.parametrize("write", [*WRITES, "os.system('echo $$ > scratch')"])
def test_a_file_that_every_factory_writes_and_reads_replaces_nobody(scripts, write):
    scripts.write("scratch", "")
    scripts.write(
        "maker.py", f"import os, time\ndef make(): time.sleep(0.02); {write}; return [open('scratch').read()]"
    )
    with gpupool.Pool(2, devices="cpu") as pool:
        made = pool.load("maker:make")
        replace_one_worker(pool)
        assert (len(made.copy()), pool.stats().restarts) == (1, 1)


def test_a_file_that_never_stops_changing_is_given_up(folder, caplog):
    with gpupool.Pool(1, lambda: Path("constant").read_text(), maxtasksperchild=1, devices="cpu") as pool:
        for number in range(2 * MOST_MOVES + 4):
            wait_until(lambda: [worker.state for worker in pool.stats().workers] == ["idle"])
            Path("constant").write_text(str(number))
            pool.apply(abs, [1])
            if "counts as data" in caplog.text:
                break
    wait_until(lambda: "counts as data" in caplog.text)
    assert (caplog.text.count("moving to the new version"), caplog.text.count("counts as data")) == (MOST_MOVES, 1)


@pytest.mark.parametrize("way", ["reload", "import again"])
def test_a_module_that_the_caller_reloads_reaches_the_workers(scripts, monkeypatch, way):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    scripts.write("helper.py", "VALUE = 1")
    try:
        helper = importlib.import_module("helper")
        with gpupool.Pool(2, devices="cpu") as pool:
            assert set(pool.map(lambda _: helper.VALUE, range(8))) == {1}
            importlib.reload(helper)
            assert (set(pool.map(lambda _: helper.VALUE, range(8))), pool.stats().restarts) == ({1}, 0)
            scripts.write("helper.py", "VALUE = 22")
            if way == "reload":
                importlib.reload(helper)
            else:
                del sys.modules["helper"]
                helper = importlib.import_module("helper")
            assert set(pool.map(lambda _: helper.VALUE, range(8))) == {22}
    finally:
        del sys.modules["helper"]
