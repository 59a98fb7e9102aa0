"""Who shares a pool: what starts a second one and what does not, and what the log says when one does start."""

import subprocess
import textwrap

import pytest

from tests.model.test_files import NEW, OLD, publish  # noqa: F401 (a fixture)
from tests.support import models

# `visit` runs code in a child, as a web worker that stays connected would. It prints what that code returns, and the
# number of the child's pool.
VISITS = """
    import os, pathlib, shutil, sqlite3, sys, gpupool
    pools, (stay, leave) = [], os.pipe()
    def visit(code, pool=gpupool.shared):
        read, write = os.pipe()
        if not os.fork():
            os.close(leave)
            try:
                os.write(write, f"{code()} {pool().stats().coordinator_pid}".encode())
            except Exception as error:
                os.write(write, f"{error!r} 0".encode())
            os.read(stay, 1)
            os._exit(0)
        answer, _, pid = os.read(read, 4096).decode().rpartition(" ")
        pools.extend({pid} - set(pools))
        print(answer, pools.index(pid), flush=True)
    held = []
    def load(*arguments):
        held.append(gpupool.preload(*arguments))
        return held[-1]
    def save(name, text):
        pathlib.Path(name).write_text(text)
    """

LIBRARY = """
    import ctypes, mmap, os, pathlib, sqlite3, subprocess, tempfile
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p

    def natively(name):
        return subprocess.getoutput(f"cat {name}")

    def mapped(name):
        fd = libc.open(name.encode(), os.O_RDONLY)
        address = libc.mmap(None, ctypes.c_size_t(1), mmap.PROT_READ, mmap.MAP_PRIVATE, fd, ctypes.c_long(0))
        libc.close(fd)
        return ctypes.string_at(address, 1).decode()

    class Unpacks:
        def __init__(self):
            with tempfile.TemporaryDirectory() as folder:
                pathlib.Path(folder, "config.json").write_text("1")
                self.value = pathlib.Path(folder, "config.json").read_text()
            self.kept = tempfile.mkdtemp(dir="unpacked")
            subprocess.run(["cp", "weights.txt", self.kept])
            self.value += pathlib.Path(self.kept, "weights.txt").read_text()

    class Logs:
        def __init__(self, *paths):
            self.paths, self.beside = [*paths, "audit.jsonl"], os.listdir("beside")

    class Stores:
        def __init__(self, cache, index):
            self.cache, self.index = cache, libc.open(index.encode(), os.O_RDWR)

        def put(self):
            libc.write(self.index, b"entry", 5)
            with sqlite3.connect(self.cache) as database:
                database.execute("insert into seen values (1)")

    class Saves:
        def __init__(self):
            self.state = open("state").read()

        def save(self):
            pathlib.Path("state").write_text("newer")

    class Reads:
        def __init__(self, way):
            self.way, self.weights = way, None
            if way == "literal":
                self.weights = natively("literal.idx")
            elif way == "mapped":
                self.weights = mapped(way + ".idx")

        def __call__(self, path=None):
            for name in os.listdir("inputs") if self.way == "crowded" else ():
                pathlib.Path("inputs", name).read_text()
            if self.weights is None:
                read = mapped if self.way == "late" else lambda name: pathlib.Path(name).read_text()
                self.weights = read(path or self.way + ".idx")
            return self.weights
    """


@pytest.fixture
def run(servers):
    servers.scripts.write("visits.py", VISITS)
    servers.scripts.write("library.py", LIBRARY)

    def run(source, *second_pools, **env):
        source = f"from visits import *\n{textwrap.dedent(source)}"
        env = {"TEST_SERVER": str(servers.folder), "GPUPOOL_DEVICES": "cpu", **env}
        lines = servers.scripts.run(source, second_pools, env=env)
        servers.wait_until_nothing_is_left()
        return lines

    return run


