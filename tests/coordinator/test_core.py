import math
import random
from contextlib import closing

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from gpupool.batching.packing import Cost
from gpupool.coordinator.core.core import Linger
from gpupool.coordinator.core.state import MOST_UNREAD_LOGS, SERVES_PINS, SERVING
from gpupool.coordinator.core.supervisor import START_ATTEMPTS
from gpupool.protocol import messages as m
from tests.coordinator.simulation import World
from tests.support.properties import examples

picks = st.integers(0, 1000)
urgency = st.fixed_dictionaries(
    {}, optional={"priority": st.integers(-2, 2), "queue_timeout": st.sampled_from([0.2, 2.0])}
)


def pick(options, number):
    options = list(options)
    return options[number % len(options)] if options else None


def could_run(world, worker):
    """The waiting calls that this worker could start, worked out from the calls and not from the queue."""
    flying = {piece.call.pin for flight in worker.flights for piece in flight.pieces}
    for call in world.core.calls.open:
        group = call.queued[0].group if call.queued else None
        if not call.queued or (group and world.now < call.arrived + group.limits.max_wait):
            continue
        if call.pin is None or call.pin.worker is None:
            is_mine = worker.state is SERVING and call.pin is None
        else:
            is_only = [each for each in call.pin.calls if each.queued] == [call]
            is_mine = call.pin.worker is worker and worker.state in SERVES_PINS and call.pin not in flying and is_only
        if is_mine:
            yield call


class OrderlyWorld(World):
    """Checks at each step that no dispatch passes a higher priority, unless it is owed a turn."""

    def step(self):
        workers = list(self.core.workers.values())
        before = {worker: (set(worker.flights), set(could_run(self, worker))) for worker in workers}
        super().step()
        for worker, (flights, calls) in before.items():
            passed = [call.request.priority for call in calls & set(could_run(self, worker))]
            for flight in set(worker.flights) - flights:
                assert flight.is_owed or flight.call.request.priority >= max(passed, default=-m.MOST_PRIORITY)


