"""Cuts the input into blocks, keeps the engine supplied, and stores the results in the order of the input.

Only this file sizes blocks. A block should take `_BLOCK_SECONDS` and hold `_BLOCK_BYTES`, going by the last one that
finished. Its worker returns early at twice that time or size, and the driver sends the rest again. An item that was
already prepared is then prepared a second time, which is why a job's functions may run more than once for an item.
"""

import json
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass

from gpupool.errors import JobError
from gpupool.jobs.claims import Displaced
from gpupool.jobs.engines import Engine, Inspection
from gpupool.jobs.errors import describe
from gpupool.jobs.folder import Folder
from gpupool.jobs.items import Block, Bundle, ItemRules, count_items, cut_block
from gpupool.jobs.parts import INDEX, MergedRowsAreWrong, Parts, RowSet
from gpupool.jobs.progress import Progress
from gpupool.jobs.steps import FATAL, MODEL, BlockResult, FailedItem, Limits, explain_loss

# A block is long enough for calls of like length to meet in a batch, and short enough to lose little at a stop.
_BLOCK_SECONDS = 2.0
_BLOCK_BYTES = 16 << 20  # the most for a block's items, and for its rows
_BYTES_IN_FLIGHT = 1 << 30  # the most for all blocks together. With many workers, each block is smaller.
_FIRST_SIZE = 4  # items in a block, until their speed is known
_MOST_ITEMS = 4096
_HOPELESS_AFTER = 50  # failed items in a row


@dataclass
class _Entry:
    """A block that is waiting, running, or finished and not yet stored."""

    block: Block
    future: Future[BlockResult] | None = None  # None until it has started


