"""Callers and workers made of plain objects, around the real core and real journals, on a pretend clock."""

import math
import os
from collections import Counter, defaultdict, deque
from types import SimpleNamespace
from unittest import mock

import msgspec

from gpupool.coordinator.core.core import Core
from gpupool.coordinator.core.state import Discard, Kill, Send, Spawn
from gpupool.protocol import journal
from gpupool.protocol import messages as m

CLOSE = b"close"  # stands for the closing of a stream, in `World.order`


def limits(**changes):
    defaults = dict.fromkeys(m.Limits.__struct_fields__) | {"startup_timeout": 50.0, "max_pending": 1000}
    return m.Limits(**defaults | changes)


class Job:
    def __init__(self, run, page):
        self.run, self.page = run, page
        items = [(part.segment, item) for part in run.parts for item in part.items]
        self.steps = deque([items] if run.is_batch else [[item] for item in items])
        self.running = None
        self.is_paused = False
        self.deferred = deque()
        self.report = m.Finished(run.ticket)


class PretendWorker:
    """Like a real one, it holds dispatches that it has not claimed, finishes late, and may overlap runs."""

    def __init__(self, world, record):
        self.world, self.record = world, record
        self.fds = journal.create_journal()
        record.pages[:] = self.pages = journal.open_journal(self.fds)
        self.inbox = deque()
        self.greeted = self.killed = self.retiring = False
        self.jobs = []  # the dispatches that it has claimed, oldest first
        self.slots = set()
        self.released = set()
        self.residents = set()
        self.candidates = set()
        self.broadcasts = {}  # by resident: the recipe of the last one
        self.streams = set()  # by caller and pin: the open ones, and the pins that keep an old version

    def report(self, message):
        self.world.core.from_worker(self.record, message, self.world.now)

    def advance(self, twist=None, choice=0):
        """One small step, so that anything can happen between any two. Returns whether there was one."""
        if self.killed:
            self.die()
        elif not self.greeted:
            self.greeted = True
            self.report(m.Hello())
        elif moves := list(self._moves()):
            move, subject = moves[choice % len(moves)]
            move(subject, twist)
        else:
            return False
        return True

    def _moves(self):
        paused = [job for job in self.jobs if job.is_paused]
        jobs = [job for job in self.jobs if not job.is_paused]
        running = [job.run.runs_at_once for job in jobs if job.running]
        if paused and not jobs:
            yield self._resume, paused[-1]
        for job in jobs:
            if job.deferred:
                yield self._finish, job
            if job.running:
                yield self._end_run, job
                if job.run.gives_way and jobs == [job] and self._is_outranked(job):
                    yield self._pause, job
            elif job.steps:
                yield self._begin, job
        if self.inbox and not any(job.steps for job in jobs) and all(map(self._is_outranked, paused)):
            at_once = [getattr(self.inbox[0], "runs_at_once", 0), *(job.run.runs_at_once for job in jobs)]
            if not jobs or (not paused and len(running) < min(at_once)):
                yield self._obey, None

    def _is_outranked(self, job):
        return any(isinstance(message, m.Run) and message.rank > job.run.rank for message in self.inbox)

    def _pause(self, job, _):
        job.is_paused = True
        job.page.pause()

    def _resume(self, job, _):
        job.is_paused = False
        job.page.begin(journal.Phase.RUNNING)

    def die(self):
        self.world.interrupted.update(item for job in self.jobs if job.is_paused for _, item in job.running)
        jobs = [job for job in self.jobs if not job.is_paused]
        under_way = [step for job in jobs for step in (job.running, *(each for each, _ in job.deferred)) if step]
        self.world.interrupted.update(item for step in under_way for _, item in step if len(under_way) > 1)
        self.world.may_be_blamed.update(item for step in under_way for _, item in step)
        del self.world.workers[self.record.peer]
        self.world.core.worker_gone(self.record, "died", self.world.now)
        self.close()

    def close(self):
        for page in self.pages:
            page.close()
        for fd in self.fds:
            os.close(fd)

    def _obey(self, _, twist):
        message = self.inbox.popleft()
        for loan in getattr(message, "released", getattr(message, "loans", ())):
            assert loan not in self.world.unread_loans(), "a slot was freed under its reader"
            assert loan not in self.released
            self.released.add(loan)
            self.slots.discard(loan)
        if isinstance(message, m.Run) and message.target.call_kind is m.CallKind.CLOSE:
            self._close_stream(message)
        elif isinstance(message, m.Run) and self._takes(message) and self.pages[message.page].claim(message.ticket):
            assert message.target.resident in (None, *self.residents)
            self.jobs.append(Job(message, self.pages[message.page]))
            for part in message.parts:
                for item in part.items:
                    self.world.claimed.setdefault(int(item.split(b".")[0]), self.world.now)
        elif isinstance(message, m.Build) and (twist == "fail" or message.resident in self.world.unbuildable):
            self.report(m.ChoreDone(failure=m.Failure("startup", "no")))
        elif isinstance(message, m.Build):
            assert message.resident not in self.world.discarded
            self.residents.add(message.resident)
            self.report(m.ChoreDone(b"built", overlaps=self.world.overlaps.get(message.resident, {})))
        elif isinstance(message, m.Apply | m.Rebuild | m.Switch):
            self._update(message, fails=twist == "fail" or message.resident in self.world.unchangeable)
        elif isinstance(message, m.Drop):
            self.residents.remove(message.resident)
            self.broadcasts.pop(message.resident, None)
            self.report(m.ChoreDone())
        elif isinstance(message, m.Stop):
            self.die()

    def _close_stream(self, run):
        if (page := self.pages[run.page]).claim(run.ticket):
            self.streams.remove((run.parts[0].segment, run.pin))
            self.world.order.append(CLOSE)
            page.begin(journal.Phase.RUNNING)
            page.record(m.pack(None), 0)
            self.report(m.Finished(run.ticket))

    def _update(self, order, fails):
        assert order.resident in self.residents
        if isinstance(order, m.Switch):
            self.candidates.remove(order.resident)
            self.streams |= set(order.pins if order.to_candidate else ())
        elif fails:
            if is_half_done := isinstance(order, m.Apply) and order.recipe % 2 == 1:
                self.broadcasts[order.resident] = order.recipe
            self.report(m.ChoreDone(failure=m.Failure("raised", "no"), is_half_done=is_half_done))
            return
        elif isinstance(order, m.Rebuild):
            assert order.resident not in self.candidates
            self.candidates.add(order.resident)
        else:
            self.broadcasts[order.resident] = order.recipe
        self.report(m.ChoreDone(b"built", overlaps=self.world.overlaps.get(order.resident, {})))

    def _takes(self, run):
        return self.retiring != "fail" and (not self.retiring or run.pin is not None)

    def _begin(self, job, _):
        if not job.page.begin(journal.Phase.RUNNING):
            job.steps.clear()
            self._report_if_finished(job)
            return
        job.running = job.steps.popleft()
        self._read(job.running)
        for segment, item in job.running:
            self.world.starts[item] += 1
            self.world.order.append(item)
            if (pin := self.world.request_of(item).pin) is not None:
                self.world.pinned.setdefault((segment, pin), []).append((self.record.peer, item))
        self.world.batches.append([item for _, item in job.running])

    def _end_run(self, job, twist):
        step, job.running = job.running, None
        self._read(step)
        self.retiring = twist if twist in ("fail", "retire") and self.retiring != "fail" else self.retiring
        if self.retiring or twist in ("yield", "flood"):
            job.steps.clear()
        job.deferred.append((step, twist))
        if job.run.runs_at_once:
            job.page.defer()
        else:
            self._finish(job, None)

    def _finish(self, job, _):
        step, twist = job.deferred.popleft()
        self._read(step)
        if twist == "fail":
            job.report.device_error = m.Failure("raised", "the device broke")
        elif twist == "yield" and job.run.is_batch:
            job.report.batch_raised = "an error"
        else:
            items = [item for _, item in step]
            job.page.record(
                m.pack(items if len(items) > 1 else items[0]),
                lends := {"lend": 1, "flood": m.LOAN_SLICE + 1}.get(twist, 0),
            )
            self.slots |= {job.run.ticket} if lends else set()
            if job.run.call in self.world.generators:
                job.report.opened_stream = True
                self.streams.add((step[0][0], job.run.call))
        self._report_if_finished(job)

    def _report_if_finished(self, job):
        if not (job.steps or job.running or job.deferred):
            self.jobs.remove(job)
            job.report.retire = "spent" if self.retiring else None
            self.report(job.report)

    def _read(self, step):
        for segment, item in step:
            assert segment not in self.world.discarded, "a caller's segment was dropped under its reader"
            assert item not in self.world.answers, "a call was answered while a worker could still read it"


