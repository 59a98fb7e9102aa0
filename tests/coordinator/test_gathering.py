"""Batches that wait for their callers, on a pretend clock. A full batch has four rows."""

import heapq
import random
import statistics
from contextlib import closing

import pytest

from gpupool.protocol import messages as m
from tests.coordinator.simulation import World

FLAT = 0.010  # seconds
ON_DEVICE = m.Overlap(1, True)


class Traffic:
    """Runs calls through workers whose batch takes `fixed + each * rows` seconds."""

    def __init__(self, world, fixed=FLAT, each=0.0, overlap=None):
        self.world, self.fixed, self.each = world, fixed, each
        self.caller = world.join()
        self.resident, _ = world.load(self.caller, overlap)
        world.settle()
        self.sizes = []  # of each batch
        self.latencies = []
        self.idle_with_work = 0.0  # seconds
        self._sent = {}  # by item: when
        self._ends = {}  # by busy worker: when its batch ends

    def run(self, arrivals, calls, pause=None, pins=(), **options):
        """Calls arrive at these offsets. With a `pause()`, each caller comes back that long after its answer."""
        world, pins = self.world, iter(pins)
        due, goal = sorted(world.now + offset for offset in arrivals), len(self.latencies) + calls
        while len(self.latencies) < goal:
            then = min([*due[:1], *self._ends.values(), world.wake_at or float("inf")])
            if self._sent and not self._ends:
                self.idle_with_work += then - world.now
            world.now = then
            while due and due[0] <= world.now:
                heapq.heappop(due)
                options["pin"] = next(pins, None)
                self._sent[world.submit_batched(self.caller, [1], resident=self.resident, **options)[0]] = world.now
            self._work()
            for item in self._sent.keys() & world.answers.keys():
                assert world.answers[item] == item
                self.latencies.append(world.now - self._sent.pop(item))
                if pause is not None:
                    heapq.heappush(due, world.now + pause())

    def _work(self):
        for worker in self.world.workers.values():
            if self._ends.get(worker, float("inf")) <= self.world.now:
                del self._ends[worker]
                job = worker.jobs[0]
                while job in worker.jobs:
                    worker.advance()
        self.world.step()
        for worker in self.world.workers.values():
            while not any(job.running for job in worker.jobs) and worker.advance():
                pass
            if worker.jobs and worker not in self._ends:
                self.sizes.append(len(worker.jobs[0].running))
                self._ends[worker] = self.world.now + self.fixed + self.each * self.sizes[-1]


def soon(seed=0, longest=0.002):
    draw = random.Random(seed)
    return lambda: draw.uniform(longest / 10, longest)


@pytest.mark.parametrize("overlap", [None, ON_DEVICE], ids=["method", "session"])
@pytest.mark.parametrize(("callers", "size"), [(2, 2), (3, 3), (4, 4), (6, 4)])
def test_callers_that_loop_come_to_share_each_batch(callers, size, overlap):
    with closing(World(1)) as world:
        traffic = Traffic(world, overlap=overlap)
        traffic.run([0.003 * n for n in range(callers)], 40 * callers, soon())
        assert set(traffic.sizes[-15:]) == {size}


def test_two_workers_answer_each_looping_caller_within_one_batch_and_its_window():
    with closing(World(2)) as world:
        traffic = Traffic(world)
        traffic.run([0.003 * n for n in range(6)], 600, soon())
        assert statistics.mean(traffic.latencies[-200:]) < 1.2 * FLAT


@pytest.mark.parametrize("seats", [1, 3])
def test_a_caller_never_waits_if_each_has_a_worker(seats):
    with closing(World(seats)) as world:
        traffic = Traffic(world)
        traffic.run([0] * seats, 60, soon())
        assert traffic.latencies == pytest.approx([FLAT] * 60)


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_batch_waits_for_a_pin_that_was_just_answered_unless_it_has_been_closed(is_closed):
    with closing(World(1)) as world:
        traffic = Traffic(world)

        def step(pins):
            traffic.run([0.0005 + 0.0001 * n for n in range(len(pins))], len(pins), pins=pins)

        for pin in range(3):
            world.tell(traffic.caller, m.OpenPin(1000 + pin))
        for _ in range(30):
            step([1000, 1001, 1002])
        if is_closed:
            world.tell(traffic.caller, m.ClosePin(1002))
        step([1000, 1001])
        assert traffic.sizes[-2:] == [3, 2]
        assert (max(traffic.latencies[-2:]) < 1.1 * FLAT) == is_closed


def run_bursts(traffic, sizes):
    """One caller sends some calls close together, and waits for them all. Returns the time of each burst."""
    times = []
    for size in sizes:
        started = traffic.world.now
        traffic.run([0.0005 + 0.0001 * n for n in range(size)], size)
        times.append(traffic.world.now - started)
    return times


def test_a_caller_that_sends_bursts_gets_each_into_one_batch():
    with closing(World(1)) as world:
        assert max(run_bursts(Traffic(world), [4] * 40)[-10:]) < 1.1 * FLAT


def test_a_caller_whose_bursts_differ_does_not_wait_for_calls_that_never_come():
    with closing(World(1)) as world:
        assert sum(run_bursts(Traffic(world), [4, 1] * 30)[-10:]) / 5 < 3.2 * FLAT


@pytest.mark.parametrize("seats", [1, 3])
@pytest.mark.parametrize("per_batch", [0.5, 1, 2.5])
def test_calls_that_arrive_at_random_hardly_wait(seats, per_batch):
    draw, calls = random.Random(seats), 600
    with closing(World(seats)) as world:
        traffic = Traffic(world)
        traffic.run([draw.uniform(0, calls * FLAT / per_batch / seats) for _ in range(calls)], calls)
        assert traffic.idle_with_work < 0.005 * sum(traffic.latencies)


@pytest.mark.parametrize(("fixed", "each", "longest"), [(0.0002, 0.005, 0.002), (FLAT, 0, 0.05)])
def test_nothing_waits_where_rows_are_dear_or_callers_come_back_late(fixed, each, longest):
    with closing(World(1)) as world:
        traffic = Traffic(world, fixed, each)
        traffic.run([0, 0.001, 0.002], 100, soon(longest=longest))
        traffic.idle_with_work = 0
        traffic.run([0.001], 200, soon(longest=longest))
        assert traffic.idle_with_work == 0


@pytest.mark.parametrize(
    ("options", "waits"), [({}, True), ({"queue_timeout": 0.001}, False), ({"priority": 1}, False)]
)
def test_callers_that_have_left_cost_two_windows_and_never_a_deadline_or_a_higher_priority(options, waits):
    with closing(World(1)) as world:
        traffic = Traffic(world)
        traffic.run([0, 0.003, 0.006], 120, soon())
        traffic.run([0], 3, soon(), **options)
        first, _, third = traffic.latencies[-3:]
        assert (first, third) == pytest.approx((1.5 * FLAT if waits else FLAT, FLAT))


@pytest.mark.parametrize("overlap", [None, ON_DEVICE], ids=["method", "session"])
def test_a_busy_worker_is_sent_only_a_full_batch(overlap):
    with closing(World(1)) as world:
        traffic, (worker,) = Traffic(world, overlap=overlap), world.workers.values()
        held = []
        for length in range(1, 6):
            world.submit_batched(traffic.caller, [length], resident=traffic.resident)
            held.append([len(flight.pieces) for flight in worker.record.flights])
        assert held == [[1]] * 4 + [[1, 4]]
