"""Reads the memory and use of GPUs."""

import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

# NVML is asked through `nvidia-smi`, so that no NVIDIA library enters this process.
_QUERY = ["nvidia-smi", "--query-gpu=uuid,memory.used,memory.total,utilization.gpu", "--format=csv,noheader,nounits"]
_UNITS = (2**20, 2**20, 0.01)  # it answers in MiB, MiB and percent
_PATIENCE = 5.0  # seconds


@dataclass(frozen=True)
class GpuStats:
    """A whole GPU, with every process that uses it. A figure that it does not report is None."""

    device: str
    memory_used: float | None  # bytes
    memory_total: float | None  # bytes
    utilization: float | None  # the share of the last moments in which a kernel was running


def read_gpus(uuids: Mapping[str, str]) -> list[GpuStats]:
    """Takes each device's UUID, as NVML may number the GPUs differently from CUDA."""
    if not uuids:
        return []
    try:
        output = subprocess.run(_QUERY, capture_output=True, text=True, timeout=_PATIENCE, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = [line.split(", ") for line in output.splitlines()]
    figures = {row[0]: list(map(_figure, row[1:], _UNITS)) for row in rows if len(row) == 4}
    return [GpuStats(device, *figures[uuid]) for device, uuid in uuids.items() if uuid in figures]


def _figure(text: str, unit: float) -> float | None:
    return int(text) * unit if text.isdecimal() else None
