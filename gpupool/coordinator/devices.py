"""Finds the GPUs, assigns the workers to them in rotation, and makes each worker's environment."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpupool.protocol.host import usable_cores
from gpupool.protocol.journal import CaptureNote
from gpupool.protocol.messages import PoolSetup

_VISIBLE = b"CUDA_VISIBLE_DEVICES"
_PIP_LIBRARIES = ("nvidia/*/lib", "tensorrt_libs")  # where pip puts those of CUDA and of TensorRT
# ONNX Runtime ignores OMP_NUM_THREADS. Its own variable also reaches libraries that build their own sessions.
_THREAD_VARIABLES = (
    b"ORT_INTRA_OP_NUM_THREADS",
    b"OMP_NUM_THREADS",
    b"NUMBA_NUM_THREADS",
    b"OPENCV_FOR_THREADS_NUM",
    b"RAYON_NUM_THREADS",
)
# These libraries obey OMP_NUM_THREADS unless their own variable is set.
_OUTRANKING_OMP = (b"OPENBLAS_NUM_THREADS", b"GOTO_NUM_THREADS", b"MKL_NUM_THREADS", b"NUMEXPR_NUM_THREADS")


class DeviceError(Exception):
    """The devices that the pool was asked for cannot be had."""


@dataclass(frozen=True)
class Placement:
    """Where a pool's workers run, and what they start with."""

    devices: list[str]  # one for each worker
    no_gpu_reason: str | None  # why they run on the CPU, if they do
    _environment: dict[bytes, bytes]
    uuids: dict[str, str]  # of the GPUs among the devices
    capture_note: CaptureNote = field(default_factory=CaptureNote.create)

    def environment(self, device: str) -> dict[bytes, bytes]:
        """Returns a worker's environment. CUDA_VISIBLE_DEVICES does not nest, so its entry replaces the list."""
        return {**self._environment, _VISIBLE: os.fsencode(device.partition(":")[2])}


def place_workers(setup: PoolSetup, is_abandoned: Callable[[], bool]) -> Placement:
    """Chooses each worker's device and environment. A wait for the driver ends once `is_abandoned()` is true."""
    gpus, uuids, reason = _choose_gpus(setup, is_abandoned)
    cores = usable_cores()
    processes = setup.processes or len(gpus) or (1 if setup.sharing else cores)
    threads = dict.fromkeys(_THREAD_VARIABLES, b"%d" % (setup.threads or max(1, cores // processes)))
    # What the user has exported beats our default, but not an explicit `threads`.
    overruled = (*_THREAD_VARIABLES, *_OUTRANKING_OMP) if setup.threads else ()
    inherited = threads | {name: value for name, value in os.environb.items() if name not in overruled}
    devices = [f"cuda:{gpus[index % len(gpus)]}" if gpus else "cpu" for index in range(processes)]
    # ONNX Runtime's telemetry starts a thread that makes a forked process hang at exit.
    environment = {b"ORT_DISABLE_TELEMETRY": b"1", **inherited, **setup.env}
    # So that CUDA is found by libraries that build their own sessions too. The user's own folders come first.
    found = (folder for entry in sys.path for pattern in _PIP_LIBRARIES for folder in Path(entry).glob(pattern))
    folders = list(map(os.fsencode, found)) if gpus else []
    if folders:
        environment[b"LD_LIBRARY_PATH"] = b":".join(filter(None, [environment.get(b"LD_LIBRARY_PATH"), *folders]))
    uuids = {device: uuids[device] for device in devices if device in uuids}
    return Placement(devices, None if gpus else reason, environment, uuids)


def _choose_gpus(setup: PoolSetup, is_abandoned: Callable[[], bool]) -> tuple[list[str], dict[str, str], str]:
    """Returns the GPUs' entries in CUDA_VISIBLE_DEVICES, each device's UUID, and what to say if there are none."""
    if setup.devices == "cpu":
        return [], {}, "the pool has devices='cpu'"
    environment = {**os.environb, **setup.env}
    found = _count_gpus(environment, setup.limits.startup_timeout, is_abandoned)
    listed = os.fsdecode(environment[_VISIBLE]) if _VISIBLE in environment else None
    setting = "CUDA_VISIBLE_DEVICES is " + ("not set" if listed is None else repr(listed))
    if found.broken:
        raise DeviceError(f"{found.reason}; {setting}. Check `nvidia-smi`, or pass devices='cpu'.")
    entries = [str(n) for n in range(found.count)] if listed is None else listed.split(",")
    visible = [entry.strip() for entry in entries[: found.count]]  # a bad entry ends CUDA's list
    if setup.devices != "auto" and not visible:
        raise DeviceError(f"devices={setup.devices!r} needs a GPU, but none is visible: {found.reason}; {setting}")
    uuids = {f"cuda:{entry}": uuid for entry, uuid in zip(visible, found.uuids, strict=False)}
    if isinstance(setup.devices, str):
        return visible, uuids, f"{found.reason}; {setting}"
    if max(setup.devices) >= len(visible):
        raise DeviceError(
            f"devices={setup.devices} asks for position {max(setup.devices)}, but the visible GPUs are at "
            f"positions 0 to {len(visible) - 1}; {setting}"
        )
    return [visible[position] for position in setup.devices], uuids, ""


@dataclass(frozen=True)
class _Found:
    """What probe.py has learnt from the driver."""

    count: int
    broken: bool  # there is a driver, but it does not work
    reason: str  # what the driver answered, for an error message
    uuids: list[str] = field(default_factory=list)


def _count_gpus(environment: dict[bytes, bytes], timeout: float, is_abandoned: Callable[[], bool]) -> _Found:
    """Asks the driver. A list with MIG slices is tried entry by entry, as an older driver shows only one slice."""
    entries = [entry.strip() for entry in environment.get(_VISIBLE, b"").split(b",")]
    if not any(entry.startswith(b"MIG-") for entry in entries):
        return _probe(environment, timeout, is_abandoned)
    uuids: list[str] = []
    for count, entry in enumerate(entries):
        found = _probe({**environment, _VISIBLE: entry}, timeout, is_abandoned)
        if not found.count:
            return replace(found, count=count, uuids=uuids)
        uuids += found.uuids
    return replace(found, count=len(entries), uuids=uuids)


def _probe(environment: dict[bytes, bytes], timeout: float, is_abandoned: Callable[[], bool]) -> _Found:
    command = [sys.executable, "-P", "-S", str(Path(__file__).with_name("probe.py"))]
    probe = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline and not is_abandoned():
        try:
            output = probe.communicate(timeout=0.1)[0]
        except subprocess.TimeoutExpired:
            continue
        if probe.returncode:
            return _Found(0, True, f"asking the NVIDIA driver crashed with status {probe.returncode}")
        return _Found(**json.loads(output.splitlines()[-1]))
    probe.kill()
    return _Found(0, True, f"the NVIDIA driver did not answer within startup_timeout ({timeout:g} s)")