class World:
    def __init__(self, seats, linger=None, **changes):
        self.now = 1.0
        self._clock = mock.patch.object(journal, "time", SimpleNamespace(monotonic=lambda: self.now))
        self._clock.start()
        self.core = Core(["cpu"] * seats, limits(**changes), has_initializer=False, linger=linger)
        self.join()  # the owner
        self.workers = {}
        self.calls = {}
        self.starts = Counter()
        self.order = []
        self.batches = []  # the items of each run
        self.generators = set()  # the calls that open a stream
        self.claimed = {}  # by call: when a worker first took it
        self.arrived = {}
        self.overlaps = {}  # by resident
        self.unbuildable, self.unchangeable = set(), set()  # residents whose factories or updates always fail
        self.interrupted = Counter()  # items that were under way beside others when their worker died
        self.may_be_blamed = set()
        self.pinned = {}  # the workers and items that each pin has had
        self.answers = {}  # by item: the item itself, or the kind of failure
        self.requests = {}  # by number: the peer that asked, until it is answered
        self.replies = {}
        self.loans = {}  # the segments of those that are unread, by caller and loan
        self.map_items = defaultdict(list)  # by caller and map, in order
        self.was_paused = set()  # the callers that have ever had a map paused
        self.discarded = set()
        self.spawned = 0
        self.wake_at = None
        self._ids = iter(range(1, 10**9))
        self.settle()

    def close(self):
        self._clock.stop()
        for worker in self.workers.values():
            worker.close()

    def join(self):
        return self.core.join(m.Join(0))

    def tell(self, caller, message):
        self.core.from_caller(caller, message, self.now)
        self._note_pauses()

    def _note_pauses(self):
        self.was_paused.update(call.caller.peer for its_map in self.core.calls.paused for call in its_map.calls)

    def unread_loans(self):
        return {loan: segment for (peer, loan), segment in self.loans.items() if peer in self.core.callers}

    def submit(self, caller, size=1, map_id=None, timeout=None, retries=0, resident=None, **more):
        request = self._tell_call(caller, size, map_id, timeout, retries, resident, **more)
        self.step()
        return request

    def open_stream(self, caller, resident=None, **more):
        """Makes a call that returns a generator. Returns the stream's pin."""
        pin = self._tell_call(caller, 1, None, None, 0, resident, **more).call
        self.generators.add(pin)
        self.step()
        return pin

    def request_of(self, item):
        return self.calls[int(item.split(b".")[0])][1]

    def submit_batched(self, caller, lengths, map_id=None, timeout=None, max_wait=0, resident=None, rows=1, **more):
        """Calls that arrive in one message. Returns their items."""
        more["batching"] = m.BatchLimits(4, max_wait)
        requests = [
            self._tell_call(caller, 1, map_id, timeout, 0, resident, key=m.BatchKey(0, rows, length), **more)
            for length in lengths
        ]
        self.step()
        return [request.items[0] for request in requests]

    def load(self, caller, overlap=None):
        """Returns the resident's key and the request's number."""
        key = self.core.residents.deposit(caller.peer)
        self.overlaps[key] = {"": overlap} if overlap else {}
        return key, self.ask(caller, m.Load, key, "it")

    def _tell_call(self, caller, size, map_id, timeout, retries, resident, **more):
        call = next(self._ids)
        items = [b"%d.%d" % (call, position) for position in range(size)]
        target = m.Target(more.pop("kind", m.CallKind.ONE), resident)
        more.setdefault("priority", 0 if map_id is None else m.MAP_PRIORITY)
        request = m.Submit(call, target, items, [], timeout, retries, map_id, divisible=True, **more)
        if map_id is not None:
            request.first = len(self.map_items[caller, map_id])
            self.map_items[caller, map_id] += items
            self.tell(caller, m.OpenMap(map_id, m.LOAN_SLICE))
        self.calls[call], self.arrived[call] = (caller, request), self.now
        self.tell(caller, request)
        return request

    def ask(self, caller, kind, *args):
        request = next(self._ids)
        self.requests[request] = caller.peer
        self.tell(caller, kind(request, *args))
        self.step()
        return request

    def release(self, peer, loan):
        del self.loans[peer, loan]
        if peer in self.core.callers:
            self.tell(self.core.callers[peer], m.Release([loan]))

    def grant(self, caller, map_id, credit, in_transit=0):
        """Renews a map's credit, for a reader that has taken all that it could, but for the last outcomes to arrive."""
        is_answered = [item in self.answers for item in self.map_items[caller, map_id]]
        self.tell(caller, m.Credit(map_id, credit, sum(is_answered) - in_transit, [*is_answered, False].index(False)))

    def paused_maps(self):
        callers = self.core.callers.values()
        return [(c, key) for c in callers for key, its_map in c.maps.items() if any(x.aside for x in its_map.calls)]

    def step(self):
        self._note_pauses()
        for _ in range(10):
            self.wake_at = self.core.step(self.now)
            for command in self.core.outbox:
                self._execute(command)
            self.core.outbox.clear()
            if self.wake_at is None or self.wake_at > self.now:
                return
        raise AssertionError("the core keeps asking to be woken at once")

    def settle(self, until=math.inf):
        """Lets everything finish. Time passes only as far as the core has asked to be woken, and `until` at most."""
        for _ in range(10_000):
            self.step()
            if any(worker.advance() for worker in list(self.workers.values())):
                continue
            if self.wake_at is None or self.wake_at > until:
                return
            self.now = self.wake_at
        raise AssertionError("the pool never came to rest")

    def _execute(self, command):
        match command:
            case Spawn(record):
                self.spawned += 1
                self.workers[record.peer] = PretendWorker(self, record)
            case Kill(record) if record.peer in self.workers:
                self.workers[record.peer].killed = True
            case Discard(key):
                assert key not in self.discarded
                assert key not in self.unread_loans().values(), "a segment was dropped before it was read"
                self.discarded.add(key)
            case Send(peer, message) if peer in self.workers:
                self.workers[peer].inbox.append(message)
            case Send(peer, m.Answer() as answer):
                del self.requests[answer.request]
                self.replies[answer.request] = answer
            case Send(peer, m.Reply() | m.BatchReply() as reply):
                outcomes = msgspec.msgpack.decode(reply.outcomes)
                if isinstance(reply, m.Reply):
                    self._answer(reply.call, reply.first, outcomes)
                else:
                    for call, place in zip(reply.calls, reply.places, strict=True):
                        self._answer(call, self.calls[call][1].first, [outcomes[0][place]])
                if reply.loan is not None:
                    self.loans[peer, reply.loan] = reply.segment
            case Send(peer, m.Failed() as failed):
                self._answer(failed.call, failed.first, [failed.failure.kind] * failed.count)

    def _answer(self, call, first, outcomes):
        request = self.calls[call][1]
        items = request.items[first - request.first :][: len(outcomes)]
        for item, outcome in zip(items, outcomes, strict=True):
            assert item not in self.answers, "an item was answered twice"
            assert outcome == item or isinstance(outcome, str), "an item got another's result"
            self.answers[item] = outcome
