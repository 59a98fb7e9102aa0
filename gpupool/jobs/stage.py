"""What a CPU worker does with a block of items: prepares them, has the model's pool run them, and makes rows."""

import faulthandler
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

import numpy as np

import gpupool
from gpupool.jobs.errors import JobError, describe
from gpupool.jobs.fingerprints import on_disk

Function = Callable[..., Any] | str | None
Row = dict[str, Any]

STEPS = ("pre-processing", "the model", "post-processing")

_PREPARING_SECONDS = 2.5  # the most for a block
_MOST_SECONDS = 4.0  # for all of its steps
_PREPARED_BYTES = 64 << 20
_DTYPES = {"float": "float32", "double": "float64", "string": "object"}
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
        try:
            batching = gpupool.Batching(self.batch or 32, pad=self.pad)
            return pool.session(self.model, providers=self.providers, batching=batching), None
        except gpupool.StartupError as error:
            if self.batch or self.pad or not isinstance(error.__cause__, ValueError):
                raise
            return pool.session(self.model, providers=self.providers), str(error.__cause__).partition(". ")[0]


@dataclass
class BlockResult:
    outcomes: list[Row | str]  # a row, or what went wrong; fewer than the items if time ran out
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STEPS, 0.0))


class Stage:
    def __init__(self, plan: Plan, model: Any) -> None:
        self._model = model
        self._is_factory = plan.is_factory
        self._timeout = plan.pool_options.get("timeout")
        self._preprocess, self._postprocess = (
            resolve_name(function) if isinstance(function, str) else function
            for function in (plan.preprocess, plan.postprocess)
        )
        if not plan.is_factory:
            self._inputs = {each.name: each for each in model.get_inputs()}
            outputs = {each.name: each for each in model.get_outputs()}
            self._outputs = plan.outputs or list(outputs)
            if unknown := [name for name in self._outputs if name not in outputs]:
                raise JobError(f"the model has no output named {unknown[0]!r}; its outputs are {list(outputs)}")
            rows = {each.shape[0] for each in self._inputs.values() if each.shape}
            self._has_row_axis = [not outputs[n].shape or outputs[n].shape[0] in rows for n in self._outputs]

    def run(self, values: list[Any]) -> BlockResult:
        """Items may turn out slower than those before. Then it does only the first, so little is ever at risk."""
        result, began = BlockResult([]), time.monotonic()
        while len(result.outcomes) < len(values) and time.monotonic() < began + _PREPARING_SECONDS:
            self._run_prepared(values, self._prepare(values, result, began + _PREPARING_SECONDS), result, began)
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

    def _run_prepared(self, values: list[Any], prepared: dict[int, Any], result: BlockResult, began: float) -> None:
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
            if started > began + _MOST_SECONDS:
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


def weight(value: Any) -> int:
    """Roughly its bytes."""
    if isinstance(value, dict):
        return sum(map(weight, value.values()))
    if isinstance(value, str | bytes | list):
        return len(value) * (32 if isinstance(value, list) else 1)
    return getattr(value, "nbytes", 0)


def _one_row(output: Any, has_row_axis: bool) -> Any:
    return output[0] if has_row_axis and getattr(output, "ndim", 1) > 0 and len(output) == 1 else output


def _as_input(name: str, value: Any, onnx_type: str, rank: int) -> Any:
    """A copy with the model's dtype, and with a batch axis if it lacks one."""
    kind = onnx_type.removeprefix("tensor(").removesuffix(")")
    kind = _DTYPES.get(kind, kind)
    if not onnx_type.startswith("tensor(") or kind not in np.sctypeDict:
        return value
    if isinstance(value, str) and kind != "object":  # a cell of a CSV file, or a line of text
        try:
            value = json.loads(value) if value.startswith(("[", "t", "f")) else (int if "int" in kind else float)(value)
        except ValueError:
            raise ValueError(
                f"input {name!r} takes {kind}, not the text {value!r:.60}; add a preprocess function"
            ) from None
    array = np.array(value)
    if kind != "object" and array.dtype != kind:
        with np.errstate(invalid="ignore"):
            cast = array.astype(kind) if array.dtype.kind in "fiub" else None
        if cast is None or (cast.dtype.kind != "f" and not np.array_equal(cast, array)):
            raise ValueError(f"input {name!r} takes {kind}, which {value!r:.60} is not")
        array = cast
    return array[None] if array.ndim == rank - 1 else array.reshape((1,) * rank) if array.size == 1 and rank else array
