"""Checks a pool's options, so that a wrong one fails in the caller, by name, before anything starts."""

import math
import multiprocessing
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from gpupool.checks import seconds, whole
from gpupool.protocol.messages import Inheritance, Limits, PoolSetup, Server

_MAX_PENDING = 1_000_000
_STARTUP_TIMEOUT = 600.0
_MAX_PROCESSES = 4096


class PoolOptions(TypedDict, total=False):
    """The keyword options of `Pool`, whose docstring explains them."""

    devices: str | Sequence[int]
    threads: int | None
    env: Mapping[str, str] | None
    timeout: float | None
    startup_timeout: float
    retries: int | None
    max_pending: int
    queue_timeout: float | None
    max_memory: int | None
    idle_timeout: float | None
    unload_after: float | None


def make_setup(processes: int | None, maxtasksperchild: int | None, options: PoolOptions, server: Server) -> PoolSetup:
    """Gives the coordinator's setup. Its address and descriptors are left for the launch to fill in."""
    if unknown := options.keys() - PoolOptions.__annotations__.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(PoolOptions.__annotations__)}")
    limits = Limits(
        max_tasks=whole("maxtasksperchild", maxtasksperchild),
        max_memory=whole("max_memory (in bytes)", options.get("max_memory")),
        timeout=seconds("timeout", options.get("timeout")),
        startup_timeout=seconds("startup_timeout", options.get("startup_timeout", _STARTUP_TIMEOUT)) or math.inf,
        idle_timeout=seconds("idle_timeout", options.get("idle_timeout")),
        retries=whole("retries", options.get("retries"), least=0),
        max_pending=whole("max_pending", options.get("max_pending")) or _MAX_PENDING,
        queue_timeout=seconds("queue_timeout", options.get("queue_timeout")),
        unload_after=seconds("unload_after", options.get("unload_after")),
    )
    return PoolSetup(
        address="",
        lifeline_fd=-1,
        initializer_fd=None,
        processes=whole("processes", processes, most=_MAX_PROCESSES),
        devices=_devices(options.get("devices", "auto")),
        threads=whole("threads", options.get("threads")),
        env=_environment(options.get("env") or {}),
        limits=limits,
        inheritance=inheritance(server),
    )


def inheritance(server: Server) -> Inheritance:
    """Gives what a new pool's workers take over from this process, as forked ones would."""
    argv = [os.fsencode(str(argument)) for argument in sys.argv]
    return Inheritance(argv, bytes(multiprocessing.current_process().authkey), server)


def parse_devices(name: str, text: str) -> str | list[int]:
    """Reads the `devices` option from a variable or a command line. `name` says which, for the error."""
    if text in ("auto", "cuda", "cpu"):
        return text
    positions = [position.strip() for position in text.split(",")]
    if not all(position.isdecimal() for position in positions):
        raise ValueError(f"{name} must be auto, cuda, cpu or GPU positions such as 0,1, not {text!r}")
    return [int(position) for position in positions]


def _devices(devices: Any) -> str | list[int]:
    if isinstance(devices, str) and devices in ("auto", "cuda", "cpu"):
        return devices
    if isinstance(devices, list | tuple | range) and devices and None not in devices:
        return [whole("each of devices", position, least=0) or 0 for position in devices]
    raise ValueError(
        f"devices must be 'auto', 'cuda', 'cpu' or a list of GPU positions such as [0, 1], not {devices!r}"
    )


def _environment(env: Any) -> dict[bytes, bytes]:
    if not isinstance(env, Mapping):
        raise TypeError(f"env must be a dict of strings, not {type(env).__name__}")
    for name, value in env.items():
        if not isinstance(name, str) or not isinstance(value, str | os.PathLike):
            raise TypeError(f"env must map strings to strings, but has {name!r}: {type(value).__name__}")
        if not name or "=" in name or "\0" in f"{name}{value}":
            raise ValueError(f"env cannot set the variable {name!r}")
    return {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
