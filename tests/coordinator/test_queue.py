"""The order in which waiting calls go, on a pretend clock."""

from contextlib import closing

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpupool.coordinator.core.batches import Speed
from gpupool.protocol import messages as m
from tests.coordinator.simulation import World
from tests.support.properties import examples


def run_one_dispatch_each(world, seconds):
    for worker in world.workers.values():
        while not any(job.running for job in worker.jobs) and worker.advance():
            pass
    world.now += seconds
    for worker in world.workers.values():
        if worker.jobs:
            worker.advance()
        world.step()


def test_a_single_call_overtakes_the_staged_item_of_a_map():
    with closing(World(1)) as world:
        caller = world.join()
        for _ in range(20):
            world.submit(caller, map_id=1)
        single = world.submit(caller)
        world.settle()
        assert world.order.index(single.items[0]) == 1


def test_a_pinned_call_overtakes_it_too():
    with closing(World(1)) as world:
        caller = world.join()
        for _ in range(20):
            world.submit(caller, map_id=1)
        world.tell(caller, m.OpenPin(7))
        single = world.submit(caller, pin=7)
        world.settle()
        assert world.order.index(single.items[0]) == 1


def test_a_higher_priority_goes_first_and_equals_keep_their_order():
    with closing(World(1)) as world:
        caller = world.join()
        items = [world.submit(caller, priority=priority).items[0] for priority in (0, -3, 0, 5, -3, 5, 0)]
        world.settle()
        assert [items.index(item) for item in world.order] == [0, 3, 5, 2, 6, 1, 4]


def test_residents_take_turns_however_many_callers_each_has():
    with closing(World(1)) as world:
        callers = [world.join() for _ in range(10)]
        popular, other = (world.load(callers[0])[0] for _ in range(2))
        world.settle()
        for caller in callers * 2:
            world.submit(caller, resident=popular)
        request = world.submit(callers[0], resident=other)
        world.settle()
        assert world.order.index(request.items[0]) == 3  # one was running, one staged, and one had its turn


@examples(30)
# Here a caller's call is staged whenever it is its turn, and is then taken back for a higher priority.
@example(seats=1, waiting=[(0, False)] * 2, flood=[(0, False), (1, False)], seconds=3.0)
@given(
    seats=st.integers(1, 3),
    waiting=st.lists(st.tuples(st.integers(-4, 3), st.booleans()), min_size=1, max_size=8),
    flood=st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=6),
    seconds=st.sampled_from([0.02, 3.0]),
)
def test_nothing_starves_under_an_endless_flood(seats, waiting, flood, seconds):
    def submit(caller, priority, is_batched):
        if is_batched:
            return world.submit_batched(caller, [5], priority=priority)[0]
        return world.submit(caller, priority=priority).items[0]

    with closing(World(seats)) as world:
        modest, greedy = world.join(), world.join()
        items = []
        for turn in range(30 * len(waiting)):  # it shares its priority's turns, and five others have theirs
            while len(greedy.calls) < 12 * seats:
                submit(greedy, *flood[len(world.calls) % len(flood)])
            if not turn:
                items = [submit(modest, *each) for each in waiting]
            run_one_dispatch_each(world, seconds)
            if world.answers.keys() >= set(items):
                break
        assert [world.answers.get(item) for item in items] == items


@pytest.mark.parametrize("pins", [2, 3])
@pytest.mark.parametrize("is_batched", [False, True])
def test_pins_that_keep_a_worker_busy_starve_no_other_call(pins, is_batched):
    with closing(World(1)) as world:
        pinned, other = world.join(), world.join()
        for pin in range(pins):
            world.tell(pinned, m.OpenPin(pin))
        for turn in range(8):
            while len(pinned.calls) < pins:
                world.submit(pinned, pin=len(world.calls) % pins)
            if turn == 2:
                (item,) = world.submit_batched(other, [5]) if is_batched else world.submit(other).items
            run_one_dispatch_each(world, 0.01)
        assert world.answers.get(item) == item


def test_bulk_work_keeps_a_fifth_of_a_worker_that_live_calls_could_fill():
    with closing(World(1)) as world:
        caller = world.join()
        bulk = {world.submit(caller, map_id=1).items[0] for _ in range(100)}
        for _ in range(120):
            while sum(call.map is None for call in caller.calls.values()) < 5:
                world.submit(caller)
            run_one_dispatch_each(world, 0.05)
        assert 0.15 < len(bulk.intersection(world.order)) / len(world.order) <= 0.21


def test_a_call_fails_at_its_deadline_whether_it_is_queued_or_staged_but_not_once_it_runs():
    with closing(World(1)) as world:
        caller, (worker,) = world.join(), world.workers.values()
        running, staged, queued = (world.submit(caller, queue_timeout=1.0).items[0] for _ in range(3))
        patient = world.submit(caller, queue_timeout=5.0).items[0]
        worker.advance()
        assert world.wake_at == world.now + 1
        world.now += 1
        world.step()
        assert world.answers == {staged: "overloaded", queued: "overloaded"}
        world.settle()
        assert (world.order, world.wake_at) == ([running, patient], None)


def test_a_crash_while_a_split_call_is_paused_is_blamed_on_the_call_that_ran():
    with closing(World(1)) as world:
        caller, (worker,) = world.join(), world.workers.values()
        resident, _ = world.load(caller, m.Overlap(1, False))
        world.settle()
        (split,) = world.submit_batched(caller, [5], timeout=1.0, resident=resident, rows=9)
        worker.advance(), worker.advance()
        (live,) = world.submit(caller).items
        for _ in range(3):
            worker.advance(choice=-1)
        world.now += 60
        world.step()
        assert (world.order, worker.killed) == ([split, live], False)
        worker.die()
        world.settle()
        assert world.answers == {live: "lost", split: split}


@pytest.mark.parametrize(
    ("fixed", "each", "least", "most"),
    [(0.001, 0.03, 1, 1), (0.001, 1e-3, 4, 10), (0.001, 1e-5, 64, 64), (0.2, 0, 64, 64), (0.04, 0.01, 16, 16)],
)
def test_short_batches_are_as_short_as_is_not_wasteful(fixed, each, least, most):
    speed, rows = Speed(), 64
    for _ in range(40):
        speed.observe(rows * 100, fixed + each * rows)
        rows = speed.most_rows(100, 64)
    assert least <= rows <= most


def test_a_machine_that_turns_slow_does_not_pass_for_waste():
    speed = Speed()
    for rows in (32, 16, 8):
        speed.observe(rows * 100, 0.02 * rows)
    speed.observe(10, 0.007)  # a live call
    for _ in range(40):
        rows = speed.most_rows(100, 32)
        speed.observe(rows * 100, 0.05 * rows)
    assert rows == 1
