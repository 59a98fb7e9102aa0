"""Counts a job's items, and tells a person or a log how it is going."""

import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

_LOG_INTERVAL = 10.0


@dataclass(frozen=True)
class JobSummary:
    """Of one run, and of its own shard."""

    written: int
    skipped: int  # done by an earlier run
    failed: int  # listed in `errors`, and tried again by the next run
    errors: Path
    seconds: float
    shares: dict[str, float]  # of the CPU workers' time: pre-processing, waiting for the model, post-processing

    @property
    def bottleneck(self) -> str | None:
        return max(self.shares, key=self.shares.__getitem__, default=None)

    def __str__(self) -> str:
        if self.skipped and not self.written and not self.failed:
            return f"All {self.skipped:,} items were done already."
        lines = [f"Wrote {self.written:,} items in {self.seconds:.1f} s ({self.written / self.seconds:,.1f} a second)."]
        if self.skipped:
            lines.append(f"{self.skipped:,} were done already.")
        if self.bottleneck:
            shares = ", ".join(f"{name} {share:.0%}" for name, share in self.shares.items())
            lines.append(f"The bottleneck was {self.bottleneck} ({shares}).")
        if self.failed:
            lines.append(f"{self.failed:,} failed: see {self.errors}. The next run tries them again.")
        return "\n".join(lines)


class Progress:
    def __init__(self, total: int | None, skipped: int, is_shown: bool) -> None:
        self.written = 0
        self.failed = 0
        self.to_do = None if total is None else total - skipped
        self._total = total
        self._skipped = skipped
        self._seconds: Counter[str] = Counter()
        self._started = self._logged_at = time.monotonic()
        self._logs = is_shown and not sys.stderr.isatty()
        self._bar = (
            tqdm(total=total, initial=skipped, unit=" items", smoothing=0.05) if is_shown and not self._logs else None
        )

    def add(self, written: int, seconds: dict[str, float]) -> None:
        self.written += written
        self._seconds.update(seconds)

    def report(self) -> None:
        now, handled = time.monotonic(), self.written + self.failed
        if self._bar is not None:
            self._bar.set_postfix_str(f"{self.failed:,} failed" if self.failed else "", refresh=False)
            self._bar.update(self._skipped + handled - self._bar.n)
        elif self._logs and now - self._logged_at >= _LOG_INTERVAL:
            self._logged_at, rate, position = now, handled / (now - self._started), self._skipped + handled
            whole = f" of {self._total:,}" if self._total else ""
            line = f"{position:,}{whole} items, {self.failed:,} failed, {rate:,.1f} a second"
            left = f", {tqdm.format_interval((self._total - position) / rate)} left" if self._total and rate else ""
            print(line + left, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def summary(self, errors: Path) -> JobSummary:
        shares = {name: seconds / self._seconds.total() for name, seconds in self._seconds.items()}
        return JobSummary(self.written, self._skipped, self.failed, errors, time.monotonic() - self._started, shares)
