"""Callers and workers made of plain objects, around the real core and real journals, on a pretend clock."""

import os
from collections import Counter, deque
from types import SimpleNamespace
from unittest import mock

import msgspec

from gpupool.coordinator.core.core import Core
from gpupool.coordinator.core.state import Discard, Kill, Send, Spawn
from gpupool.protocol import journal
from gpupool.protocol import messages as m


def limits(**changes):
    defaults = dict.fromkeys(m.Limits.__struct_fields__) | {"startup_timeout": 50.0, "max_pending": 1000}
    return m.Limits(**defaults | changes)


class PretendWorker:
    def __init__(self, world, record):
        self.world, self.record = world, record
        self.fds = journal.create_journal()
        record.pages[:] = self.pages = journal.open_journal(self.fds)
        self.inbox = deque()
        self.greeted = self.killed = self.retiring = False
        self.run = None
        self.position = 0
        self.in_item = False
        self.slots = set()
        self.released = set()
        self.residents = set()

    def report(self, message):
        self.world.core.from_worker(self.record, message, self.world.now)

    def advance(self, twist=None):
        """One small step, so that anything can happen between any two. Returns whether there was one."""
        if self.killed:
            self.die()
        elif not self.greeted:
            self.greeted = True
            self.report(m.Hello())
        elif self.run is not None:
            self._work(twist)
        elif self.inbox:
            self._obey(self.inbox.popleft(), twist)
        else:
            return False
        return True

    def die(self):
        del self.world.workers[self.record.peer]
        self.world.core.worker_gone(self.record, "died", self.world.now)
        self.close()

    def close(self):
        for page in self.pages:
            page.close()
        for fd in self.fds:
            os.close(fd)

    def _obey(self, message, twist):
        for loan in getattr(message, "released", getattr(message, "loans", ())):
            assert loan not in self.world.unread_loans(), "a slot was freed under its reader"
            assert loan not in self.released
            self.released.add(loan)
            self.slots.discard(loan)
        if isinstance(message, m.Run) and self._takes(message) and self.pages[message.page].claim(message.ticket):
            assert message.target.resident in (None, *self.residents)
            self.run, self.position = message, 0
        elif isinstance(message, m.Build) and twist == "fail":
            self.report(m.Built(message.resident, failure=m.Failure("startup", "no")))
        elif isinstance(message, m.Build):
            assert message.resident not in self.world.discarded
            self.residents.add(message.resident)
            self.report(m.Built(message.resident, b"built"))
        elif isinstance(message, m.Drop):
            self.residents.remove(message.resident)
            self.report(m.Dropped(message.resident))
        elif isinstance(message, m.Stop):
            self.die()

    def _takes(self, run):
        return self.retiring != "fail" and (not self.retiring or run.pin is not None)

    def _work(self, twist):
        run, page = self.run, self.pages[self.run.page]
        items = [(part.segment, item) for part in run.parts for item in part.items]
        segment, item = items[self.position]
        if not self.in_item and not page.begin(journal.Phase.RUNNING):
            self.run = None
            self.report(m.Finished(run.ticket, "spent" if self.retiring else None))
            return
        assert segment not in self.world.discarded, "a caller's segment was dropped under its reader"
        assert item not in self.world.answers, "a call was answered while a worker could still read it"
        if not self.in_item:
            self.in_item = True
            self.world.starts[item] += 1
            self.world.order.append(item)
            if run.pin is not None:
                self.world.pinned.setdefault((segment, run.pin), []).append((self.record.peer, item))
            return
        self.in_item = False
        error = m.Failure("raised", "the device broke") if twist == "fail" else None
        if error is None:
            page.record(m.pack(item), lends=twist == "lend")
            self.slots |= {run.ticket + self.position * run.is_batch} if twist == "lend" else set()
            self.position += 1
        self.retiring = twist if twist in ("fail", "retire") else self.retiring
        if self.retiring or twist == "yield" or self.position == len(items):
            self.run = None
            self.report(m.Finished(run.ticket, "spent" if self.retiring else None, error))


class World:
    def __init__(self, seats, **changes):
        self.now = 1.0
        self._clock = mock.patch.object(journal, "time", SimpleNamespace(monotonic=lambda: self.now))
        self._clock.start()
        self.core = Core(["cpu"] * seats, limits(**changes), has_initializer=False)
        self.join()  # the owner
        self.workers = {}
        self.calls = {}
        self.starts = Counter()
        self.order = []
        self.pinned = {}  # the workers and items that each pin has had
        self.answers = {}  # by item: the item itself, or the kind of failure
        self.requests = {}  # by number: the peer that asked, until it is answered
        self.replies = {}
        self.loans = {}  # unread, with their caller and segment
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

    def unread_loans(self):
        return {loan: segment for loan, (peer, segment) in self.loans.items() if peer in self.core.callers}

    def submit(
        self, caller, size=1, map_id=None, timeout=None, retries=0, resident=None, pin=None, lengths=None, max_wait=0
    ):
        call = next(self._ids)
        items = [b"%d.%d" % (call, position) for position in range(size)]
        request = m.Submit(
            call, m.Target(m.CallKind.ONE, resident), items, [], timeout, retries, map_id, 0, True, [], pin
        )
        if lengths is not None:
            request.batching, request.traits = m.BatchLimits(4, max_wait), [(0, 1, length) for length in lengths]
        if map_id is not None:
            self.tell(caller, m.OpenMap(map_id))
        self.calls[call] = caller, request
        self.tell(caller, request)
        self.step()
        return request

    def ask(self, caller, kind, *args):
        request = next(self._ids)
        self.requests[request] = caller.peer
        self.tell(caller, kind(request, *args))
        self.step()
        return request

    def release(self, loan):
        peer, _ = self.loans.pop(loan)
        if peer in self.core.callers:
            self.tell(self.core.callers[peer], m.Release([loan]))

    def step(self):
        for _ in range(10):
            self.wake_at = self.core.step(self.now)
            for command in self.core.outbox:
                self._execute(command)
            self.core.outbox.clear()
            if self.wake_at is None or self.wake_at > self.now:
                return
        raise AssertionError("the core keeps asking to be woken at once")

    def settle(self):
        """Lets everything finish. Time passes only as far as the core has asked to be woken."""
        for _ in range(10_000):
            self.step()
            if any(worker.advance() for worker in list(self.workers.values())):
                continue
            if self.wake_at is None:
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
            case Send(peer, m.Reply() as reply):
                self._answer(reply, msgspec.msgpack.decode(reply.outcomes))
                if reply.loan is not None:
                    self.loans[reply.loan] = peer, reply.segment
            case Send(peer, m.Failed() as failed):
                self._answer(failed, [failed.failure.kind] * failed.count)

    def _answer(self, message, outcomes):
        items = self.calls[message.call][1].items[message.first : message.first + len(outcomes)]
        for item, outcome in zip(items, outcomes, strict=True):
            assert item not in self.answers, "an item was answered twice"
            assert outcome == item or isinstance(outcome, str), "an item got another's result"
            self.answers[item] = outcome
