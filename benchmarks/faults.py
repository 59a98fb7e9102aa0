"""One table of faults, on gpupool and five peers. It exits with 1 if gpupool fails any."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
from tqdm import tqdm

from benchmarks import common
from benchmarks.common import wait_until
from benchmarks.scenarios import FAULTS, PASS, PEERS, RUNNING_FILE, VERDICT_FILE

_PR_SET_CHILD_SUBREAPER = 36
_TIME_TO_END = 3.0


def adopt_orphans() -> None:
    """Whatever a cell leaves behind then stays a descendant of this process, to be counted and ended."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl failed")


def survivors(include_trackers: bool = True) -> list[psutil.Process]:
    alive = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            is_wanted = include_trackers or "resource_tracker" not in " ".join(process.cmdline())
            if is_wanted and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def kill_survivors(include_trackers: bool) -> bool:
    """Returns whether there were none."""
    found = survivors(include_trackers)
    for process in found:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return not found


def clean_up(owner: subprocess.Popen[bytes]) -> None:
    owner.kill()
    owner.wait()
    # Resource trackers go last: they remove the peers' semaphores once everything else has ended.
    wait_until(lambda: kill_survivors(include_trackers=False), _TIME_TO_END)
    wait_until(lambda: not survivors(), _TIME_TO_END)
    wait_until(lambda: kill_survivors(include_trackers=True), _TIME_TO_END)
    psutil.wait_procs(psutil.Process().children(), _TIME_TO_END)


def judge_signal(owner: subprocess.Popen[bytes], number: signal.Signals, directory: Path, limit: float) -> str:
    if not wait_until((directory / RUNNING_FILE).exists, limit):
        return "did not start"
    # A terminal sends Ctrl-C to the whole foreground group.
    (os.killpg if number is signal.SIGINT else os.kill)(owner.pid, number)
    if wait_until(lambda: not survivors(), _TIME_TO_END):
        return PASS
    return "hangs" if owner.poll() is None else f"{len(survivors())} left"


def judge_verdict(owner: subprocess.Popen[bytes], directory: Path, limit: float) -> str:
    if not wait_until(lambda: owner.poll() is not None, limit):
        return "hangs"
    verdict = directory / VERDICT_FILE
    return verdict.read_text() if verdict.exists() else "owner died"


def judge(fault_index: int, peer_index: int, limit: float, verbose: bool) -> str:
    program = f"from benchmarks.scenarios import run_cell; run_cell({fault_index}, {peer_index})"
    output = sys.stderr if verbose else subprocess.DEVNULL
    with tempfile.TemporaryDirectory() as directory:
        owner = common.start_python(program, cwd=directory, stdout=output, stderr=output, start_new_session=True)
        try:
            if number := FAULTS[fault_index].owner_signal:
                return judge_signal(owner, number, Path(directory), limit)
            return judge_verdict(owner, Path(directory), limit)
        finally:
            clean_up(owner)


def main(argv: Sequence[str] | None = None) -> None:
    names = [peer.name for peer in PEERS]
    parser = common.make_parser(__doc__)
    parser.add_argument("--limit", type=float, default=10, help="seconds after which a cell counts as a hang")
    parser.add_argument("--pools", nargs="+", choices=names, default=names, metavar="POOL", help="the columns")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the faults with this in their title")
    parser.add_argument("--verbose", action="store_true", help="show what the cells print")
    args = parser.parse_args(argv)
    adopt_orphans()
    chosen = [(index, fault) for index, fault in enumerate(FAULTS) if args.only in fault.title]
    rows = {
        fault: {pool: judge(index, names.index(pool), args.limit, args.verbose) for pool in args.pools}
        for index, fault in tqdm(chosen, unit="fault", leave=False, disable=None)
    }
    passed = {pool: sum(row[pool] == PASS for row in rows.values()) for pool in args.pools}
    common.print_table(
        ["Fault", "To pass", *args.pools],
        [
            *([fault.title, fault.scenario.__doc__, *row.values()] for fault, row in rows.items()),
            ["**Passed**", "", *(f"**{count} of {len(rows)}**" for count in passed.values())],
        ],
    )
    common.print_hardware(*(pool for pool in ("loky", "mpire", "pebble") if pool in args.pools))
    if passed.get("gpupool", len(rows)) < len(rows):
        sys.exit(1)


if __name__ == "__main__":
    main()
