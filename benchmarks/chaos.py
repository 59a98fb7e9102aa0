"""Several callers share one pool under a memory cap, while workers and callers are killed and callers interrupted."""

import logging
import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import gpupool
from benchmarks import cap, common, usage
from benchmarks.traffic import BLOCK, Block, Interruption, Inverter, Ledger, Outcome, Plan
from gpupool.protocol.stats import WorkerStats
from gpupool.values.segment import TRIM_INTERVAL

_PATIENCE = 40.0  # seconds without progress that count as a hang
_READY = ("idle", "busy")
_STARTING = ("starting", "loading")
_SHARE_OF_EARLY_KILLS = 0.1
_MOST_EARLY_KILLS_IN_A_ROW = 2  # a seat whose workers keep dying as they start is rightly given up


class Violation(Exception):
    pass


class Usage(NamedTuple):
    """The callers' figures are those of the first, which is never killed, so a leak has time to show."""

    coordinator_descriptors: int
    caller_descriptors: int
    shared_mb: float
    coordinator_private_mb: float
    caller_private_mb: float


def allowed_growth(workers: int) -> Usage:
    """A caller opens a worker's segment when it first needs it, and a journal's pages fill with use."""
    return Usage(2, 2 * workers, 2 * workers + 2, 8, 24)


def private_mb(process: psutil.Process) -> float:
    memory = process.memory_info()
    return float(memory.rss - memory.shared) / 1e6


