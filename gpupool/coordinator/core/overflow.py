"""Keeps a map's large results from outrunning its caller, who cannot know their size when it sends the items.

Once a map has had `LOAN_SLICE` bytes of results since its caller last asked for more, its waiting items are set
aside. The caller is told, and resumes as many as it has room for, earliest first. It does no I/O.
"""

from collections.abc import Callable
from operator import attrgetter

from gpupool.coordinator.core.calls import Calls
from gpupool.coordinator.core.state import Command, MapState, Piece, Send
from gpupool.protocol.messages import LOAN_SLICE, Failure, Resume, SetAside


class Overflow:
    def __init__(self, calls: Calls, outbox: list[Command]) -> None:
        self._calls = calls
        self._outbox = outbox

    def after_results(self, its_map: MapState) -> None:
        if its_map.lent > LOAN_SLICE:
            self._set_aside(its_map)

    def after_submit(self, its_map: MapState) -> None:
        its_map.lent = 0
        if its_map.has_aside:  # the new items must not overtake those
            self._set_aside(its_map)

    def resume(self, its_map: MapState, request: Resume) -> None:
        its_map.lent, wanted = 0, request.items
        for piece in [piece for call in its_map.calls for piece in sorted(call.aside, key=attrgetter("start"))]:
            if not wanted:
                return
            call = piece.call
            call.aside.remove(piece)
            if len(piece) > wanted:
                call.aside.append(Piece(call, piece.start + wanted, piece.stop, piece.limit))
                piece.stop = piece.start + wanted
            wanted -= len(piece)
            piece.limit = min(piece.limit, request.at_once)
            self._calls.requeue(piece, next_in_line=False)
        its_map.has_aside = any(call.aside for call in its_map.calls)

    def refuse(self, is_usable: Callable[[int], bool], failure: Failure) -> None:
        """Fails what is aside for a resident that is being unloaded, which must not wait for a map's reader."""
        for call in [call for call in self._calls.open if call.aside]:
            if (resident := call.request.target.resident) is not None and not is_usable(resident):
                self._calls.fail_queued(call, failure)

    def _set_aside(self, its_map: MapState) -> None:
        pieces = [piece for call in its_map.calls for piece in call.queued]
        for piece in pieces:
            self._calls.set_aside(piece)
        if pieces:
            its_map.has_aside, call = True, pieces[0].call
            assert call.request.map_id is not None
            self._outbox.append(Send(call.caller.peer, SetAside(call.request.map_id, sum(map(len, pieces)))))
