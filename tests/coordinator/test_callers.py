"""One caller cannot harm another, and other users cannot get in."""

import logging
import os
import pickle
import select
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest
import zmq

import gpupool
from gpupool.client.connection.link import connection_to
from gpupool.protocol import control, zeromq
from gpupool.protocol import messages as m
from tests.support.processes import Gate, descriptors, notes, pool_pids, shared_bytes, wait_until


def test_a_pool_opens_no_network_socket(pool):
    assert [psutil.Process(pid).net_connections("inet") for pid in pool_pids(pool)] == [[]] * 3


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize(("user", "expected"), [(0, ["True", "True"]), (65534, ["False", "False"])])
def test_only_the_pools_own_user_gets_an_answer(pool, scripts, user, expected):
    source = f"""
        import contextlib, os, socket, zmq
        from gpupool.protocol import control
        from gpupool.protocol import zeromq
        from gpupool.protocol import messages as m
        address = {pool._link.address!r}
        lifeline = control.connect(address)
        joined, _ = control.ask(lifeline, m.Join(0))
        os.setuid({user})
        link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        link.connect("\\0" + address)
        try:
            print(bool(control.ask(link, m.Join(0))))
        except ConnectionError:
            print(False)
        dealer = zeromq.connect_dealer(zmq.Context(), address, joined.peer)
        with contextlib.suppress(zmq.Again):  # it has been turned away already
            dealer.send(m.pack({{0: m.Hello()}}), zmq.DONTWAIT)
        print(bool(dealer.poll({30_000 if user == 0 else 1500})))
        """
    assert scripts.run(source) == expected


def submit(**changes):
    fields = {"call": 1, "target": m.Target(m.CallKind.ONE), "items": [b"\xc0"], "preludes": [], "timeout": None}
    return m.pack({1: m.Submit(**{**fields, "retries": 0, **changes})})


BAD_MESSAGES = {
    "noise": b"\xc1 not msgpack",
    "empty": b"",
    "wrong type": submit(call="one"),
    "bad text": m.pack({1: ["Load", 1, 1, "x"]}).replace(b"\xa1x", b"\xa1\xff"),
    "no items": submit(items=[]),
    "unknown map": submit(map_id=5),
    "unknown recipe": m.pack({1: m.Load(1, 999, "x")}),
    "oversized": submit(items=[bytes(m.MAX_MESSAGE)]),
    "bad payload": submit(items=[b"\xc1"], preludes=[b"\x93\x01\x00\xce\xff\xff\xff\xff"]),
    "key without limits": submit(key=m.BatchKey(0, 1, 1)),
    "wild serial number": m.pack({2**60: m.Hello()}),
    "closing": m.pack({1: m.Close()}),
    "unknown things": m.pack({1: m.Release([1, 2, 3])}),
}


@pytest.mark.parametrize("data", BAD_MESSAGES.values(), ids=BAD_MESSAGES)
def test_a_bad_message_harms_no_other_caller(pool, tmp_path, data):
    gate, pids, address = Gate(tmp_path), pool_pids(pool), pool._link.address
    future = pool.submit(gate, "unharmed")
    with control.connect(address) as lifeline, zmq.Context() as context:
        joined, segment = control.ask(lifeline, m.Join(0))
        os.close(segment)
        with zeromq.connect_dealer(context, address, joined.peer) as dealer:
            dealer.send(data)
            with suppress(zmq.Again):  # it has been cut off already
                dealer.send(m.pack({2: m.Ask(7, "stats")}), zmq.DONTWAIT)
            if len(data) <= m.MAX_MESSAGE:  # or else ZeroMQ itself drops the connection, and tells nobody
                wait_until(lambda: dealer.poll(0) or select.select([lifeline], [], [], 0)[0])
        with control.connect(address) as link:
            link.send(data[:1000])
    gate.open()
    assert (future.result(), pool.apply(abs, [-1]), pool_pids(pool)) == ("unharmed", 1, pids)
    assert connection_to(address).failure is None


def test_a_caller_that_dies_in_mid_call_leaves_nothing_and_harms_nobody(scripts):
    gate = Gate(scripts.folder)
    with gpupool.Pool(1, devices="cpu") as pool:
        handle = pool.load(lambda: gate)
        coordinator, worker = pool_pids(pool)
        before = descriptors(coordinator).total()
        program = (
            f"import pickle, gpupool, numpy as np; handle = pickle.loads({pickle.dumps(handle)!r})\n"
            "[future.result() for future in [gpupool.submit(handle, np.ones(10**6)) for _ in range(9)]]"
        )
        caller = scripts.popen([sys.executable, "-c", program])
        gate.arrived()
        mine = pool.submit(np.negative, 1)
        wait_until(lambda: pool.stats().queued == 9)
        caller.kill()
        wait_until(lambda: pool.stats().queued == 1)
        gate.open()
        assert (mine.result(), len(notes(scripts.folder / "gate.arrivals"))) == (-1, 1)
        wait_until(lambda: shared_bytes(pool) < 100_000)
        wait_until(lambda: descriptors(coordinator).total() <= before)  # `before` may count a socket that was closing
        wait_until(lambda: not any("caller" in target for target in descriptors(worker)))


def log_four_megabytes():
    for _ in range(400):
        logging.getLogger("talker").warning("x" * 10_000)


def test_a_caller_that_reads_gets_more_log_records_than_the_pool_would_keep_for_it(caplog):
    with gpupool.Pool(1, devices="cpu", maxtasksperchild=1) as pool:  # each worker may send one such burst
        for _ in range(5):
            pool.apply(log_four_megabytes)
        wait_until(lambda: sum(record.name == "talker" for record in caplog.records) == 2000)
