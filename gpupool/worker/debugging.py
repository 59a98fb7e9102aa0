"""Makes `breakpoint()` open pdb on the caller's terminal. A worker has no standard input of its own."""

import fcntl
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from gpupool.protocol.messages import Listener

_NO_TERMINAL = (
    "breakpoint() ran in a gpupool worker, and the process that made this call has no terminal as its standard "
    "input. Run that process from a terminal; or call the function or build the object directly, outside the pool; "
    "or set PYTHONBREAKPOINT to a remote debugger's hook, or to 0."
)


class Debugging:
    """Opens and closes the debugger. `audience` gives the callers that the running code works for."""

    def __init__(self, audience: Callable[[], list[tuple[int, Listener]]]) -> None:
        self._audience = audience
        self.session: ExitStack | None = None  # from a call's first breakpoint until that call ends

    def install(self) -> None:
        sys.breakpointhook = self._stop

    def end(self) -> None:
        """Closes the debugger as its call ends, so that stepping stops and other workers can have the terminal."""
        session, self.session = self.session, None
        if session is not None:
            sys.settrace(None)
            session.close()

    def _stop(self, *args: Any, **kwargs: Any) -> Any:
        if os.environ.get("PYTHONBREAKPOINT"):
            return sys.__breakpointhook__(*args, **kwargs)
        import pdb  # slow to import

        self.end()
        terminal = next((listener.terminal for _, listener in self._audience() if listener.terminal), None)
        if terminal is None:
            raise RuntimeError(_NO_TERMINAL)
        self.session = session = ExitStack()
        reader = session.enter_context(os.fdopen(os.open(terminal, os.O_RDONLY | os.O_NOCTTY)))
        writer = session.enter_context(os.fdopen(os.open(terminal, os.O_WRONLY | os.O_NOCTTY), "w"))
        fcntl.flock(reader, fcntl.LOCK_EX)  # one worker's debugger at a time
        debugger = pdb.Pdb(stdin=reader, stdout=writer, skip=["gpupool.*"], nosigint=True)
        debugger.use_rawinput = False
        if header := kwargs.get("header"):
            debugger.message(header)
        return debugger.set_trace(sys._getframe(1))
