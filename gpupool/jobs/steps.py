"""What a CPU worker does with a block of items: prepares them, has the model's pool run them, and makes rows."""

import faulthandler
import json
import math
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

import numpy as np

import gpupool
from gpupool.errors import JobError
from gpupool.jobs.errors import describe
from gpupool.jobs.fingerprints import on_disk
from gpupool.model.interface import cast_if_it_fits, element_dtype

Function = Callable[..., Any] | str | None
Row = dict[str, Any]

STEPS = ("pre-processing", "the model", "post-processing")

_PREPARING_SECONDS = 2.5  # the most for a block
_MOST_SECONDS = 4.0  # for all of its steps
_PREPARED_BYTES = 64 << 20
# These are the pool's fault, and not the item's.
FATAL = (gpupool.StartupError, gpupool.PoolBroken, JobError)


@dataclass(frozen=True)
class Plan:
    model: Any
    is_factory: bool
    preprocess: Function
    postprocess: Function
    outputs: list[str] | None
    batch: int | None
    pad: dict[str, Any] | None
    providers: list[Any] | None
    pool_options: dict[str, Any]
    fingerprints: dict[str, Any]

    @property
    def max_batch(self) -> int:
        return self.batch or 32

    def require_unchanged(self) -> None:
        for role, now in on_disk(self.fingerprints, self.model).items():
            if now != self.fingerprints[role]:
                raise JobError(f"a worker has started with another {role} than the job did. Undo the change to resume.")

    def load_model(self, pool: gpupool.Pool) -> tuple[Any, str | None]:
        """The model's handle, and why it is not batched, if it is not."""
        if self.is_factory:
            return pool.load(self.model), None
        if self.batch == 1:
            return pool.session(self.model, providers=self.providers), None
        batching = gpupool.Batching(self.max_batch, pad=self.pad)
        session = pool.session(self.model, providers=self.providers, batching=batching)
        reason = session.why_unbatched()
        return session, reason and reason.partition(". ")[0]


@dataclass
class BlockResult:
    outcomes: list[Row | str]  # a row, or what went wrong; fewer than the items if time ran out
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STEPS, 0.0))


class Steps:
    def __init__(self, plan: Plan, model: Any) -> None:
        self._model = model
        self._is_factory = plan.is_factory
        self._timeout = plan.pool_options.get("timeout")
        self._preprocess = _resolve("preprocess", plan.preprocess)
        self._postprocess = _resolve("postprocess", plan.postprocess)
        if not plan.is_factory:
            self._inputs = {each.name: each for each in model.get_inputs()}
            outputs = {each.name: each for each in model.get_outputs()}
            self._outputs = plan.outputs or list(outputs)
            if unknown := [name for name in self._outputs if name not in outputs]:
                raise JobError(f"the model has no output named {unknown[0]!r}; its outputs are {list(outputs)}")
            rows = {each.shape[0] for each in self._inputs.values() if each.shape}
            self._has_row_axis = [not outputs[n].shape or outputs[n].shape[0] in rows for n in self._outputs]

    def run(self, values: list[Any], is_smallest: bool) -> BlockResult:
        """Items may turn out slower than those before. Then it does only the first, so little is ever at risk.

        The smallest blocks wait for the model however long it takes, or a slow batch would be run for nothing.
        """
        result, began = BlockResult([]), time.monotonic()
        deadline = math.inf if is_smallest else began + _MOST_SECONDS
        while len(result.outcomes) < len(values) and time.monotonic() < began + _PREPARING_SECONDS:
            self._run_prepared(values, self._prepare(values, result, began + _PREPARING_SECONDS), result, deadline)
        return result

    def _prepare(self, values: list[Any], result: BlockResult, deadline: float) -> dict[int, Any]:
        prepared: dict[int, Any] = {}
        size, started = 0, time.monotonic()
        for position in range(len(result.outcomes), len(values)):
            try:
                if isinstance(value := values[position], Exception):
                    raise value
                value = value if self._preprocess is None else self._call(self._preprocess, value)
                prepared[position] = value if self._is_factory else self._feed(value)
                size += weight(prepared[position])
                result.outcomes.append("")
            except (Exception, SystemExit) as error:
                result.outcomes.append(describe(error))
            if size >= _PREPARED_BYTES or time.monotonic() > deadline:
                break
        result.seconds["pre-processing"] += time.monotonic() - started
        return prepared

    def _run_prepared(self, values: list[Any], prepared: dict[int, Any], result: BlockResult, deadline: float) -> None:
        started, feeds = time.monotonic(), list(prepared.values())
        if self._is_factory:
            answers = gpupool.imap(self._model, feeds, return_exceptions=True)
        else:
            answers = self._model.map(feeds, self._outputs, return_exceptions=True)
        for position, answer in zip(prepared, answers, strict=True):
            if isinstance(answer, FATAL):
                raise answer
            answered = time.monotonic()
            result.seconds["the model"] += answered - started
            result.outcomes[position] = self._finish(values[position], answer)
            started = time.monotonic()
            result.seconds["post-processing"] += started - answered
            if started > deadline or result.seconds["post-processing"] > _MOST_SECONDS:
                del result.outcomes[position + 1 :]
                break

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        if self._timeout is None:
            return function(*args)
        # The pool's own timeout would be the whole block's, and would count its wait for the model.
        faulthandler.dump_traceback_later(self._timeout, exit=True)
        try:
            return function(*args)
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _feed(self, value: Any) -> dict[str, Any]:
        inputs = self._inputs
        if not isinstance(value, Mapping):
            if len(inputs) != 1:
                raise TypeError(
                    f"the model takes {list(inputs)}, so a {type(value).__name__} needs a preprocess function"
                )
            value = {next(iter(inputs)): value}
        if missing := [name for name in inputs if name not in value]:
            raise KeyError(f"the model takes {missing[0]!r}, but the item has only {list(value)}")
        return {name: _as_input(name, value[name], each.type, len(each.shape)) for name, each in inputs.items()}

    def _finish(self, value: Any, answer: Any) -> Row | str:
        try:
            if isinstance(answer, Exception):
                raise answer
            if self._postprocess is not None:
                row = self._call(self._postprocess, value, answer)
            elif self._is_factory:
                row = answer if isinstance(answer, Mapping) else {"output": answer}
            else:
                pairs = zip(answer, self._has_row_axis, strict=True)
                names = [f"output_{name}" if name in ("index", "key") else name for name in self._outputs]
                row = dict(zip(names, (_one_row(*pair) for pair in pairs), strict=True))
            if not isinstance(row, Mapping) or not all(isinstance(name, str) for name in row):
                raise TypeError(f"postprocess must return a dict of column names and values, not {row!r:.80}")
            if row.keys() & {"index", "key"}:
                raise ValueError("the columns 'index' and 'key' are the job's own: give yours other names")
            # Copies, as a function may fill the same array for each item.
            return {name: np.array(each) if isinstance(each, np.ndarray) else each for name, each in row.items()}
        except (Exception, SystemExit) as error:
            return describe(error)


