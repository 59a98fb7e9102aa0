"""A baseline is one of the worker's objects, with the marks that it had before the worker's code could change it.

If the caller sends an object with the same marks, the caller has changed nothing, and the worker keeps its own object.
Baselines serve where there are no versions to compare: for a module's object, and for the initializer's work, which
another process of a shared pool may send again. Nowhere else does a worker compare contents.
"""

from collections import defaultdict
from collections.abc import Callable, Container
from itertools import chain
from typing import Any

from gpupool.values.marks import Marker
from gpupool.values.objects import is_constant, reached_from
from gpupool.worker.replicas import Replica


class _Snapshot:
    """The marks of a replica's items. An item is a key with its entry, unless both are constants."""

    def __init__(self, replica: Replica, stand_in: Callable[[int], object]) -> None:
        marker = Marker(stand_in)
        self.items = [item for item in replica.contents().items() if not all(map(is_constant, item))]
        self.marks: list[object] = []
        self.insides: list[list[object]] = []  # the objects in each item, in the order that they were marked in
        for item in self.items:
            start = len(marker.held)
            self.marks.append(marker.mark(item))
            self.insides.append(marker.held[start:])
        self.keys = [key for key, _ in self.items]
        self.sharers = marker.sharers.__getitem__


class Baseline:
    def __init__(self, replica: Replica, stand_in: Callable[[int], object]) -> None:
        """See `Marker` for `stand_in`."""
        self.replica, self._stand_in = replica, stand_in
        self._then = _Snapshot(replica, stand_in)

    def changed_keys(self) -> set[Any]:
        """The keys whose entries this worker has changed in place."""
        then, now = self._then, _Snapshot(self.replica, self._stand_in)
        return {key for key, before, after in zip(then.keys, then.marks, now.marks, strict=True) if before != after}

    def reuse_in(self, new: Replica, keys: Container[Any] | None = None, is_unchanged: bool = False) -> set[int]:
        """Puts the worker's own objects into a new replica, in each entry that the caller has not changed.

        `keys` limits that to some entries. With `is_unchanged` it is done for every entry whatever the marks say, as a
        copy's marks can differ from its original's.

        It returns the ids of the worker's objects that the caller has changed in place, and that a copy now replaces.
        """
        own, callers = self._then, _Snapshot(new, self._stand_in)
        unpaired = defaultdict(list)
        for position, mark in reversed(list(enumerate(own.marks))):
            unpaired[mark].append(position)
        # For each of the caller's unchanged items, the position of the worker's item with the same mark.
        pairs = {
            position: unpaired[mark].pop()
            for position, (key, mark) in enumerate(zip(callers.keys, callers.marks, strict=True))
            if unpaired[mark] and new.serials.get(key) == self.replica.serials.get(key)
        }
        wanted = [position for position, key in enumerate(callers.keys) if keys is None or key in keys]
        changed = reached_from(set(range(len(callers.keys))) - pairs.keys(), callers.sharers)
        # Each group is some of the caller's objects, and the worker's that replace them, in the same order.
        groups = list(zip(callers.items, own.items, strict=False)) if is_unchanged else []
        for position in reached_from(wanted, callers.sharers) - changed:
            groups += [(callers.items[position], own.items[pairs[position]])]
            groups += [(callers.insides[position], own.insides[pairs[position]])]  # type: ignore[list-item]
        twins = {id(copy): twin for group in groups for copy, twin in zip(*group, strict=False)}
        for each in reached_from([new], lambda each: each.needs):
            each.substitute(twins)
        present = {key for key in callers.keys if key not in new.serials}
        before = {
            id(each) for key, inside in zip(own.keys, own.insides, strict=True) if key in present for each in inside
        }
        return before.difference(map(id, chain(twins.values(), *callers.insides)))
