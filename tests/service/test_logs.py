"""Log records and breakpoints in workers."""

import asyncio
import contextvars
import logging
import os
import pty
import re
import select
import sys
import threading

import pytest

import gpupool
from tests.support.processes import Gate, in_pool, notes, wait_until

log = logging.getLogger("shop.model")


class Talkative:
    def __init__(self):
        log.warning("built")

    def talk(self):
        log.debug("at debug")
        log.info("%d at info", 2, extra={"order": 7, "thing": object()})
        try:
            raise KeyError("a \udc80 key")
        except KeyError:
            log.exception("failed")
        log.error("done")
        return log.isEnabledFor(logging.DEBUG)


def flood():
    for number in range(20_000):
        log.info("line %d", number)
    log.error("x" * 10**7)


def records_until(caplog, last):
    wait_until(lambda: any(last in message for message in caplog.messages))
    records = caplog.records[:]
    caplog.clear()
    return records


def test_records_reach_the_callers_handlers_at_its_levels_as_they_change(pool, caplog):
    model = pool.load(Talkative)
    wait_until(lambda: caplog.messages == ["built"] * 2)
    caplog.clear()
    assert not model.talk()
    assert [record.getMessage() for record in records_until(caplog, "done")] == ["failed", "done"]
    with caplog.at_level(logging.DEBUG, "shop"):
        assert model.talk()
        debug, info, failed, _ = records_until(caplog, "done")
    assert (debug.levelname, debug.name, debug.funcName) == ("DEBUG", "shop.model", "talk")
    assert (info.getMessage(), info.order, info.process in [each.pid for each in pool.stats().workers]) == (
        "2 at info",
        7,
        True,
    )
    assert "KeyError: 'a \\udc80 key'" in logging.Formatter().format(failed)
    assert not model.talk()
    records_until(caplog, "done")


request = contextvars.ContextVar("request", default="nobody")


class Chatty:
    def say(self, text):
        log.warning(text)

    async def say_later(self, text):
        await asyncio.to_thread(log.warning, text)

    def say_each(self, texts):
        for text in texts:
            yield log.warning(text)

    def say_on_a_thread(self, text):
        (thread := threading.Thread(target=log.warning, args=[text])).start()
        thread.join()

    @gpupool.batched(max_batch=8)
    def say_together(self, texts):
        return [log.warning(text) for text in texts]


@pytest.fixture
def heard():
    """By message, the request that a handler saw."""
    found = {}
    handler = logging.Handler()
    handler.emit = lambda record: found.update({record.getMessage(): request.get()})
    log.addHandler(handler)
    yield found
    log.removeHandler(handler)


def as_request(name, function, *args):
    return contextvars.Context().run(lambda: request.set(name) and function(*args))


def test_a_record_is_handled_with_the_context_variables_of_its_call(pool, heard):
    model = pool.load(Chatty)

    async def serve(name):
        request.set(name)
        await gpupool.acall(model.say_later, name)

    async def serve_all():
        await asyncio.gather(*(serve(f"task {n}") for n in range(20)))

    asyncio.run(serve_all())
    as_request("call", model.say, "call")
    as_request("function", pool.apply, log.warning, ["function"])
    futures = [as_request(f"future {n}", gpupool.submit, model.say, f"future {n}") for n in range(20)]
    list(as_request("map", gpupool.imap, model.say, iter(["map"] * 50)))
    list(as_request("batches", gpupool.imap, model.say_together, ["batches"] * 50))
    stream = model.say_each(["step 1", "step 2"])
    as_request("step 1", next, stream), as_request("step 2", next, stream)
    [future.result() for future in futures]
    wait_until(lambda: len(heard) == 46)
    assert all(message == name for message, name in heard.items()), heard


def test_a_record_that_no_one_call_made_is_given_to_no_request(heard, tmp_path):
    with gpupool.Pool(1, devices="cpu") as pool:
        model = pool.load(Chatty)
        as_request("someone", model.say_on_a_thread, "thread")
        pool.submit(gate := Gate(tmp_path))
        gate.arrived()
        for name in "ab":
            as_request(name, gpupool.submit, model.say_together, name)
        wait_until(lambda: pool.stats().queued == 2)
        gate.open()
        wait_until(lambda: len(heard) == 3)
    assert heard == dict.fromkeys(["thread", "a", "b"], "nobody")


