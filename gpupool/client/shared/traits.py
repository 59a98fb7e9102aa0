"""Says which processes share a pool, and how two pools differ.

A *trait* is one thing that must be equal in processes that share a pool, such as an option or a variable. A pool's
*key* is a digest of its server and its traits, or of its name.
"""

import hashlib
import os
from collections.abc import Iterable

from msgspec.structs import asdict

from gpupool.protocol.messages import PoolSetup, Traits, pack

KEY_PREFIX_LENGTH = 16  # the characters at the start of a key that stand for the server or the name

USER, CONTAINER = "the user", "the PID namespace"
_PROGRAM, _DIRECTORY = "the program", "the current directory"
_MOST_NAMED = 8  # traits in one message
# By the start of a trait's name, what to do about a difference in it.
_WAYS_OUT = {
    "the variable ": "list the variables that the workers do not need in GPUPOOL_IGNORE",
    "the option ": "give shared() the same options everywhere, or give this pool a name if it is meant to be apart",
    "sys.": "give every process the same Python and sys.path before its first load",
    _DIRECTORY: "change the directory before the first load, in every process",
    USER: "change the user before the first load, or start gunicorn with -c python:gpupool.gunicorn",
    CONTAINER: "run the programs that use this name in one container",
}


def traits_of(setup: PoolSetup, variables: Iterable[bytes]) -> Traits:
    """Returns a pool's traits. Of its environment, only `variables` are included."""
    server = setup.inheritance.server
    options = {name: getattr(setup, name) for name in ("processes", "devices", "threads")} | asdict(setup.limits)
    options |= {"env": sorted(setup.env.items()), "initializer": setup.initializer_digest}
    options["maxtasksperchild"] = options.pop("max_tasks")
    path = [entry for entry in server.path if entry not in server.empty_folders]
    values = {
        _DIRECTORY: server.directory,
        "sys.executable": server.executable,
        "sys.path": path,
        **{f"sys.path's {_text(entry)}": True for entry in path},  # so that a message can name the folder
        **{f"the option {name}": value for name, value in options.items()},
        **{f"the variable {_text(name)}": server.environment.get(name) for name in variables},
    }
    return {name: pack(value) for name, value in values.items()}


def pool_key(name: str | None, setup: PoolSetup, traits: Traits) -> str:
    """Processes whose keys are equal share a pool."""
    if name is not None:  # containers that share a network see each other's sockets, but not each other's files
        return _digest(name)[:KEY_PREFIX_LENGTH] + _digest(os.stat("/proc/self/ns/pid").st_ino)
    return _digest(setup.inheritance.server.process)[:KEY_PREFIX_LENGTH] + _digest(sorted(traits.items()))


def with_program(traits: Traits, setup: PoolSetup) -> Traits:
    """Adds the program's name, which `differences` needs. That name is not part of a key."""
    return traits | {_PROGRAM: pack(setup.inheritance.argv[:1])}


def differences(traits: Traits, others: Traits) -> list[str]:
    """Names the traits in which two pools differ.

    Programs that differ in both name and directory are two apps under one supervisor, so nothing is reported for them.
    """
    names = {name for name, _ in traits.items() ^ others.items()}
    if names >= {_PROGRAM, _DIRECTORY}:
        return []
    if any(name.startswith("sys.path's") for name in names):
        names.discard("sys.path")  # which is worth naming only if the folders differ just in their order
    return sorted(names - {_PROGRAM})


def explain(names: list[str]) -> str:
    """Says in which traits two pools differ, and how to have only one."""
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    ways = [way for start, way in _WAYS_OUT.items() if any(name.startswith(start) for name in names)]
    return f"it differs from the running one in {', '.join(names[:_MOST_NAMED])}{more}. To share, {'; and '.join(ways)}"


def _text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")


def _digest(value: object) -> str:
    return hashlib.sha256(pack(value)).hexdigest()[:24]