def _resolve(role: str, function: Function) -> Callable[..., Any] | None:
    try:
        return resolve_name(function) if isinstance(function, str) else function
    except AttributeError as error:
        raise JobError(f"could not find the {role} function {function}: {error}") from error


def explain_loss(error: BaseException) -> str:
    """A step that overruns ends its own worker, as nothing else stops a function that is stuck in C."""
    if isinstance(error, gpupool.WorkerLost) and (found := re.search(r"^Timeout \((.+)\)!$", str(error), re.MULTILINE)):
        return f"TaskTimeout: pre- or post-processing ran past its timeout of {found[1]}"
    return describe(error)


def weight(value: Any) -> int:
    """Roughly its bytes."""
    if isinstance(value, dict):
        return sum(map(weight, value.values()))
    if isinstance(value, str | bytes | list):
        return len(value) * (32 if isinstance(value, list) else 1)
    return getattr(value, "nbytes", 0)


def _one_row(output: Any, has_row_axis: bool) -> Any:
    return output[0] if has_row_axis and getattr(output, "ndim", 1) > 0 and len(output) == 1 else output


def _parse(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return json.loads(text)


def _as_input(name: str, value: Any, onnx_type: str, rank: int) -> Any:
    """A copy with the model's dtype, and with a batch axis if it lacks one."""
    dtype = element_dtype(onnx_type) if onnx_type.startswith("tensor(") else None
    if dtype is None:
        return value
    if isinstance(value, str) and not dtype.hasobject:  # a cell of a CSV file, or a line of text
        try:
            value = _parse(value)
        except ValueError:
            raise ValueError(
                f"input {name!r} takes {dtype}, not the text {value!r:.60}. Write numbers with a decimal point and "
                "no separators, or add a preprocess function."
            ) from None
    array = np.array(value)
    if not dtype.hasobject and array.dtype != dtype:
        if (cast := cast_if_it_fits(array, dtype)) is None:
            raise ValueError(f"input {name!r} takes {dtype}, which {value!r:.60} is not")
        array = cast
    return array[None] if array.ndim == rank - 1 else array.reshape((1,) * rank) if array.size == 1 and rank else array