class Chaos:
    """Opens the ledger's gate a little at a time, so that every kill meets traffic however slow a restart is."""

    def __init__(self, pool: gpupool.Pool, directory: Path, args: Namespace) -> None:
        self._pool, self._directory, self._args = pool, directory, args
        self._random = random.Random(args.seed)
        self.ledger = Ledger(directory, args.calls)
        self._inverter = pool.load(Inverter, directory, args.calls)
        heavy = self._random.sample(range(len(self.ledger.blocks)), args.heavy_blocks)
        self._plan = Plan(args.calls, args.seed, set(heavy), args.interrupted)
        self._killed: set[int] = set()
        self._early_kills_in_a_row = [0] * args.workers
        self.worker_kills = self.early_kills = self.caller_kills = 0
        self.usage: list[Usage] = []
        self._callers = [self._start_caller(seat) for seat in range(args.callers)]

    def run(self) -> None:
        args, blocks = self._args, len(self.ledger.blocks)
        kills = [self._kill_worker] * args.worker_kills + [self._kill_caller] * args.caller_kills
        self._random.shuffle(kills)
        schedule = [(blocks * position // len(kills), kill) for position, kill in enumerate(kills)]
        ends = [blocks * (stage + 1) // args.checkpoints for stage in range(args.checkpoints)]
        for start, end in zip([0, *ends], ends, strict=False):
            for block, kill in schedule:
                if start <= block < end:
                    self._wait("a ready worker", lambda: self._workers(_READY))
                    self._reach(block, end)
                    kill()
            self._checkpoint(end)

    def close(self) -> None:
        for caller in self._callers:
            _end(caller)

    def _start_caller(self, seat: int) -> subprocess.Popen[bytes]:
        args = self._args
        caller = common.start_python("from benchmarks.traffic import run_caller; run_caller()", stdin=subprocess.PIPE)
        assert caller.stdin is not None
        blocks = range(seat, len(self.ledger.blocks), args.callers)
        pickle.dump((self._inverter, self._directory, self._plan, blocks), caller.stdin)
        caller.stdin.flush()
        return caller

    def _wait(self, what: str, condition: Callable[[], object]) -> None:
        """Waits for as long as blocks keep moving."""

        def is_met() -> object:
            for caller in self._callers:
                if caller.poll() is not None:
                    raise Violation(f"a caller exited by itself, with {caller.returncode}")
            return condition()

        before = self.ledger.blocks.copy()
        while not common.wait_until(is_met, _PATIENCE, interval=0.002):
            if np.array_equal(before, self.ledger.blocks):
                raise Violation(f"no progress in {_PATIENCE:g} s, waiting for {what}: {self._pool.stats()}")
            before = self.ledger.blocks.copy()

    def _reach(self, block: int, end: int) -> None:
        self.ledger.gate[0] = min(block + 2 * self._args.callers, end)
        self._wait(f"block {block} to be sent", lambda: self.ledger.blocks[block] != Block.WAITING)
        time.sleep(self._random.uniform(0, 0.003))

    def _workers(self, states: Sequence[str]) -> list[WorkerStats]:
        return [each for each in self._pool.stats().workers if each.state in states and each.pid not in self._killed]

    def _kill_worker(self) -> None:
        wants_early, pick = self._random.random() < _SHARE_OF_EARLY_KILLS, self._random.random()
        in_a_row = self._early_kills_in_a_row
        starting = self._workers(_STARTING) if wants_early else []
        early = [worker for worker in starting if in_a_row[worker.index] < _MOST_EARLY_KILLS_IN_A_ROW]
        candidates = early or self._workers(["busy"]) or self._workers(_READY)
        if not candidates:
            raise Violation("a ready worker ended without being killed")
        victim = candidates[int(pick * len(candidates))]
        os.kill(victim.pid, signal.SIGKILL)
        self._killed.add(victim.pid)
        in_a_row[victim.index] = in_a_row[victim.index] + 1 if early else 0
        self.worker_kills += 1
        self.early_kills += bool(early)

    def _kill_caller(self) -> None:
        seats = range(1, self._args.callers)
        own_blocks = {seat: self.ledger.blocks[seat :: self._args.callers] for seat in seats}
        calling = [seat for seat in seats if Block.SENT in own_blocks[seat]] or seats
        seat = calling[int(self._random.random() * len(calling))]
        _end(self._callers[seat])
        own_blocks[seat][own_blocks[seat] == Block.SENT] = Block.ABANDONED
        self._callers[seat] = self._start_caller(seat)
        self.caller_kills += 1

    def _checkpoint(self, end: int) -> None:
        """Measures the pool at rest, when all that it still holds is its own or a leak."""
        self.ledger.gate[0] = end
        self._wait(f"the first {end} blocks to end", lambda: self.ledger.blocks[:end].min() >= Block.DONE)
        self._wait("every worker to be idle", lambda: len(self._workers(["idle"])) == self._args.workers)
        time.sleep(3 * TRIM_INTERVAL)
        stats = self._pool.stats()
        if stats.queued or stats.running:
            raise Violation(f"the pool still has work when no caller has: {stats}")
        coordinator, caller = psutil.Process(stats.coordinator_pid), psutil.Process(self._callers[0].pid)
        pids = [coordinator.pid, *(worker.pid for worker in stats.workers), *(each.pid for each in self._callers)]
        shared_mb = usage.shared_memory(map(psutil.Process, pids)) / 1e6
        self.usage.append(
            Usage(_lasting_fds(coordinator), caller.num_fds(), shared_mb, private_mb(coordinator), private_mb(caller))
        )


def _lasting_fds(process: psutil.Process) -> int:
    """Leaves out the descriptors of a passing observer, as `gpupool status` visits all of the user's pools."""
    counts = []
    for _ in range(10):
        counts.append(process.num_fds())
        time.sleep(0.1)
    return min(counts)


def _end(caller: subprocess.Popen[bytes]) -> None:
    with caller:
        caller.kill()


def check_calls(chaos: Chaos) -> list[str]:
    ledger = chaos.ledger
    outcomes, unanswered = ledger.outcomes, ledger.outcomes == Outcome.NONE
    abandoned = np.repeat(ledger.blocks == Block.ABANDONED, BLOCK)[: len(outcomes)]
    checks = [
        ("Right answers", outcomes == Outcome.RIGHT, None),
        ("Calls left after a caller's kill or Ctrl-C", unanswered & abandoned, None),
        ("`WorkerLost`", outcomes == Outcome.WORKER_LOST, chaos.worker_kills),
        ("Other errors", outcomes == Outcome.OTHER_ERROR, 0),
        ("Wrong answers", outcomes == Outcome.WRONG, 0),
        ("Missing answers", unanswered & ~abandoned, 0),
        ("Doubled answers", ledger.answers > 1, 0),
        ("Items that ran twice", ledger.runs > 1, 0),
        ("Answers to items that never ran", (ledger.answers > 0) & (ledger.runs == 0), 0),
    ]
    common.print_table(
        [f"{len(outcomes):,} calls", "Count", "Allowed"],
        ([name, f"{calls.sum():,}", "" if most is None else most] for name, calls, most in checks),
    )
    return [
        f"{name}: {calls.sum():,}, the first of them call {calls.argmax()}"
        for name, calls, most in checks
        if most is not None and calls.sum() > most
    ]


def check_interruptions(ledger: Ledger) -> list[str]:
    _, ctrl_c, handlers, finalisers, failed = np.bincount(ledger.interruptions, minlength=len(Interruption))
    common.print_table(
        ["Ctrl-C", "Calls from signal handlers", "Calls from finalisers", "Such calls that went wrong"],
        [[f"{count:,}" for count in (ctrl_c, handlers, finalisers, failed)]],
    )
    return [f"{failed} calls from signal handlers or finalisers went wrong"] if failed else []


def check_usage(at_rest: list[Usage], workers: int) -> list[str]:
    names = [
        "Coordinator's descriptors",
        "Caller's descriptors",
        "Shared memory (MB)",
        "Coordinator's private memory (MB)",
        "Caller's private memory (MB)",
    ]
    rows = list(zip(names, zip(*at_rest, strict=True), allowed_growth(workers), strict=True))
    common.print_table(
        ["At rest", "At each checkpoint", "Allowed growth"],
        ([name, ", ".join(f"{round(value, 1):g}" for value in series), allowed] for name, series, allowed in rows),
    )
    return [
        f"{name} grew from {series[0]:.0f} to {max(series):.0f}"
        for name, series, allowed in rows
        if max(series) - series[0] > allowed
    ]


def parse(argv: Sequence[str] | None) -> Namespace:
    parser = common.make_parser(__doc__)
    parser.add_argument("--calls", type=int, default=300_000, help="from all the callers together")
    parser.add_argument("--worker-kills", type=int, default=150, help="a few of them hit a worker as it starts")
    parser.add_argument("--caller-kills", type=int, default=10, help="each killed caller is replaced")
    parser.add_argument("--interrupted", type=float, default=0.3, help="share of the blocks of 100 calls")
    parser.add_argument("--heavy-blocks", type=int, default=10, help="in which values grow to 6 MB each")
    parser.add_argument("--cap", type=int, default=1024, help="MiB for all the processes together")
    parser.add_argument("--callers", type=int, default=4, help="processes that share the pool")
    parser.add_argument("--workers", type=int, default=3, help="in the pool")
    parser.add_argument("--checkpoints", type=int, default=5, help="pauses to measure descriptors and memory")
    parser.add_argument("--seed", type=int, default=0, help="for the calls and the kills")
    args = parser.parse_args(argv)
    if min(args.callers, args.checkpoints) < 2:
        parser.error("--callers and --checkpoints must be at least 2")
    if args.calls < (least := BLOCK * args.callers * args.checkpoints):
        parser.error(f"--calls must be at least {least}, so that every caller works before each checkpoint")
    if not 0 <= args.heavy_blocks <= args.calls // BLOCK:
        parser.error(f"--heavy-blocks must be from 0 to {args.calls // BLOCK}")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args, started = parse(argv), time.monotonic()
    with (
        tempfile.TemporaryDirectory() as directory,
        cap.Cap(Path(directory), args.cap << 20) as watched,
        gpupool.Pool(args.workers, devices="cpu") as pool,
        closing(Chaos(pool, Path(directory), args)) as chaos,
    ):
        try:
            chaos.run()
        except Violation as violation:
            sys.exit(f"FAILED with seed {args.seed}: {violation}")
        violations = check_calls(chaos) + check_interruptions(chaos.ledger) + check_usage(chaos.usage, args.workers)
    peak = f"{usage.format_bytes(watched.peak)} under a cap of {usage.format_bytes(args.cap << 20)}"
    violations += [f"memory reached {peak}"] * (watched.peak > args.cap << 20)
    print(
        f"Seed {args.seed}, {args.callers} callers, {args.workers} workers, {chaos.worker_kills} worker kills "
        f"({chaos.early_kills} while starting), {chaos.caller_kills} caller kills, at most {peak}, "
        f"{time.monotonic() - started:.0f} s.\n"
    )
    common.print_hardware()
    if violations:
        sys.exit(f"FAILED with seed {args.seed}: {'; '.join(violations)}")


if __name__ == "__main__":
    logging.getLogger("gpupool").setLevel(logging.ERROR)  # or every kill prints a warning
    main()