class AnyOrderOfEvents(RuleBasedStateMachine):
    """Every call ends exactly once, and every slot is freed exactly once. World checks the rest as it goes."""

    world = None

    @initialize(seats=st.integers(1, 3), idle_timeout=st.sampled_from([None, 3.0]))
    def start(self, seats, idle_timeout):
        self.world = OrderlyWorld(seats, idle_timeout=idle_timeout, max_pending=3)
        self.idle_timeout = idle_timeout
        self.callers = [self.world.join(), self.world.join()]
        self.loads, self.broadcasts = {}, {}
        for overlap in (m.Overlap(1, True), m.Overlap(3, False)):
            key, request = self.world.load(self.world.core.owner, overlap)
            self.loads[request] = key
        self.world.settle()
        self.departed, self.pinned_to = set(), {}

    def loaded(self):
        replies = self.world.replies
        return [key for request, key in self.loads.items() if request in replies and not replies[request].failure]

    @rule(
        n=picks, size=st.integers(0, 5), timeout=st.sampled_from([None, 1.0]), retries=st.integers(0, 1), more=urgency
    )
    def submit(self, n, size, timeout, retries, more):
        resident = pick([None, *self.loaded()], n // 2)
        self.world.submit(
            pick(self.callers, n), size or 1, size % 2 if size else None, timeout, retries, resident, **more
        )

    @rule(
        n=picks,
        steps=st.integers(1, 6),
        twist=st.sampled_from([None, None, "lend", "flood", "yield", "retire", "fail"]),
    )
    def work(self, n, steps, twist):
        for _ in range(steps):
            if worker := pick(self.world.workers.values(), n):
                worker.advance(twist, n // 3)
                self.world.step()

    def pin_of(self, caller, n):
        """One of the caller's two newest pins, or a new one, and the resident that it goes to."""
        pins = [key for key, pin in caller.pins.items() if not pin.is_stream and not pin.is_closed]
        pin = pick([*pins[-2:], -len(self.world.calls) - 1], n)
        self.world.tell(caller, m.OpenPin(pin))
        resident = self.pinned_to.setdefault((caller, pin), pick([None, *self.loaded()[:1]], n // 3))
        return {"pin": pin, "resident": resident}

    @rule(n=picks, size=st.integers(1, 3), closes=st.booleans(), more=urgency)
    def submit_pinned(self, n, size, closes, more):
        caller = pick(self.callers, n)
        pinned = self.pin_of(caller, n // 2)
        self.world.submit(caller, size, pinned["pin"] if size > 1 else None, **pinned, **more)
        if closes:
            self.world.tell(caller, m.ClosePin(pinned["pin"]))

    @rule(ns=st.lists(picks, min_size=1, max_size=6), wait=st.booleans(), more=urgency)
    def submit_pinned_and_batched(self, ns, wait, more):
        for n in ns:
            caller = pick(self.callers, n)
            self.world.submit_batched(caller, [1], max_wait=wait * 0.2, **self.pin_of(caller, n // 2), **more)

    @rule(n=picks, more=urgency)
    def open_a_stream(self, n, more):
        self.world.open_stream(pick(self.callers, n), pick(self.loaded(), n // 2), **more)
        self.all_work(3)

    @rule(n=picks, priority=st.integers(-2, 2), closes=st.booleans())
    def read_a_stream(self, n, priority, closes):
        caller = pick(self.callers, n)
        if pin := pick([key for key, pin in caller.pins.items() if pin.is_stream and not pin.is_closed], n // 2):
            resident = self.world.calls[pin][1].target.resident
            self.world.submit(caller, resident=resident, pin=pin, priority=priority, kind=m.CallKind.NEXT)
            if closes:
                self.world.tell(caller, m.ClosePin(pin))

    @rule(
        n=picks,
        lengths=st.lists(st.sampled_from([1, 2, 500]), min_size=1, max_size=6),
        wait=st.booleans(),
        more=urgency,
    )
    def submit_batched(self, n, lengths, wait, more):
        resident = pick([None, *self.loaded()], n // 2)
        self.world.submit_batched(
            pick(self.callers, n), lengths, pick([0, None], n // 5), n % 2 or None, wait * 0.2, resident, **more
        )

    @rule(n=picks, steps=st.integers(0, 6), more=urgency)
    def interrupt_a_split_call(self, n, steps, more):
        caller, resident = pick(self.callers, n), pick(self.loaded(), n // 2)
        self.world.submit_batched(caller, [5], timeout=n % 2 or None, resident=resident, rows=9)
        self.all_work(2)
        self.world.submit(caller, resident=pick([None, resident], n // 4), **more)
        for worker in list(self.world.workers.values()):
            for _ in range(steps):
                if worker.record.peer in self.world.workers:
                    worker.advance(choice=-1)
                    self.world.step()

    @rule(steps=st.integers(1, 3))
    def all_work(self, steps):
        for n in list(range(len(self.world.workers))) * steps:
            self.work(n, 1, None)

    @rule(n=picks)
    def kill(self, n):
        if worker := pick(self.world.workers.values(), n):
            worker.die()

    @rule(seconds=st.sampled_from([0.05, 0.3, 1.5, 4.0, 60.0]))
    def wait(self, seconds):
        self.world.now += seconds
        self.world.step()
        for worker in [worker for worker in self.world.workers.values() if worker.killed]:
            worker.die()

    @rule(n=picks)
    def cancel(self, n):
        caller = pick(self.callers, n)
        self.world.tell(caller, m.Cancel(pick([call for call in caller.calls if call > 0], n // 2) or 0))

    @rule(n=picks, credit=st.sampled_from([-1, 1, m.LOAN_SLICE, math.inf]), in_transit=st.integers(0, 2))
    def grant(self, n, credit, in_transit):
        if found := pick([(caller, key) for caller in self.callers for key in caller.maps], n):
            self.world.grant(*found, credit, in_transit)

    @rule(n=picks)
    def release(self, n):
        if loan := pick(self.world.loans, n):
            self.world.release(*loan)

    @rule(n=picks, kind=st.sampled_from([m.Load, m.Load, m.Unload, m.Reload, None]))
    def change(self, n, kind):
        caller = pick(self.callers, n)
        if kind is m.Load:
            key, request = self.world.load(caller)
            self.loads[request] = key
        elif kind is m.Unload:
            self.world.ask(caller, m.Unload, pick(self.loaded(), n) or 999)
        elif kind is m.Reload:
            self.world.ask(caller, m.Reload)
        else:
            self.world.core.leave(caller, self.world.now)
            self.departed.add(caller.peer)
            self.callers[self.callers.index(caller)] = self.world.join()

    @rule(n=picks, is_broadcast=st.booleans())
    def update(self, n, is_broadcast):
        caller, resident = pick(self.callers, n), pick(self.loaded(), n // 2) or 999
        if is_broadcast:
            recipe = self.world.core.residents.deposit(caller.peer)
            self.broadcasts[self.world.ask(caller, m.Broadcast, resident, "set", recipe)] = resident, recipe
        else:
            self.world.ask(caller, m.Reload, resident)

    @rule(n=picks, victims=st.integers(0, 3), seconds=st.sampled_from([0.0, 0.5, 8.0]), in_updates=st.booleans())
    def spoil_or_mend_a_resident(self, n, victims, seconds, in_updates):
        spoiled = self.world.unchangeable if in_updates else self.world.unbuildable
        spoiled ^= {pick(self.loaded(), n)}
        for worker in list(self.world.workers.values())[:victims]:
            worker.die()
        self.world.settle(until=self.world.now + seconds)

    @invariant()
    def no_worker_serves_with_an_outdated_or_a_failed_broadcast(self):
        self.world.step()
        replies, last = self.world.replies, {}
        for request, (resident, recipe) in self.broadcasts.items():
            if request not in replies:
                last.setdefault(resident, {None}).add(recipe)
            elif not replies[request].failure:
                last[resident] = {recipe}
        for worker in self.world.workers.values():
            for resident in worker.residents if worker.record.state is SERVING else ():
                assert worker.broadcasts.get(resident) in last.get(resident, {None})

    @invariant()
    def no_worker_idles_beside_waiting_work(self):
        self.world.step()
        for worker in self.world.core.workers.values():
            for call in [] if worker.flights else could_run(self.world, worker):
                assert self.is_gathering(), f"{worker} idles beside {call.request}"

    def is_gathering(self):
        batched = any(call.request.key and call.queued for call in self.world.core.calls.open)
        return batched and self.world.wake_at is not None

    def teardown(self):
        if self.world is None:
            return
        with closing(self.world) as world:
            world.settle(until=world.now + 100)
            world.unbuildable = world.unchangeable = set()
            world.settle()
            assert world.core.pool.broken or not world.core.residents.failed()
            for caller in self.callers:
                for pin in list(caller.pins):
                    world.tell(caller, m.ClosePin(pin))
            world.settle()
            if self.idle_timeout and not any(call.pin for call in world.core.calls.open):
                assert not world.workers, "a paused map, or nothing at all, kept the workers awake"
            while paused := world.paused_maps():
                answered = len(world.answers)
                world.grant(*paused[0], credit=0)
                world.settle()
                assert len(world.answers) > answered, "the item that a reader waits for needed credit"
            for caller in self.callers:
                for pin in list(caller.pins):
                    world.tell(caller, m.ClosePin(pin))
            for (peer, _), starts in world.pinned.items():
                assert len({worker for worker, _ in starts}) == 1
                positions = [tuple(map(int, item.split(b"."))) for _, item in starts]
                if peer in world.was_paused:  # a single call passes a map whose reader may be its caller
                    of_map = [each for each in positions if world.calls[each[0]][1].map_id is not None]
                    singles = [each for each in positions if each not in of_map]
                    assert (of_map, singles) == (sorted(of_map), sorted(singles))
                else:
                    assert positions == sorted(positions)
            for loan in list(world.loans):
                world.release(*loan)
            world.settle()
            for caller, request in world.calls.values():
                for item in request.items:
                    assert item in world.answers or caller.peer in self.departed
                    halvings = 3 if request.key else 0  # of a batch of 4, and once more if it was lost as a half
                    assert world.starts[item] <= 1 + request.retries + world.interrupted[item] + halvings
                    if world.answers.get(item) in ("lost", "timeout") and request.pin is None:
                        assert item in world.may_be_blamed, "an item was blamed for a death that it had no part in"
                    if world.answers.get(item) in ("lost", "timeout", "raised") and request.pin is None:
                        assert world.starts[item], "an item was blamed though it never began"
                    if world.answers.get(item) == "overloaded":
                        assert not world.starts[item]
                if request.queue_timeout and request.call in world.claimed:
                    assert world.claimed[request.call] <= world.arrived[request.call] + request.queue_timeout
            for items in world.batches:
                pins = [(world.calls[int(item.split(b".")[0])][0], world.request_of(item).pin) for item in items]
                assert pins[0][1] is None or len(set(pins)) == len(pins), "a batch had two calls of one pin"
            for _, request in world.calls.values():
                if request.target.call_kind is m.CallKind.NEXT:
                    assert world.answers.get(request.items[0]) != "overloaded"
            assert not any(worker.streams for worker in world.workers.values())
            assert not any(caller.pins for caller in self.callers)
            assert set(world.requests.values()) <= self.departed
            assert not world.core.calls.open
            assert not any(worker.slots for worker in world.workers.values())
            assert self.departed <= world.discarded
            assert len(world.workers) <= len(world.core.supervisor.seats)


TestAnyOrderOfEvents = AnyOrderOfEvents.TestCase
TestAnyOrderOfEvents.settings = examples(200, stateful_step_count=60)


def flood(world):
    """Runs all that may run, with results so large that each ends its dispatch."""
    world.step()
    while busy := [worker for worker in world.workers.values() if worker.inbox or worker.jobs]:
        busy[0].advance("flood")
        world.step()


def test_a_closed_pool_does_not_wait_for_the_reader_of_another_callers_map():
    with closing(World(1)) as world:
        other = world.join()
        for _ in range(3):
            world.submit(other, size=3, map_id=1)
        flood(world)
        assert world.core.calls.paused
        world.tell(world.core.owner, m.Close())
        flood(world)
        assert world.core.is_ending


def test_a_map_that_is_out_of_credit_runs_only_what_its_reader_waits_for():
    with closing(World(1)) as world:
        caller = world.join()
        first, second = (world.submit(caller, size=3, map_id=1).items for _ in range(2))
        flood(world)
        late, other = world.submit(caller, map_id=1), world.submit(caller)
        flood(world)
        assert world.order == [first[0], second[0], *other.items]  # the second was staged
        world.grant(caller, 1, credit=0)
        flood(world)
        assert world.order[3:] == [first[1]]
        world.grant(caller, 1, credit=m.LOAN_SLICE, in_transit=1)  # which that reply uses up
        flood(world)
        assert world.order[4:] == [first[2]]
        world.grant(caller, 1, credit=1)
        flood(world)
        assert world.order[5:] == second[1:]
        world.tell(caller, m.CloseMap(1))
        world.settle()
        assert world.answers[late.items[0]] == "cancelled" and not world.core.calls.open


def test_a_chunk_that_crosses_the_closing_of_its_map_is_cancelled():
    with closing(World(1)) as world:
        caller = world.join()
        request = world.submit(caller, size=2, map_id=1)
        world.settle()
        world.tell(caller, m.CloseMap(1))
        world.answers.clear()
        world.tell(caller, request)
        world.settle()
        assert list(world.answers.values()) == ["cancelled"] * 2


def test_callers_take_turns():
    with closing(World(1)) as world:
        greedy, modest = world.join(), world.join()
        for map_id in range(20):
            world.submit(greedy, map_id=map_id)
        request = world.submit(modest, map_id=0)
        world.settle()
        assert world.order.index(request.items[0]) <= 3


def test_the_next_dispatch_is_staged_and_an_idle_worker_takes_it_over():
    with closing(World(2)) as world:
        caller = world.join()
        slow, fast = world.workers.values()
        requests = [world.submit(caller) for _ in range(3)]
        assert [len(worker.inbox) for worker in (slow, fast)] == [2, 1]
        slow.advance()
        while fast.advance():
            world.step()
        assert [request.items[0] in world.answers for request in requests] == [False, True, True]


def test_work_staged_behind_a_slow_call_moves_though_no_worker_is_idle():
    with closing(World(2)) as world:
        caller = world.join()
        slow, fast = world.workers.values()
        requests = [world.submit(caller) for _ in range(40)]
        slow.advance()
        for _ in range(40):
            world.now += 0.005
            fast.advance()
            world.step()
        assert world.core.calls.queue.size
        assert requests[2].items[0] in world.answers


def test_workers_that_die_before_doing_anything_are_not_replaced_for_ever():
    with closing(World(1)) as world:
        request = world.submit(world.join())
        while not world.answers:
            for worker in list(world.workers.values()):
                worker.greeted or worker.advance()
                world.step()
                worker.die()
            world.step()
            world.now = world.wake_at or world.now
            world.step()
        assert world.answers == {request.items[0]: "startup"}
        assert world.spawned == START_ATTEMPTS


def test_a_caller_that_has_left_is_not_told_that_its_calls_were_cancelled():
    with closing(World(1)) as world:
        caller = world.join()
        for _ in range(4):
            world.submit(caller)
        world.core.leave(caller, world.now)
        world.settle()
        assert (world.answers, caller.peer in world.discarded) == ({}, True)


@pytest.mark.parametrize("has_exited", [False, True])
def test_a_call_that_comes_just_as_idle_workers_are_stopped_brings_them_back(has_exited):
    with closing(World(1, idle_timeout=3.0)) as world:
        caller = world.join()
        world.submit(caller)
        while not world.answers:
            next(iter(world.workers.values())).advance()
            world.step()
        (worker,) = world.workers.values()
        world.now = world.wake_at
        world.step()
        assert isinstance(worker.inbox[-1], m.Stop)
        if has_exited:
            worker.die()
        (item,) = world.submit(caller).items
        world.settle()
        assert world.answers[item] == item


def test_a_resident_that_nobody_holds_is_freed_though_other_web_workers_keep_restarting():
    def start_web_worker(token):
        caller = world.core.join(m.Join(0, parent=(1, 1)))
        world.ask(caller, m.Load, world.core.residents.deposit(caller.peer), token, token)
        world.settle(until=world.now + 1)
        return caller

    with closing(World(1, Linger(is_alive=lambda process: True))) as world:
        caller, loaded = start_web_worker("old"), []
        for _ in range(4):
            world.core.leave(caller, world.now)
            world.settle(until=world.now + 11)
            caller = start_web_worker("new")
            loaded.append([resident.name for resident in world.core.residents.all.values()])
        assert loaded == [["old", "new"], ["old", "new"], ["new"], ["new"]]


def test_log_records_for_a_caller_that_has_stopped_reading_are_bounded_and_counted():
    with closing(World(1)) as world:
        caller, (worker,) = world.join(), world.workers.values()
        record = m.Log(caller.peer, {"msg": "x" * 10_000}, None, [], False)
        for _ in range(3000):
            worker.report(record)
        sent = [command.message for command in world.core.outbox]
        assert MOST_UNREAD_LOGS < len(m.pack(sent)) < 1.01 * MOST_UNREAD_LOGS
        world.core.outbox.clear()
        world.tell(caller, next(message for message in sent if isinstance(message, m.Receipt)))
        worker.report(record)
        warning, later = (command.message for command in world.core.outbox)
        assert warning.message.startswith(f"{3000 - sent.count(record):,} log records were dropped") and later is record


def with_one_unclaimed_call(**options):
    """A worker sends no word of a call that is taken back from it, so nothing would wake the core again."""
    world, caller, resident = pipelined()
    world.submit(caller, resident=resident, **options)
    (worker,) = world.workers.values()
    return world, caller, resident, worker


def test_a_broadcast_goes_on_after_it_takes_back_a_workers_only_call():
    world, caller, resident, worker = with_one_unclaimed_call()
    with closing(world):
        world.ask(caller, m.Broadcast, resident, "set", world.core.residents.deposit(caller.peer))
        assert isinstance(worker.inbox[-1], m.Apply)


def test_a_load_goes_on_after_a_workers_only_call_has_waited_too_long():
    world, caller, _, worker = with_one_unclaimed_call(queue_timeout=1.0)
    with closing(world):
        world.load(caller)
        assert isinstance(worker.inbox[-1], m.Run)
        world.now += 1
        world.step()
        assert isinstance(worker.inbox[-1], m.Build)


def batch_sizes(worker):
    return [sum(len(part.items) for part in run.parts) for run in worker.inbox]


def test_a_lone_call_waits_for_nothing_and_light_load_spreads_over_idle_workers():
    with closing(World(3)) as world:
        world.submit_batched(world.join(), [5])
        assert sorted(map(batch_sizes, world.workers.values())) == [[], [], [1]]
        world.settle()
        world.submit_batched(world.join(), [5] * 6)
        assert list(map(batch_sizes, world.workers.values())) == [[2]] * 3


def test_like_lengths_travel_together_and_an_odd_length_does_not_starve():
    with closing(World(1)) as world:
        caller, (worker,) = world.join(), world.workers.values()
        items = world.submit_batched(caller, [10, 900, 5000, 11, 901, 10, 902, 12, 903])
        while items[2] not in world.answers:
            world.submit_batched(caller, [10])
            worker.advance()
            world.step()
        positions = [items.index(item) for item in world.order if item in items]
        assert (positions, len(world.order)) == ([0, 5, 3, 7, 1, 4, 6, 8, 2], 9)


def pipelined(seats=1, runs_at_once=1, is_on_device=True):
    world = World(seats)
    caller = world.join()
    resident, _ = world.load(caller, m.Overlap(runs_at_once, is_on_device))
    world.settle()
    return world, caller, resident


def finishing_one_and_running_the_next(worker):
    for choice in (0, 0, 0, 1, 1):  # claim, begin and end the first; claim and begin the second
        worker.advance(choice=choice)
    assert [(len(job.deferred), bool(job.running)) for job in worker.jobs] == [(1, False), (0, True)]


def test_prepared_work_can_be_cancelled_and_starts_no_timeout():
    world, caller, resident = pipelined()
    with closing(world):
        (worker,) = world.workers.values()
        world.submit(caller, resident=resident)
        prepared = world.submit(caller, timeout=1.0, resident=resident)
        worker.advance(), worker.advance()
        world.now += 60
        world.step()
        world.tell(caller, m.Cancel(prepared.call))
        world.step()
        assert (worker.killed, world.answers) == (False, {prepared.items[0]: "cancelled"})


def test_a_call_that_was_too_late_to_cancel_keeps_its_retry():
    with closing(World(1)) as world:
        caller, (worker,) = world.join(), world.workers.values()
        request = world.submit(caller, retries=1)
        worker.advance(), worker.advance()
        world.ask(caller, lambda number: m.Cancel(request.call, number))
        worker.die()
        world.settle()
        assert world.answers == {request.items[0]: request.items[0]}


def test_a_run_times_out_though_the_last_result_is_not_finished():
    world, caller, resident = pipelined()
    with closing(world):
        (worker,) = world.workers.values()
        (first,), (hung,) = (world.submit(caller, timeout=1.0, resident=resident).items for _ in range(2))
        finishing_one_and_running_the_next(worker)
        world.now += 1.1
        world.settle()
        assert world.answers == {first: first, hung: "timeout"}


def test_a_death_with_two_items_under_way_blames_neither_and_then_each_runs_alone():
    world, caller, resident = pipelined()
    with closing(world):
        (worker,) = world.workers.values()
        (first,), (second,) = (world.submit(caller, resident=resident).items for _ in range(2))
        finishing_one_and_running_the_next(worker)
        worker.die()
        while world.starts[second] < 2:
            world.step()
            if not any(each.advance(choice=-1) for each in list(world.workers.values())):
                world.now = world.wake_at
        next(iter(world.workers.values())).die()
        world.settle()
        assert world.answers == {first: first, second: "lost"}


@pytest.mark.parametrize(("map_id", "sent"), [(None, 4), (1, 2)])
def test_only_single_calls_overlap_their_runs(map_id, sent):
    world, caller, resident = pipelined(runs_at_once=3, is_on_device=False)
    with closing(world):
        for _ in range(9):
            world.submit(caller, map_id=map_id, resident=resident)
        assert [len(worker.inbox) for worker in world.workers.values()] == [sent]


@pytest.mark.parametrize(("fixed", "each", "budget"), [(0.001, 1e-4, 10), (0.005, 1e-6, 5000)])
def test_the_padding_that_is_allowed_follows_what_a_batch_costs(fixed, each, budget):
    cost = Cost()
    for cells in list(range(50, 500, 50)) * 4:
        cost.observe(cells, fixed + cells * each)
    assert cost.padding_budget == pytest.approx(budget)


def test_the_padding_that_is_allowed_holds_steady_on_a_noisy_machine():
    cost, noise, budgets = Cost(), random.Random(3), []
    for _ in range(1000):
        cells = noise.choice([20, 60, 150, 300, 400, 500, 700, 1000])
        pause = 0.03 * (noise.random() < 0.05)
        cost.observe(cells, (0.003 + cells * 1.5e-4) * noise.uniform(0.85, 1.15) + pause)
        budgets.append(cost.padding_budget)
    assert 10 < min(budgets[100:]) <= max(budgets[100:]) < 35


@pytest.mark.parametrize(("batches", "share"), [(200, 0.1), (5, 0.01)])
def test_the_cost_soon_follows_a_model_that_turns_slower(batches, share):
    cost = Cost()
    for number, scale in enumerate([share] * batches + [1] * 60):
        cells = 50 + 50 * (number % 9)
        cost.observe(cells, scale * (0.001 + cells * 1e-4))
    assert cost.predict(250) == pytest.approx(0.026, rel=0.2)


def test_one_batch_that_ends_at_once_does_not_outweigh_the_others():
    cost = Cost()
    for cells in list(range(50, 500, 50)) * 8:
        cost.observe(cells, 0.001 + cells * 1e-4)
    cost.observe(250, 0)
    assert cost.predict(250) == pytest.approx(0.026, rel=0.05)