def test_variables_of_servers_ignored_ones_and_empty_folders_start_no_pool(run):
    source = """
        def job(number):
            os.environ.update(dict.fromkeys(["RQ_JOB_ID", "LITSERVE_WORKER_ID", "MY_JOB"], str(number)))
            os.makedirs(f"worker-{number}/storage")
            save(f"worker-{number}/storage/spilled", "")
            sys.path.insert(0, f"worker-{number}")
            return load(lambda: list(map(os.getenv, ["RQ_JOB_ID", "MY_JOB", "LISTEN_PORT"]))).copy()
        for number in range(2):
            visit(lambda: job(number))
        """
    assert run(source, GPUPOOL_IGNORE="OTHER, MY_JOB", LISTEN_PORT="80") == ["[None, None, '80'] 0"] * 2


def test_a_directory_that_starts_out_empty_may_fill(run):
    source = """
        os.mkdir("state"), os.chdir("state")
        sys.path.append("")
        visit(int)
        save("cache.db", "")
        visit(int)
        """
    assert run(source) == ["0 0", "0 0"]


def test_a_wrong_list_of_ignored_variables_is_refused(run):
    (line,) = run("visit(int)", GPUPOOL_IGNORE="A B")
    assert "GPUPOOL_IGNORE must be whole names with commas between them, not 'A B'" in line


def test_the_log_names_what_keeps_a_process_apart_and_the_way_out(run):
    source = """
        os.makedirs("plugins/package")
        save("plugins/package/__init__.py", "")
        visit(int)
        visit(lambda: os.environ.update(JOB_TOKEN="a secret"))
        visit(int, lambda: gpupool.shared(maxtasksperchild=5))
        visit(lambda: os.chdir("plugins"))
        visit(lambda: sys.path.append("plugins"))
        """
    causes = [
        "in the variable JOB_TOKEN[.] [^']*GPUPOOL_IGNORE[.]$",
        "in the option maxtasksperchild[.] .*same options",
        "in the current directory[.] .*before the first load",
        "in sys.path's .*/plugins[.] .*before its first load",
    ]
    assert [line.split()[-1] for line in run(source, *causes)] == list("01234")


def test_a_variable_that_one_process_sets_later_reaches_only_its_own_loads_and_calls(run):
    source = """
        mine = load(lambda: os.getenv)
        def child():
            os.environ["MODE"] = "child"
            return load(lambda: os.getenv)("MODE"), gpupool.shared().apply(os.getenv, ["MODE"]), mine("MODE")
        visit(child)
        print(mine("MODE"), gpupool.shared().apply(os.getenv, ["MODE"]), flush=True)
        visit(lambda: load(lambda: [os.getenv("MODE")]).copy())
        """
    assert run(source, "variable MODE") == ["('child', 'child', None) 0", "None None", "[None] 1"]


def test_loads_with_and_without_a_later_variable_come_back_to_one_pool_in_any_order(run):
    source = """
        first = load(lambda: os.getenv)
        os.environ["MODE"] = "set"
        second = load(lambda: os.getenv)
        connection = gpupool.shared()._link.connection()
        os.kill(gpupool.shared().stats().coordinator_pid, 9)
        while connection.is_usable():
            os.sched_yield()
        print(second("MODE"), first("MODE"), len(gpupool.shared().stats().workers))
        """
    assert run(source) == ["set None 1"]


def test_temporary_files_logs_databases_inputs_and_a_chown_start_no_pool(run, servers):
    (servers.folder / "model.onnx").write_bytes(models.add(1))
    source = """
        import tempfile
        os.mkdir("unpacked"), os.mkdir("beside")
        for name in ("weights.txt", "app.log", "index", "state", "input.wav", "upload.pt"):
            save(name, "1")
        audit, database = open("audit.jsonl", "a", buffering=1), sqlite3.connect("cache", isolation_level=None)
        database.execute("create table seen (n)")
        def serve():
            held.append(gpupool.InferenceSession("model.onnx"))
            load("library:Logs", "app.log")
            load("library:Stores", "cache", "index").put()
            gpupool.broadcast(load("library:Saves").save)
            for name in ("input.wav", "upload.pt"):
                gpupool.shared().apply(lambda *given: open(given[0][0]).read(), [[name]])
            with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
                shutil.copy("model.onnx", file.name)
                held.append(gpupool.InferenceSession(file.name))
            os.remove("upload.pt")
            return load("library:Unpacks").value
        visit(serve)
        print("a request", file=audit)
        database.execute("insert into seen values (2)")
        shutil.rmtree("unpacked")
        for name in ("app.log", "input.wav", "beside/access.log", "beside/cache-wal"):
            save(name, "changed")
        for name in ("model.onnx", "weights.txt", "library.py"):
            os.chown(name, -1, os.getgid()), os.chmod(name, 0o664)
        visit(lambda: load("library:Unpacks").value)
        """
    assert run(source) == ["11 0", "11 0"]