class Driver:
    """Takes one run's items through the engine and into the parts.

    It gives up if the first items all fail, unless the folder `has_results`. It calls `verify` before it stores a
    block's rows, and `verify` raises if those rows must not be stored.
    """

    def __init__(
        self,
        engine: Engine,
        folder: Folder,
        parts: Parts,
        rules: ItemRules,
        progress: Progress,
        has_results: bool,
        verify: Callable[[Inspection], None],
    ) -> None:
        self._engine = engine
        self._folder = folder
        self._parts = parts
        self._rules = rules
        self._progress = progress
        earlier_failures = folder.read(folder.errors, lambda file: file.read().count(b"\n")) or 0
        # How many items may fail before any succeeds. Each run allows more, in case only the input's start is bad.
        self._patience = None if has_results else _HOPELESS_AFTER + 4 * earlier_failures
        self._errors = bytearray()  # the list of failed items, as JSON lines
        self._errors_saved = 0  # how many of those bytes the folder has
        self._verify = verify
        self._first_error: str | None = None
        self._entries: deque[_Entry] = deque()  # in the order of the input
        self._read_ahead: Block = []  # items that were read, and did not fit in the last block
        self._size = _FIRST_SIZE  # items in the next block
        self._workers = engine.workers()
        self._misfits = 0  # items in a row whose rows did not fit the folder's schema
        self._unread = progress.to_do  # items that are in no block yet, if that is known

    def run(self, items: Iterator[Bundle]) -> None:
        self._verify(self._engine.inspect(None, []))
        try:
            self._run(items)
        except (MergedRowsAreWrong, Displaced):
            raise
        except BaseException as error:
            with suppress(MergedRowsAreWrong):  # the manifest records it, and it must not hide a Ctrl-C
                # Every finished block is stored, even one behind a block that is still running.
                while self._entries and not isinstance(error, OSError | JobError):
                    entry = self._entries.popleft()
                    if entry.future is not None and entry.future.done() and entry.future.exception() is None:
                        self._store(entry.block, entry.future.result())
                self._save()
            raise
        self._save()

    def _save(self, growth: float = 1.0) -> None:
        """Saves the rows. It rewrites the list of failed items only once that has grown by the factor `growth`."""
        self._parts.save()
        if len(self._errors) > growth * self._errors_saved:
            self._folder.claim.write(self._folder.errors, bytes(self._errors))
            self._errors_saved = len(self._errors)

    def _run(self, items: Iterator[Bundle]) -> None:
        while first := self._supply(items):
            if wait([first], timeout=0.5).done:
                self._finish(self._entries.popleft().block, first)
            if self._parts.is_due():
                self._save(growth=1.1)
            self._progress.report()
            if self._progress.failed >= (self._patience or 0):
                self._give_up_if_hopeless("the first {} items all failed (the same command again goes further)")
        if self._progress.failed > 1:
            self._give_up_if_hopeless("all {} items failed")

    def _supply(self, items: Iterator[Bundle]) -> Future[BlockResult] | None:
        """Starts blocks while there is room, and returns the future of the earliest block that is not stored."""
        entries, self._workers = self._entries, self._engine.workers()
        room = self._most_in_flight - sum(entry.future is not None for entry in entries)
        # The earliest blocks start even without room. Later ones may fill it, and cannot be stored before them.
        for place, entry in enumerate(entries):
            if entry.future is None and (room > 0 or place < self._workers):
                entry.future = self._start(entry.block)
                room -= 1
        while room > 0 and not (entries and entries[0].future and entries[0].future.done()):
            if not (block := self._next_block(items)):
                break
            entries.append(_Entry(block, self._start(block)))
            room -= 1
        return entries[0].future if entries else None

    @property
    def _most_in_flight(self) -> int:
        """The blocks that may be started and not yet stored: enough that each worker has its next one waiting."""
        return 2 * self._workers + 1

    @property
    def _block_bytes(self) -> int:
        return min(_BLOCK_BYTES, _BYTES_IN_FLIGHT // self._most_in_flight)

    def _next_block(self, items: Iterator[Bundle]) -> Block:
        """Reads the next block, which is empty at the input's end."""
        most, deadline = self._size, time.monotonic() + _BLOCK_SECONDS
        if self._unread is not None:  # blocks shrink towards the end, so that the workers finish together
            share = self._unread // (self._workers + 1)
            most = min(most, max(share, most // 8, self._engine.least_block(), 1))
        block = self._read_ahead
        count, size = count_items(block), sum(bundle.size for bundle in block)
        while count < most and size < self._block_bytes and (not block or time.monotonic() < deadline):
            if (bundle := next(items, None)) is None:
                break
            block.append(bundle)
            count, size = count + len(bundle), size + bundle.size
        block, self._read_ahead = cut_block(block, most)
        self._unread = self._unread and self._unread - min(count, most)
        return block

    def _start(self, block: Block) -> Future[BlockResult]:
        # The smallest blocks have no time limit. With one, a slow model's answers would be thrown away each time.
        is_smallest = count_items(block) <= max(self._engine.least_block(), _FIRST_SIZE)
        seconds = math.inf if is_smallest else 2 * _BLOCK_SECONDS
        return self._engine.submit(block, Limits(seconds, 2 * self._block_bytes))

    def _finish(self, block: Block, future: Future[BlockResult]) -> None:
        """Stores what a block gave, and puts back the items that it did not get to."""
        error = future.exception()
        cause = getattr(error, "cause", error)  # Ray wraps errors
        if error is None:
            result = future.result()
            self._store(block, result)
            self._size = self._next_size(count_items(block), result)
            self._put_back(cut_block(block, result.handled)[1], self._size)
        elif isinstance(cause, FATAL):
            raise cause
        elif count_items(block) == 1:
            (key,) = self._rules.keys(block[0], self._rules.values(block[0]))
            self._fail(FailedItem(int(block[0].indexes[0]), key, explain_loss(error)))
        else:  # one of its items has crashed the worker, or cannot be sent
            self._put_back(block, 1)

    def _put_back(self, rest: Block, size: int) -> None:
        """Queues these items again, ahead of all others, in blocks of `size`."""
        blocks = []
        while rest:
            block, rest = cut_block(rest, size)
            blocks.append(_Entry(block))
        self._entries.extendleft(reversed(blocks))

    def _next_size(self, given: int, result: BlockResult) -> int:
        """How many items later blocks get, going by the time and bytes that a block of `given` items has taken."""

        def in_time(seconds: float) -> float:
            """How many items fit in a block's time, if this block's took `seconds`."""
            return result.handled * _BLOCK_SECONDS / max(seconds, 1e-6)

        seconds = sum(result.seconds.values())
        # A slow model still gets whole batches, if the other steps can make them in time.
        least = min(self._engine.least_block(), in_time(seconds - result.seconds[MODEL]))
        by_time = max(in_time(seconds), least)
        by_bytes = result.handled * self._block_bytes / max(result.size, 1)
        return max(1, int(min(by_time, by_bytes, max(self._size, 8 * given), _MOST_ITEMS)))

    def _store(self, block: Block, result: BlockResult) -> None:
        self._verify(self._engine.inspect(result, [block, *(entry.block for entry in self._entries if entry.future)]))
        failures = list(result.failures)

        def reject(row_set: RowSet, error: Exception) -> None:
            key = next(iter(row_set.table["key"].to_pylist()), None)
            failures.append(FailedItem(int(row_set.ledger[INDEX, 0]), key, describe(error)))

        written = sum(self._parts.add(row_set, reject) for row_set in result.row_sets)
        for failure in sorted(failures, key=lambda failure: failure.index):
            self._fail(failure)
        self._progress.add(written, result.seconds)
        self._misfits = 0 if written else self._misfits + len(failures) - len(result.failures)
        if self._misfits >= _HOPELESS_AFTER:
            raise JobError(f"{self._misfits} rows in a row do not fit the earlier ones' types: {failures[-1].error}")

    def _fail(self, failure: FailedItem) -> None:
        self._first_error = self._first_error or f"{failure.key!r:.80}: {failure.error}"
        self._errors += json.dumps(vars(failure), default=str, skipkeys=True).encode() + b"\n"
        self._progress.failed += 1

    def _give_up_if_hopeless(self, message: str) -> None:
        if self._patience is not None and not self._progress.written:
            raise JobError(f"{message.format(self._progress.failed)}. The first was {self._first_error}")
