"""The function and definitions of each call or map, unpickled once in this worker."""

from typing import Any

from gpupool.protocol.messages import Part
from gpupool.worker.namespace import Namespace, Scope
from gpupool.worker.transfer import Transfer

_MOST_CONSTANTS = 64


class Task:
    __slots__ = ("error", "function", "scope", "unread")

    def __init__(self) -> None:
        self.unread: list[bytes] = []
        self.scope = Scope()
        self.function: Any = None
        self.error: bytes | None = None  # kept, so that a failing import is tried once and not for each chunk


class Tasks:
    def __init__(self, namespace: Namespace, transfer: Transfer) -> None:
        self._namespace = namespace
        self._transfer = transfer
        self._plain = Task()  # for a method call that brings no definitions
        self._maps: dict[tuple[int, int], Task] = {}
        self.constants: dict[bytes, tuple[Scope, Any]] = {}  # functions that single calls keep sending

    def receive(self, part: Part) -> Task:
        """Also for a dispatch that was taken back, as a map's preludes are not sent again."""
        if part.map_id is None:
            if not part.preludes:
                return self._plain
            task = Task()
        elif (known := self._maps.get((part.segment, part.map_id))) is not None:
            task = known
        else:
            task = self._maps[part.segment, part.map_id] = Task()
        task.unread += part.preludes
        return task

    def drop_map(self, segment: int, map_id: int) -> None:
        del self._maps[segment, map_id]

    def read(self, task: Task, segment: int) -> None:
        while task.unread:
            data = task.unread.pop(0)
            scope, function = self.constants.get(data) or self._unpickle(segment, data)
            task.scope.definitions += scope.definitions
            task.scope.bindings |= scope.bindings
            task.scope.residents |= scope.residents
            if function is not None:
                task.function, task.scope.has_function = function, True

    def _unpickle(self, segment: int, data: bytes) -> tuple[Scope, Any]:
        prelude, scope = self._transfer.decode(segment, data), Scope()
        self._namespace.extend(scope, prelude)
        function = None if prelude.function is None else self._namespace.unpickle_function(scope, prelude.function)
        if prelude.is_constant:
            if len(self.constants) >= _MOST_CONSTANTS:
                self.constants.clear()
            self.constants[data] = scope, function
        return scope, function