@pytest.mark.parametrize("way", ["literal", "mapped", "late", "crowded", "given"])
def test_a_process_that_starts_after_a_change_gets_the_new_weights(run, way):
    name = "weights.npy" if way == "given" else f"{way}.idx"
    source = f"""
        os.mkdir("inputs")
        for number in range(1100):
            save(f"inputs/{{number}}.idx", "")
        for version in "12":
            save("next", version), os.replace("next", {name!r})
            visit(lambda: load("library:Reads", {way!r})({name if way == "given" else None!r}))
        """
    assert run(source, f"{name} has changed") == ["1 0", "2 1"]


def test_weights_of_the_same_size_and_time_are_told_apart_and_so_is_a_replaced_database(run):
    source = """
        def read(path):
            return [open("weights.pt").read(), sqlite3.connect(path).execute("pragma user_version").fetchone()[0]]
        def save_database(version):
            sqlite3.connect("next").execute(f"pragma user_version = {version}").connection.close()
            os.replace("next", "settings")
        save_database(1)
        for weights, settings in (("a", None), ("b", None), (None, 2)):
            if weights:
                save("weights.pt", weights), os.utime("weights.pt", (0, 0))
            if settings:
                save_database(settings)
            visit(lambda: load(read, "settings").copy())
        """
    lines = run(source, "weights.pt has changed", "settings has changed")
    assert lines == ["['a', 1] 0", "['b', 1] 1", "['b', 2] 2"]


@pytest.mark.parametrize("name", ["config.json", "mean.npy", "pytorch_model.bin"])
def test_settings_and_arrays_of_the_same_size_and_time_are_told_apart(run, name):
    source = f"""
        for text in "ab":
            save({name!r}, text), os.utime({name!r}, (0, 0))
            visit(lambda: load(lambda: [open({name!r}).read()]).copy()[0])
        """
    assert run(source, f"{name} has changed") == ["a 0", "b 1"]


def test_a_file_that_is_changed_in_place_by_factories_or_calls_starts_no_pool(run):
    source = """
        def count(name):
            with open(name, "r+") as file:
                return file.write(file.read())
        save("loads", "1"), save("calls", "1")
        for _ in range(2):
            visit(lambda: (load(lambda: [count("lo" + "ads")]).copy(), gpupool.shared().apply(lambda: count("calls"))))
        """
    assert run(source) == ["([1], 1) 0", "([1], 2) 0"]


def test_a_worker_keeps_its_lock_on_a_database_that_is_named_like_weights(run):
    source = """
        def lock(path):
            database = sqlite3.connect(path, isolation_level=None, timeout=0)
            database.execute("begin exclusive")
            return database
        sqlite3.connect("user_data").execute("create table seen (n)")
        load(lock, "user_data"), load(list, "user_data")
        visit(lambda: lock("user_data"))
        """
    assert run(source) == ["OperationalError('database is locked') 0"]


def test_a_factory_that_builds_another_resident_keeps_its_own_mapped_weights(run, servers):
    servers.scripts.write("inner.py", "import gpupool\nwords = gpupool.preload(list, 'ab')")
    source = """
        def build():
            import library
            weights = library.mapped("".join(["weights", ".idx"]))
            import inner
            return [weights, *inner.words.copy()]
        for version in "12":
            save("next", version), os.replace("next", "weights.idx")
            visit(lambda: "".join(load(build).copy()))
        """
    assert run(source, "weights.idx has changed") == ["1ab 0", "2ab 1"]


