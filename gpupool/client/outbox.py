"""Sends a process's messages to the coordinator, from any thread, and never waits for another thread.

A sender adds its message, and then sends all that is there if no other thread is sending. That other thread
looks again when it is done. So messages travel together under load, and a lone one goes at once.

A finaliser, a signal handler or Ctrl-C may come between any two steps. So a message is removed only after it
has been sent, and may be sent twice: the coordinator knows it by its serial number, and acts on it once.
"""

import _thread
from collections.abc import Callable
from itertools import count

from msgspec import Raw

from gpupool.protocol import zeromq
from gpupool.protocol.messages import MAX_MESSAGE, Record, pack


class Outbox:
    def __init__(self, socket: zeromq.Socket, on_lost: Callable[[], None]) -> None:
        self._socket = socket
        self._on_lost = on_lost
        self._serials = count(1)  # 0 is the greeting's
        self._unsent: dict[int, Raw] = {}
        self._sender: dict[None, int] = {}  # the thread that may use the socket; `setdefault` takes that in one step
        self._is_closed = False

    def post(self, message: Record, most_held: int = 0) -> None:
        """It may wait for company until the next `flush`, or until `most_held` messages are waiting."""
        packed = Raw(pack(message))
        self._unsent[next(self._serials)] = packed
        if len(self._unsent) >= most_held:
            self.flush()

    def flush(self) -> None:
        me, sender = _thread.get_ident(), self._sender
        if sender.get(None) == me:  # this has interrupted its own thread's sending, which cannot go on before it
            self._send()
            return
        try:
            self._send_while_free(me)
        except BaseException:
            self._send_while_free(me)  # other threads have left their messages to this one
            raise

    def close(self) -> None:
        """The socket is closed by whichever thread is using it."""
        self._is_closed = True
        self.flush()

    def _send_while_free(self, me: int) -> None:
        sender = self._sender
        while (self._unsent or self._is_closed) and sender.setdefault(None, me) == me:
            try:
                self._send()
                if self._is_closed:
                    self._socket.context.destroy()
                    return
            finally:
                sender.pop(None)
        if sender.get(None) == me:
            sender.pop(None)

    def _send(self) -> None:
        messages = self._unsent.copy()
        if messages and not self._is_closed:
            self._send_part(messages)
        for serial in messages:
            self._unsent.pop(serial, None)

    def _send_part(self, messages: dict[int, Raw]) -> None:
        if len(data := pack(messages)) > MAX_MESSAGE and len(messages) > 1:
            for serial, message in messages.items():
                self._send_part({serial: message})
        elif not zeromq.send(self._socket, data):
            self._on_lost()
