"""The order in which waiting calls go, on a pretend clock."""

import sys
from contextlib import closing

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpupool.batching.packing import Cost
from gpupool.protocol import messages as m
from tests.coordinator.simulation import CLOSE, World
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


def test_a_streams_step_passes_the_pinned_calls_of_a_lower_priority():
    with closing(World(1)) as world:
        caller = world.join()
        stream = world.open_stream(caller)
        world.settle()
        for number in range(20):
            world.tell(caller, m.OpenPin(-1 - number % 5))
            world.submit(caller, pin=-1 - number % 5, priority=-50)
        step = world.submit(caller, pin=stream, priority=50, kind=m.CallKind.NEXT)
        world.settle()
        assert world.order.index(step.items[0]) == 2  # after the stream's opening, and the call that was running


def test_a_pin_keeps_its_order_whatever_the_priorities_of_its_calls():
    with closing(World(2)) as world:
        caller = world.join()
        world.tell(caller, m.OpenPin(7))
        items = [world.submit(caller, pin=7, priority=priority).items[0] for priority in (0, -3, 5, 0, 9)]
        world.settle()
        assert world.order == items


def test_a_pinned_call_that_waits_too_long_fails_and_its_pin_goes_on():
    with closing(World(1)) as world:
        caller, (worker,) = world.join(), world.workers.values()
        world.tell(caller, m.OpenPin(7))
        running = world.submit(caller).items[0]
        staged, behind = (world.submit(caller, pin=7, queue_timeout=1.0).items[0] for _ in range(2))
        patient = world.submit(caller, pin=7).items[0]
        worker.advance()
        world.now += 1
        world.settle()
        assert world.answers == {running: running, staged: "overloaded", behind: "overloaded", patient: patient}


def test_a_worker_that_closes_a_stream_is_busy_so_the_next_call_goes_to_another():
    with closing(World(2)) as world:
        caller = world.join()
        stream = world.open_stream(caller)
        world.settle()
        world.tell(caller, m.ClosePin(stream))
        world.submit(caller)
        assert [len(worker.inbox) for worker in world.workers.values()] == [1, 1]


def test_a_stream_is_closed_before_a_later_call_runs():
    with closing(World(1)) as world:
        caller = world.join()
        stream = world.open_stream(caller, priority=-5)
        world.settle()
        world.tell(caller, m.ClosePin(stream))
        later = world.submit(caller, priority=5)
        world.settle()
        assert world.order[1:] == [CLOSE, *later.items]
        assert world.core.calls.meters.completed == 2


def test_max_pending_refuses_new_calls_and_never_a_streams_step():
    with closing(World(1, max_pending=1)) as world:
        caller = world.join()
        stream = world.open_stream(caller)
        world.settle()
        items = [world.submit(caller).items[0] for _ in range(3)]
        (step,) = world.submit(caller, pin=stream, kind=m.CallKind.NEXT).items
        world.settle()
        assert [world.answers[item] for item in (*items, step)] == [*items[:2], "overloaded", step]


def test_pinned_calls_merge_with_those_of_the_other_pins_on_their_worker():
    with closing(World(2)) as world:
        caller, pins = world.join(), range(-8, 0)
        for pin in pins:
            world.tell(caller, m.OpenPin(pin))
            world.submit(caller, pin=pin)
        items = {pin: world.submit_batched(caller, [1, 1, 1], pin=pin) for pin in pins}
        world.settle()
        assert [len(worker.pins) for worker in world.core.workers.values()] == [4, 4]
        assert sum(len(batch) == 4 for batch in world.batches) >= 2
        for pin in pins:
            workers, order = zip(*world.pinned[caller.peer, pin][1:], strict=True)
            assert (len(set(workers)), list(order)) == (1, items[pin])


def test_a_pin_that_keeps_an_old_version_merges_with_no_pin_that_has_the_new():
    with closing(World(1)) as world:
        caller = world.join()
        resident, _ = world.load(caller)
        for pins in ((1, 2), (3, 4)):
            world.settle()
            for pin in pins:
                world.tell(caller, m.OpenPin(pin))
                world.submit(caller, resident=resident, pin=pin)
            if 1 in pins:
                world.settle()
                world.ask(caller, m.Reload, resident)
        world.settle()
        world.submit(caller)
        items = [world.submit_batched(caller, [1], resident=resident, pin=pin)[0] for pin in (1, 3, 2, 4)]
        world.settle()
        assert world.batches[-2:] == [items[::2], items[1::2]]
        for pin in (1, 2, 3, 4):
            world.tell(caller, m.ClosePin(pin))
        world.settle()
        assert (world.order.count(CLOSE), caller.pins) == (2, {})  # freeing an old version is a call


def lines_run_by_the_core(calls, make):
    """Queues that many calls and runs them. Returns how many lines of the core ran for each."""
    lines = 0

    def count(frame, event, _):
        nonlocal lines
        lines += event == "line"
        return count if "/coordinator/core/" in frame.f_code.co_filename else None

    with closing(World(2, max_pending=10**6)) as world:
        caller = world.join()
        resident, _ = world.load(caller)
        world.settle()
        tracer = sys.gettrace()
        sys.settrace(count)
        try:
            for number in range(calls):
                make(world, caller, resident, number)
            world.ask(caller, m.Unload, resident)
            world.settle()
        finally:
            sys.settrace(tracer)
        assert len(world.answers) == calls and not world.requests
    return lines / calls


def with_a_pin_each(world, caller, resident, number):
    world.tell(caller, m.OpenPin(number))
    world.submit(caller, resident=resident, pin=number)


@pytest.mark.parametrize(
    "make",
    [
        lambda world, caller, it, n: world.submit(caller, resident=it, queue_timeout=1000 - n / 7),
        lambda world, caller, it, n: world.submit(caller, resident=it, priority=n % 5, timeout=1 + n),
        lambda world, caller, it, n: world.submit(caller, resident=it, map_id=n),
        lambda world, caller, it, n: world.submit(world.join(), resident=it),
        lambda world, caller, it, n: world.submit_batched(caller, [1 + n % 9], resident=it),
        lambda world, caller, it, n: world.submit_batched(caller, [1], resident=it, timeout=1 + n, max_wait=1),
        with_a_pin_each,
    ],
    ids=["deadlines", "priorities", "maps", "callers", "batches", "held", "pins"],
)
def test_a_call_costs_the_same_in_a_queue_ten_times_as_long(make):
    assert lines_run_by_the_core(600, make) < 1.15 * lines_run_by_the_core(60, make)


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
    cost, rows = Cost(), 64
    for _ in range(40):
        cost.observe(rows * 100, fixed + each * rows)
        rows = cost.short_rows(100, 64)
    assert least <= rows <= most


def test_a_machine_that_turns_slow_does_not_pass_for_waste():
    cost = Cost()
    for rows in (32, 16, 8):
        cost.observe(rows * 100, 0.02 * rows)
    cost.observe(10, 0.007)  # a live call
    for _ in range(40):
        rows = cost.short_rows(100, 32)
        cost.observe(rows * 100, 0.05 * rows)
    assert rows == 1