def test_a_changed_file_that_was_broadcast_reaches_a_later_process_in_the_same_pool(run):
    source = """
        import logging
        logging.disable()
        class Model:
            def use(self, path): self.weights = open(path).read()
        def start(is_first):
            model = load(Model)
            if is_first:
                gpupool.broadcast(model.use, "latest.txt")
            return model.weights
        for version in ("1", "22"):
            save("latest.txt", version)
            visit(lambda: start(version == "1"))
        """
    assert run(source) == ["1 0", "22 0"]


def test_a_commit_on_the_hub_costs_a_second_copy_only_if_it_changes_the_model(run, publish, tmp_path):  # noqa: F811
    third = "c" * 40
    publish(third, first=8)
    publish(NEW, first=7)
    publish(OLD, first=7)
    source = f"""
        def read(name):
            from huggingface_hub import hf_hub_download
            return [len(open(hf_hub_download("owner/model", name), "rb").read())]
        def start():
            held.append(session := gpupool.InferenceSession("hf://owner/model/onnx/model.onnx"))
            load(read, "onnx/model.onnx_data")
            return int(session.run(None, dict(x=[0]))[0][0]), len(gpupool.shared().stats().residents)
        for commit in {[OLD, NEW, third]}:
            save("hub/models--owner--model/refs/main", commit)
            visit(start)
        """
    lines = run(source, "refs/main has changed", HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_OFFLINE="1")
    assert lines == ["(7, 2) 0", "(7, 2) 0", "(8, 2) 1"]


@pytest.mark.parametrize("what", ["", "model"], ids=["the pool", "one resident"])
def test_a_reload_reaches_every_pool_of_a_name(run, servers, what):
    source = f"""
        named = lambda: gpupool.shared({str(servers.folder)!r})
        def load_model(): return named().load("library:Reads", "literal")
        def restart():
            model = load_model()
            named().reload({what})
            return model()
        save("literal.idx", "old")
        read, write = os.pipe()
        if not (child := os.fork()):
            os.read(read, 1)
            print(restart(), flush=True)
            os._exit(0)
        model = load_model()
        print(model(), flush=True)
        save("literal.idx", "newer")
        os.write(write, b".")
        os.waitpid(child, 0)
        print(model())
        """
    assert run(source, "literal.idx has changed") == ["old", "newer", "newer"]


def test_a_named_pools_workers_can_print_after_its_first_program_has_gone(servers):
    source = f"""
        import subprocess, sys, gpupool
        def speak():
            print("from Python", flush=True)
            return subprocess.run(["echo", "from a child"]).returncode
        pool = gpupool.shared({str(servers.folder)!r}, devices="cpu")
        for _ in sys.stdin:
            print("returned", pool.apply(speak), file=sys.stderr, flush=True)
        """

    def call(program):
        print(file=program.stdin, flush=True)
        return program.stderr.readline()

    options = {"stdin": subprocess.PIPE, "env": {"TEST_SERVER": str(servers.folder)}}
    with servers.scripts.start(source, **options) as first:
        assert call(first) == "returned 0\n"
        assert [first.stdout.readline() for _ in range(2)] == ["from Python\n", "from a child\n"]
        second = servers.scripts.start(source, **options)
        assert call(second) == "returned 0\n"
    with second:
        assert call(second) == "returned 0\n"
    servers.wait_until_nothing_is_left()


def test_code_in_a_shared_pool_can_start_processes_in_every_way(run):
    source = """
        def work(method):
            import multiprocessing
            with multiprocessing.get_context(method).Pool(1) as helpers:
                return helpers.apply(abs, [-1])
        print(gpupool.shared().map(work, ["spawn", "forkserver"]))
        """
    assert run(source) == ["[1, 1]"]
