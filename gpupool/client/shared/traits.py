"""The traits that must be the same in the processes of a server, if they are to share a pool."""

import hashlib
import os
from collections.abc import Iterable

from msgspec.structs import asdict

from gpupool.protocol.messages import PoolSetup, Traits, pack

SERVER_PREFIX_LENGTH = 16  # characters at the start of a key, which stand for the server or the name

USER = "the user"
_PROGRAM, _DIRECTORY = "the program", "the current directory"
_MOST_NAMED = 8
_WAYS_OUT = {
    "the variable ": "list the variables that the workers do not need in GPUPOOL_IGNORE",
    "the option ": "give shared() the same options everywhere, or give this pool a name if it is meant to be apart",
    "sys.": "give every process the same Python and sys.path before its first load",
    _DIRECTORY: "change the directory before the first load, in every process",
    USER: "change the user before the first load, or start gunicorn with -c python:gpupool.gunicorn",
}


def traits_of(setup: PoolSetup, variables: Iterable[bytes]) -> Traits:
    """A pool's traits, with these of its variables."""
    server = setup.inheritance.server
    options = {name: getattr(setup, name) for name in ("processes", "devices", "threads")} | asdict(setup.limits)
    options |= {"env": sorted(setup.env.items()), "initializer": setup.initializer_digest}
    options["maxtasksperchild"] = options.pop("max_tasks")
    path = [entry for entry in server.path if entry not in server.empty_folders]
    values = {
        _DIRECTORY: server.directory,
        "sys.executable": server.executable,
        "sys.path": path,
        **{f"sys.path's {_text(entry)}": True for entry in path},
        **{f"the option {name}": value for name, value in options.items()},
        **{f"the variable {_text(name)}": server.environment.get(name) for name in variables},
    }
    return {name: pack(value) for name, value in values.items()}


def pool_key(name: str | None, setup: PoolSetup, traits: Traits) -> str:
    """Processes whose keys are equal share a pool."""
    if name is not None:  # containers that share the host's network see the same names
        return _digest([name, os.stat("/proc/self/ns/pid").st_ino])
    return _digest(setup.inheritance.server.process)[:SERVER_PREFIX_LENGTH] + _digest(sorted(traits.items()))


def with_program(traits: Traits, setup: PoolSetup) -> Traits:
    """Adds the name of the program, which never keeps pools apart, for `differences`."""
    return traits | {_PROGRAM: pack(setup.inheritance.argv[:1])}


def differences(traits: Traits, others: Traits) -> list[str]:
    """The traits in which two pools differ. There are none to tell of if they are two apps under one supervisor."""
    names = {name for name, _ in traits.items() ^ others.items()}
    if names >= {_PROGRAM, _DIRECTORY}:
        return []
    names_a_folder = any(name.startswith("sys.path's") for name in names)
    return sorted(names - {_PROGRAM, "sys.path" if names_a_folder else ""})


def explain(names: list[str]) -> str:
    """Says in which traits two pools differ, and how to have only one."""
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    ways = [way for start, way in _WAYS_OUT.items() if any(name.startswith(start) for name in names)]
    return f"it differs from the running one in {', '.join(names[:_MOST_NAMED])}{more}. To share, {'; and '.join(ways)}"


def _text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")


def _digest(value: object) -> str:
    return hashlib.sha256(pack(value)).hexdigest()[:24]
