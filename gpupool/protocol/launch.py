"""Starts one of gpupool's processes by exec, so that it inherits nothing that the parent initialised."""

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

from msgspec import msgpack

from gpupool.protocol.limits import naming_limits
from gpupool.protocol.messages import Record, pack

Setup = TypeVar("Setup", bound=Record)


@naming_limits()
def launch(
    module: str, setup: Record, path: Sequence[str | bytes] | None = None, **popen_options: Any
) -> subprocess.Popen[bytes]:
    """Runs `module.main()` in a new interpreter with this one's flags, and by default its `sys.path`."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    program = f"import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main()"
    path = path or [entry for entry in sys.path if isinstance(entry, str)]
    # A file, not arguments: the setup holds secrets, and any user can read a command line.
    with open(os.memfd_create("gpupool-setup"), "w+b") as stdin:
        stdin.write(pack(setup))
        stdin.seek(0)
        return subprocess.Popen([sys.executable, *flags, "-c", program, *path], stdin=stdin, **popen_options)


def read_setup(kind: type[Setup]) -> Setup:
    setup = msgpack.decode(sys.stdin.buffer.read(), type=kind)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return setup
