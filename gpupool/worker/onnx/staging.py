"""Page-locked memory, which a CUDA device copies at full speed. A worker has one store of it for all its sessions.

- A block is lent as an array, and comes back only when no view of that array is left. So nothing that can still be
  read is ever reused or freed.
- Lending takes no lock and calls no driver, so any thread may do it during a run. If no block is idle, plain memory
  serves, and a block is allocated before the next run: an allocation would break a capture in progress.
- A caller's segment is never page-locked. Its owner gives pages back, and the GPU would go on reading the old ones.

Only the calls that come through the pipeline are staged, as a task's own code may keep its arrays. Their numeric
inputs are staged if they have at least `SMALLEST` bytes. Their outputs are staged if a graph gives them, or else as
`OutputBuffers` says. Past `MOST_BYTES`, or if the driver has no such memory to give, ordinary memory serves.
"""

import math
import time
import weakref
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool import context
from gpupool.model.interface import Signature
from gpupool.worker import cuda
from gpupool.worker.onnx.binding import has_numbers

MOST_BYTES = 512 << 20
SMALLEST = 64 << 10  # the driver sends a smaller array along with its command, from any memory
STALE_AFTER = 10.0  # seconds; freeing and allocating are slow, so only a block this long idle makes way for another
_MOST_SHAPES = 1024


class Staging:
    """Page-locked blocks whose sizes are powers of two. All are freed once no session or array refers to any."""

    def __init__(self) -> None:
        self._limit = MOST_BYTES
        self._sizes: dict[int, int] = {}  # of every block, by its address
        # By size, each idle block's address and when it came back, with the latest on the right.
        self._idle: dict[int, deque[tuple[int, float]]] = {1 << n: deque() for n in range(MOST_BYTES.bit_length())}
        self._missed: deque[int] = deque(maxlen=256)  # the sizes that no idle block had, since the last run
        weakref.finalize(self, _free, self._sizes).atexit = False  # at exit, a thread may still read a block

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """An array to fill, which is page-locked if it can be."""
        array = self._lend(shape, np.dtype(dtype))
        return np.empty(shape, dtype) if array is None else array

    def copy_in(self, value: Any) -> Any:
        """A page-locked copy of `value`, or `value` itself if it needs none or none can be had."""
        if not has_numbers(value) or (is_page_locked(value) and value.flags.c_contiguous):
            return value
        array = self._lend(value.shape, value.dtype)
        if array is None:
            return value
        np.copyto(array, value)
        return array

    def replenish(self) -> None:
        """Allocates a block for each request that found none idle. No run may be in progress on the device."""
        for _ in range(len(self._missed)):
            size = self._missed.popleft()
            if self._make_room(size):
                try:
                    address = cuda.allocate_page_locked(size)
                except OSError as error:
                    self._limit = sum(self._sizes.values())
                    context.warn(f"no more memory can be page-locked, so some copies will be slower: {error}")
                else:
                    self._sizes[address] = size
                    self._idle[size].append((address, time.monotonic()))

    def _lend(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any] | None:
        needed = int(math.prod(shape)) * dtype.itemsize
        size = 1 << (needed - 1).bit_length()
        if dtype.kind not in "fiub" or needed < SMALLEST or size > self._limit:
            return None
        try:
            address, _ = self._idle[size].pop()
        except IndexError:
            self._missed.append(size)
            return None
        return np.asarray(_Lease(self, self._idle[size], address, tuple(shape), dtype))

    def _make_room(self, size: int) -> bool:
        """Frees long-idle blocks until one of `size` fits within the limit, and says whether one does."""
        excess = sum(self._sizes.values()) + size - self._limit
        stale = time.monotonic() - STALE_AFTER
        for idle in self._idle.values():
            while excess > 0:
                try:
                    address, since = idle.popleft()
                except IndexError:
                    break
                if since > stale:
                    idle.appendleft((address, since))
                    break
                excess -= self._sizes.pop(address)
                cuda.free_page_locked(address)
        return excess <= 0


class _Lease:
    """The base of an array that lies in a block. NumPy keeps it alive for as long as any view of the array."""

    __slots__ = ("__array_interface__", "_address", "_idle", "_staging")

    def __init__(
        self,
        staging: Staging,
        idle: deque[tuple[int, float]],
        address: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> None:
        self._staging, self._idle, self._address = staging, idle, address
        self.__array_interface__ = {"version": 3, "data": (address, False), "shape": shape, "typestr": dtype.str}

    def __del__(self) -> None:
        self._idle.append((self._address, time.monotonic()))


def is_page_locked(array: NDArray[Any]) -> bool:
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(base, _Lease)


def _free(blocks: Mapping[int, int]) -> None:
    for address in blocks:
        cuda.free_page_locked(address)


_in_use: weakref.WeakSet[Staging] = weakref.WeakSet()  # the worker's staging, for as long as anything refers to it


def worker_staging() -> Staging:
    """The staging that this worker's sessions share."""
    staging = next(iter(_in_use), None) or Staging()
    _in_use.add(staging)
    return staging


class OutputBuffers:
    """Knows which runs of one model can write their outputs straight into staging.

    A run whose buffers do not fit is wasted. So a run gets buffers only if the model declares output shapes that follow
    from its inputs', such as `[rows, 1000]`, and an earlier run with the same input shapes has confirmed them. The
    engine uses this class only with ONNX Runtime 1.32 or later, which checks the size of a buffer.
    """

    def __init__(self, staging: Staging, signature: Signature) -> None:
        self._staging = staging
        self._declared = {arg.name: arg.shape for arg in signature.inputs + signature.outputs}
        # By `shape_key`, the outputs' shapes and dtypes; None where runs stay plain.
        self._forms: dict[Hashable, list[tuple[tuple[int, ...], np.dtype[Any]]] | None] = {}

    def buffers(self, key: Hashable) -> list[NDArray[Any]] | None:
        """Arrays for the outputs of a run with this `shape_key`, or None if it must run without."""
        forms = self._forms.get(key)
        return None if forms is None else [self._staging.empty(*form) for form in forms]

    def learn(self, key: Hashable, names: Sequence[str], feed: Mapping[str, Any], outputs: Sequence[Any]) -> None:
        """Notes the outputs of a run without buffers. If the key has been seen before, it gets none from now on."""
        if key in self._forms:
            self._forms[key] = None
            return
        if len(self._forms) >= _MOST_SHAPES:
            del self._forms[next(iter(self._forms))]
        sizes: dict[object, int] = {}  # of the inputs' dimensions, by name
        for name, array in feed.items():
            sizes.update(zip(self._declared.get(name, ()), array.shape, strict=False))
        sizes.pop(None, None)  # dimensions that have no name need not be equal

        def is_as_declared(name: str, output: Any) -> bool:
            declared = [sizes.get(axis, axis) for axis in self._declared[name]]
            return has_numbers(output) and list(output.shape) == declared

        is_worthwhile = all(map(is_as_declared, names, outputs)) and any(each.nbytes >= SMALLEST for each in outputs)
        self._forms[key] = [(output.shape, output.dtype) for output in outputs] if is_worthwhile else None
