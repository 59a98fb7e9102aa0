"""Which worker gets the calls of a session that some have freed."""

from contextlib import closing

import pytest

from gpupool.coordinator.core.state import Send
from gpupool.protocol import messages as m
from tests.coordinator.simulation import World

LOAD = 2.0  # seconds


@pytest.fixture
def world():
    with closing(World(2)) as world:
        world.keys = [world.load(world.core.owner)[0] for _ in range(2)]
        world.settle()
        world.first, world.second = world.workers.values()
        yield world


def call(world, key, **more):
    return world.submit(world.core.owner, resident=key, **more)


def sent(worker):
    return [flight.call.resident for flight in worker.record.flights]


def pass_time(world, seconds):
    """The workers do nothing meanwhile, and the core is woken only when it has asked to be."""
    until = world.now + seconds
    while world.wake_at is not None and world.wake_at <= until:
        world.now = world.wake_at
        world.step()
    world.now = until


def test_calls_wait_for_the_worker_that_has_their_session_and_hold_up_no_others(world):
    a, b = world.keys
    world.first.report(m.Freed({a: LOAD}))
    for _ in range(4):
        call(world, a)
    assert (sent(world.first), sent(world.second)) == ([], [a, a])
    call(world, b)
    assert sent(world.first) == [b]
    world.settle(until=world.now)
    assert (len(world.answers), world.first.record.completed) == (5, 1)


@pytest.mark.parametrize("calls", [2, 5], ids=["staged", "queued"])
def test_an_idle_worker_loads_it_once_it_has_stood_by_for_as_long_as_that_takes(world, calls):
    a, _ = world.keys
    world.first.report(m.Freed({a: LOAD}))
    for expected in ([], [a]):  # the two waits add up, and the rest between them does not count
        for _ in range(calls):
            call(world, a)
        pass_time(world, 0.6 * LOAD)
        assert sent(world.first)[:1] == expected
        world.settle(until=world.now)
        pass_time(world, 100)


def test_a_busy_worker_takes_the_calls_that_wait_behind_a_long_one(world):
    a, b = world.keys
    world.first.report(m.Freed({a: LOAD}))
    world.second.report(m.Freed({b: LOAD}))
    for key in (a, a, a, b):
        call(world, key)
    assert sent(world.first) == [b]
    world.now += 5 * LOAD
    world.step()
    assert sent(world.first) == [b, a]


def test_one_worker_loads_a_session_that_none_has_and_the_other_loads_the_next(world):
    a, b = world.keys
    for worker in (world.first, world.second):
        worker.report(m.Freed({a: LOAD, b: LOAD}))
    call(world, a), call(world, a)
    assert (sent(world.first), sent(world.second)) == ([a, a], [])
    world.first.report(m.Freed({a: LOAD, b: LOAD}, is_loading=True))
    world.first.report(m.Freed({b: LOAD}, reloaded=(a, LOAD)))
    world.settle()
    call(world, b)
    assert (sent(world.first), sent(world.second)) == ([], [b])


def test_a_pin_goes_to_a_worker_that_has_its_session(world):
    a, _ = world.keys
    world.first.report(m.Freed({a: LOAD}))
    world.tell(world.core.owner, m.OpenPin(1000))
    call(world, a, pin=1000)
    assert sent(world.second) == [a]


@pytest.mark.parametrize(("rest", "warnings"), [(0.5, 1), (3.0, 0)])
def test_the_log_says_once_that_most_of_the_time_goes_on_reloads(world, rest, warnings):
    a, b = world.keys
    for _ in range(40):
        world.now += rest + LOAD
        world.first.report(m.Freed({b: LOAD}, reloaded=(a, LOAD)))
    events = [each.message.message for each in world.core.outbox if isinstance(each, Send)]
    assert len(events) == warnings and all("has spent 83% of the last 12 s loading" in text for text in events)
