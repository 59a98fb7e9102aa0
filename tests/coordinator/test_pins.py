"""Pinned calls and streams in a real pool's queue."""

import os
from contextlib import ExitStack

import pytest

import gpupool
from tests.support.processes import Gate


class Decoder:
    """Keeps each user's steps in the worker."""

    def __init__(self):
        self.steps = {}

    def hold(self, gate):
        gate()

    def pid(self):
        return os.getpid()

    @gpupool.batched(max_batch=8)
    def step(self, items):
        if any(token == "bad" for _, token in items):
            raise ValueError("a bad token")
        for user, token in items:
            self.steps.setdefault(user, []).append(token)
        return [(list(self.steps[user]), len(items)) for user, _ in items]

    def speak(self, gate):
        try:
            yield 1
        finally:
            gate()


def pinned_users(held, model, count):
    users = [held.enter_context(gpupool.pinned(model)) for _ in range(count)]
    return users, [user.pid() for user in users]


def test_the_steps_of_many_pins_merge_on_each_worker_and_keep_their_order(pool, tmp_path):
    gate = Gate(tmp_path)
    with ExitStack() as held:
        users, pids = pinned_users(held, pool.load(Decoder), 8)
        assert sorted(map(pids.count, set(pids))) == [4, 4]
        for pid in set(pids):
            gpupool.submit(users[pids.index(pid)].hold, gate)
        gate.arrived(2)
        steps = [[gpupool.submit(user.step, (name, token)) for token in range(5)] for name, user in enumerate(users)]
        pool.stats()  # by its answer they are all waiting
        gate.open()
        for own in steps:
            assert [future.result()[0] for future in own] == [list(range(count)) for count in range(1, 6)]
        assert max(future.result()[1] for own in steps for future in own) == 4


def test_a_bad_step_fails_alone_and_its_pin_goes_on(tmp_path):
    gate = Gate(tmp_path)
    with gpupool.Pool(1, devices="cpu") as pool, ExitStack() as held:
        model = pool.load(Decoder)
        users, _ = pinned_users(held, model, 4)
        gpupool.submit(model.hold, gate)
        gate.arrived()
        first = [gpupool.submit(user.step, (name, "bad" if name == 2 else 0)) for name, user in enumerate(users)]
        second = [gpupool.submit(user.step, (name, 1)) for name, user in enumerate(users)]
        pool.stats()
        gate.open()
        assert [future.result()[0] for future in second] == [[0, 1], [0, 1], [1], [0, 1]]
        with pytest.raises(ValueError, match="a bad token"):
            first[2].result()


def test_while_one_worker_closes_a_stream_the_other_serves(pool, tmp_path):
    gate, model = Gate(tmp_path), pool.load(Decoder)
    stream = model.speak(gate)
    next(stream)
    stream.close()
    (closing,) = gate.arrived()
    try:
        assert closing not in {gpupool.submit(model.pid).result(30) for _ in range(4)}
    finally:
        gate.open()


def test_a_stream_that_is_closed_just_before_its_pool_ends_still_cleans_up(tmp_path):
    gate = Gate(tmp_path)
    gate.open()
    with gpupool.Pool(1, devices="cpu") as pool:
        stream = pool.load(Decoder).speak(gate)
        next(stream)
        stream.close()
    assert gate.arrived()