def test_a_factory_of_records_that_workers_have_too_gives_the_callers_request(scripts):
    shop = """
        import contextvars, logging, gpupool
        request = contextvars.ContextVar("request", default=None)

        def make_record(*args, **kwargs):
            record = logging.LogRecord(*args, **kwargs)
            record.request, record.is_remote = request.get(), gpupool.current_worker() is not None
            return record

        logging.setLogRecordFactory(make_record)

        def work():
            logging.warning("working")
        """
    scripts.write("shop.py", shop)
    definitions = """
        import logging, sys, shop
        logging.basicConfig(stream=sys.stdout, format="%(request)s %(is_remote)s %(message)s")
        shop.request.set("r-7")
        """
    assert in_pool(scripts, definitions, "pool.apply(shop.work); pool.close(); pool.join()") == ["r-7 True working"]


def test_a_flood_is_bounded_and_leaves_room_for_an_error(pool, caplog):
    with caplog.at_level(logging.INFO, "shop"):
        pool.apply(flood)
        *lines, error, notice = records_until(caplog, "a worker dropped")
    dropped = int(re.search(r"[\d,]+", notice.getMessage())[0].replace(",", ""))
    assert 4000 < len(lines) == 20_000 - dropped and len(error.getMessage()) < 20_000


def test_each_process_gets_its_own_calls_records_and_the_oldest_those_of_builds(scripts):
    lines = in_pool(
        scripts,
        """
        import logging, logging.handlers, os, queue, sys
        def listen(name, level):
            logging.basicConfig(stream=sys.stdout, level=level, format=name + " %(message)s", force=True)
        def say(text):
            logging.info("info of " + text)
            logging.warning("warning of " + text)
        class Model:
            def __init__(self):
                say("the build")
            def say(self, text):
                say(text)
        listen("parent", "WARNING")
        logging.root.addHandler(logging.handlers.QueueHandler(written := queue.Queue()))
        """,
        """
        model = pool.load(Model)
        model.say("the parent")
        [written.get() for _ in range(3)]
        if not os.fork():
            listen("child", "INFO")
            model.say("the child")
            sys.exit()
        os.wait()
        """,
        "1, say, ['the initializer']",
    )
    assert lines == [
        "parent warning of the initializer",
        "parent warning of the build",
        "parent warning of the parent",
        "child info of the child",
        "child warning of the child",
    ]


def test_a_workers_own_handlers_still_work_and_nothing_is_written_twice(scripts, tmp_path):
    lines = in_pool(
        scripts,
        """
        import logging, sys
        def configure(level, *files):
            handlers = [logging.StreamHandler(sys.stdout), *map(logging.FileHandler, files)]
            logging.basicConfig(level=level, format="%(message)s", handlers=handlers)
        def say():
            logging.debug("debug")
            logging.info("info")
        configure("DEBUG", "both.log", "caller.log")
        """,
        "pool.apply(say)",
        "1, configure, ['INFO', 'both.log', 'worker.log']",
    )
    assert sorted(lines) == sorted(notes(tmp_path / "both.log")) == notes(tmp_path / "caller.log") == ["debug", "info"]
    assert notes(tmp_path / "worker.log") == ["info"]


def test_breakpoint_opens_pdb_on_the_callers_terminal(scripts):
    near, far = pty.openpty()
    process = scripts.start(
        """
        import gpupool
        def task(secret):
            breakpoint()
            return secret
        with gpupool.Pool(1, devices="cpu") as pool:
            print(pool.apply(task, (6,)), pool.apply(sorted, ("ba",)))
        """,
        stdin=far,
    )
    screen, steps = "", 3 if sys.version_info >= (3, 13) else 2  # from 3.13, pdb stops on the line of `breakpoint()`
    for prompts, command in enumerate(["p secret * 7", *["next"] * steps], 1):
        while screen.count("(Pdb)") < prompts:
            assert select.select([near], [], [], 60)[0], screen
            screen += os.read(near, 4096).decode()
        os.write(near, f"{command}\n".encode())
    assert process.communicate(timeout=60) == ("6 ['a', 'b']\n", "")
    os.close(near), os.close(far)
    assert "42" in screen and "task()" in screen


def test_breakpoint_says_how_to_debug_without_a_terminal(pool):
    with pytest.raises(RuntimeError, match="Run that process from a terminal"):
        pool.apply(lambda: breakpoint())
    with gpupool.Pool(1, devices="cpu", env={"PYTHONBREAKPOINT": "0"}) as quiet:
        assert quiet.apply(lambda: breakpoint()) is None
