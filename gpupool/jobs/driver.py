"""Cuts items into blocks, keeps the engine supplied, and stores the outcomes in the order of the input."""

import json
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import IO

from gpupool.errors import JobError
from gpupool.jobs.engines import Engine
from gpupool.jobs.errors import describe
from gpupool.jobs.inputs import Item
from gpupool.jobs.parts import Parts
from gpupool.jobs.progress import Progress
from gpupool.jobs.steps import FATAL, BlockResult, explain_loss, weight

# Long enough for calls of like length to meet in a batch, and short enough to lose little at a stop.
_BLOCK_SECONDS = 2.0
_BLOCK_BYTES = 32 << 20
_FIRST_SIZE = 4
_MOST_ITEMS = 4096
HOPELESS_AFTER = 50

Block = tuple[list[Item], Future[BlockResult]]


class Driver:
    def __init__(self, engine: Engine, parts: Parts, errors: IO[str], progress: Progress, patience: int | None) -> None:
        """It stops once `patience` items have failed with none written."""
        self._engine = engine
        self._parts = parts
        self._errors = errors
        self._progress = progress
        self._patience = patience
        self._first_error: str | None = None
        self._blocks: deque[Block] = deque()
        self._size = _FIRST_SIZE
        self._misfits = 0
        self._unread = progress.to_do

    def run(self, items: Iterator[Item]) -> None:
        try:
            self._run(items)
        except BaseException as error:
            # Whatever has finished is kept, though earlier blocks may not have.
            while self._blocks and not isinstance(error, OSError | JobError):
                block, future = self._blocks.popleft()
                if future.done() and future.exception() is None:
                    self._store(block, future.result())
            raise
        finally:
            self._parts.save()

    def _run(self, items: Iterator[Item]) -> None:
        blocks = self._blocks
        while True:
            most = 2 * self._engine.slots() + 1
            while len(blocks) < most and not (blocks and blocks[0][1].done()) and (block := self._next_block(items)):
                blocks.append(self._start(block))
            if not blocks:
                break
            if wait([blocks[0][1]], timeout=0.5).done:
                self._finish(*blocks.popleft())
            self._parts.save_if_due()
            self._progress.report()
            if self._progress.failed >= (self._patience or 0):
                self._give_up_if_hopeless("the first {} items all failed (the same command again goes further)")
        if self._progress.failed > 1:
            self._give_up_if_hopeless("all {} items failed")

    def _next_block(self, items: Iterator[Item]) -> list[Item]:
        block, size, deadline = [], 0, time.monotonic() + _BLOCK_SECONDS
        most = self._size
        if self._unread is not None:  # blocks shrink towards the end, so that the workers finish together
            most = min(most, max(self._unread // (self._engine.slots() + 1), most // 8, self._engine.least_block(), 1))
        for item in items:
            block.append(item)
            size += weight(item.value)
            if len(block) >= most or size >= _BLOCK_BYTES or time.monotonic() > deadline:
                break
        self._unread = self._unread and self._unread - len(block)
        return block

    def _start(self, block: list[Item]) -> Block:
        is_smallest = len(block) <= max(self._engine.least_block(), _FIRST_SIZE)
        return block, self._engine.submit([item.value for item in block], is_smallest)

    def _finish(self, block: list[Item], future: Future[BlockResult]) -> None:
        error = future.exception()
        if error is None:
            result = future.result()
            rest = block[len(result.outcomes) :]
            self._store(block, result)
            self._size = self._next_size(len(block), result)
            pieces = [rest[start : start + self._size] for start in range(0, len(rest), self._size)]
            self._blocks.extendleft(reversed(list(map(self._start, pieces))))
        elif isinstance(cause := getattr(error, "cause", error), FATAL):  # Ray wraps errors
            raise cause
        elif len(block) == 1:
            self._fail(block[0], explain_loss(error))
        else:  # one of its items has crashed the worker, or cannot be sent
            self._blocks.extendleft(reversed([self._start([item]) for item in block]))

    def _next_size(self, given: int, result: BlockResult) -> int:
        """A slow model still gets whole batches, if the other steps can make them in time."""
        seconds, allowance = sum(result.seconds.values()), len(result.outcomes) * _BLOCK_SECONDS
        least = min(self._engine.least_block(), allowance / max(seconds - result.seconds["the model"], 1e-6))
        size = max(allowance / max(seconds, 1e-6), least)
        return max(1, int(min(size, max(self._size, 8 * given), _MOST_ITEMS)))

    def _store(self, block: list[Item], result: BlockResult) -> None:
        self._engine.verify()
        rows = []
        for item, outcome in zip(block, result.outcomes, strict=False):
            if isinstance(outcome, str):
                self._fail(item, outcome)
            else:
                rows.append((item, outcome))
        misfits = list(self._parts.add(rows)) if rows else []
        for item, error in misfits:
            self._fail(item, describe(error))
        self._misfits = self._misfits + len(misfits) if len(misfits) == len(rows) else 0
        if misfits and self._misfits >= HOPELESS_AFTER:
            raise JobError(f"{self._misfits} rows in a row do not fit the earlier ones' types: {misfits[-1][1]}")
        self._progress.add(len(rows) - len(misfits), result.seconds)

    def _fail(self, item: Item, error: str) -> None:
        self._first_error = self._first_error or f"{item.key!r:.80}: {error}"
        print(json.dumps({"index": item.position, "key": item.key, "error": error}), file=self._errors, flush=True)
        self._progress.failed += 1

    def _give_up_if_hopeless(self, message: str) -> None:
        if self._patience is not None and not self._progress.written:
            raise JobError(f"{message.format(self._progress.failed)}. The first was {self._first_error}")
