"""Starts one of gpupool's processes by exec, so that it inherits nothing that the parent initialised."""

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

from msgspec import msgpack

from gpupool.errors import StartupError
from gpupool.protocol.host import create_memfd, naming_limits
from gpupool.protocol.messages import Record, pack

Setup = TypeVar("Setup", bound=Record)


@naming_limits()
def launch(
    module: str, setup: Record, path: Sequence[str | bytes] | None = None, **popen_options: Any
) -> subprocess.Popen[bytes]:
    """Runs `module.main()` in a new interpreter with this one's flags, and by default its `sys.path`."""
    require_gil()
    python = _interpreter()
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    flags += ["-X", "gil=1"] if "t" in sys.abiflags else []  # here, an import may have turned the GIL on
    program = f"import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main()"
    path = path or [entry for entry in sys.path if isinstance(entry, str)]
    # A file, not arguments: the setup holds secrets, and any user can read a command line.
    with open(create_memfd("gpupool-setup"), "w+b") as stdin:
        stdin.write(pack(setup))
        stdin.seek(0)
        return subprocess.Popen([python, *flags, "-c", program, *path], stdin=stdin, **popen_options)


def require_gil() -> None:
    """Refuses a free-threaded Python whose GIL is off. Threads share a socket, and only the GIL keeps them apart."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise StartupError("gpupool needs the GIL, which is off in this free-threaded Python. Set PYTHON_GIL=1.")


def _interpreter() -> str:
    """Finds Python. In a server that embeds it, such as uWSGI, `sys.executable` is that server's own program."""
    if getattr(sys, "frozen", False) or "__compiled__" in globals():  # the second is Nuitka's mark
        raise StartupError(
            "gpupool cannot start workers from a frozen program, such as PyInstaller makes: it has no Python "
            "interpreter to run, and would start itself again. Ship a Python environment with the program instead."
        )
    name = "python{}.{}{}".format(*sys.version_info[:2], sys.abiflags)
    installed = [os.path.join(prefix, "bin", name) for prefix in (sys.exec_prefix, sys.base_exec_prefix)]
    is_python = "python" in os.path.basename(os.path.realpath(sys.executable or os.devnull))
    for candidate in [sys.executable, *installed] if is_python else installed:
        if os.access(candidate, os.X_OK):
            return candidate
    raise StartupError(
        f"there is no Python to start workers with: sys.executable is {sys.executable!r}, and {installed[0]} is "
        "missing. Set sys.executable to the interpreter of this environment (in uWSGI, with py-sys-executable)."
    )


def read_setup(kind: type[Setup]) -> Setup:
    """Reads, in the new process, the setup that `launch` gave it. Its standard input is then empty."""
    setup = msgpack.decode(sys.stdin.buffer.read(), type=kind)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return setup
