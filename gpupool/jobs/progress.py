"""Counts a job's items, and tells a person or a log how it is going."""

import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

_LOG_INTERVAL = 10.0


@dataclass(frozen=True)
class JobSummary:
    """What one run of a job did in its own shard. `print` shows it as the command does."""

    written: int  # items that this run has done
    skipped: int  # items that an earlier run had done
    failed: int  # items that the next run tries again
    errors: Path | str  # the path or the address of the file that lists the failed items, if there are any
    seconds: float  # the whole run's time
    shares: dict[str, float]  # of the CPU workers' time: pre-processing, waiting for the model, post-processing
    rows: int = 0  # the rows that the written items gave
    replaced: int = 0  # items that were done, and have changed since
    remade: int = 0  # items whose rows were removed because a check of batching failed
    blank: int = 0  # blank lines, and rows of empty cells, which were skipped
    ignored_files: int = 0  # hidden, of another kind, or given twice
    busy: float = field(default=0.0, kw_only=True)  # the seconds that an average CPU worker spent on the steps
    # Among all the items that the folder is known to hold:
    repeated_keys: int = 0  # items whose key an earlier one has
    missing_keys: int = 0  # items whose key is empty

    @property
    def bottleneck(self) -> str | None:
        """The step on which the CPU workers spent more than half of the whole run, or None."""
        return next((step for step, share in self.shares.items() if share * self.busy > self.seconds / 2), None)

    def __str__(self) -> str:
        if self.skipped and not self.written and not self.failed:
            lines = [f"All {self.skipped:,} items were done already."]
        else:
            rows = f" as {self.rows:,} rows" if self.rows != self.written else ""
            rate = self.written / self.seconds
            lines = [f"Wrote {self.written:,} items{rows} in {self.seconds:.1f} s ({rate:,.1f} a second)."]
            lines += [f"{self.skipped:,} were done already."] if self.skipped else []
        counts = {
            "Items that had changed, and ran again": self.replaced,
            "Items made again after a failed check of batching": self.remade,
            "Blank lines or rows skipped": self.blank,
            "Files left out (hidden, of another kind, or given twice)": self.ignored_files,
            "Items whose key repeats an earlier one": self.repeated_keys,
            "Items with no key": self.missing_keys,
        }
        lines += [f"{what}: {count:,}." for what, count in counts.items() if count]
        if self.shares:
            times = ", ".join(f"{share * self.busy:.1f} s on {step}" for step, share in self.shares.items())
            lines.append(f"Each worker spent {times}.")
            lines += [f"The bottleneck was {self.bottleneck}."] if self.bottleneck else []
        if self.failed:
            lines.append(f"{self.failed:,} failed: see {self.errors}. The next run tries them again.")
        return "\n".join(lines)


class Progress:
    """Counts a run's items. It shows them as a bar on a terminal, and elsewhere as a line every ten seconds."""

    def __init__(self, total: int | None, skipped: int) -> None:
        self.written = 0
        self.failed = 0
        self.to_do = None if total is None else total - skipped
        self._total = total
        self._skipped = skipped
        self._seconds: Counter[str] = Counter()
        self._started = self._logged_at = time.monotonic()
        self._logs = False  # whether it prints lines, in place of a bar
        self._workers = 1
        self._bar: Any = None

    def start(self, is_shown: bool, workers: int) -> None:
        self._workers = workers
        self._started = self._logged_at = time.monotonic()
        self._logs = is_shown and not sys.stderr.isatty()
        if is_shown and not self._logs:
            from tqdm import tqdm

            self._bar = tqdm(total=self._total, initial=self._skipped, unit=" items", smoothing=0.05)

    def add(self, written: int, seconds: dict[str, float]) -> None:
        self.written += written
        self._seconds.update(seconds)

    def report(self) -> None:
        now, handled = time.monotonic(), self.written + self.failed
        if self._bar is not None:
            self._bar.set_postfix_str(f"{self.failed:,} failed" if self.failed else "", refresh=False)
            self._bar.update(self._skipped + handled - self._bar.n)
        elif self._logs and now - self._logged_at >= _LOG_INTERVAL:
            self._logged_at = now
            rate, position = handled / (now - self._started), self._skipped + handled
            whole = f" of {self._total:,}" if self._total else ""
            line = f"{position:,}{whole} items, {self.failed:,} failed, {rate:,.1f} a second"
            left = f", {timedelta(seconds=(self._total - position) // rate)} left" if self._total and rate else ""
            print(line + left, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def summary(self, errors: Path | str) -> JobSummary:
        total, seconds = self._seconds.total(), time.monotonic() - self._started
        shares = {step: spent / total for step, spent in self._seconds.items()}
        return JobSummary(self.written, self._skipped, self.failed, errors, seconds, shares, busy=total / self._workers)
