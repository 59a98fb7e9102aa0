"""Reads the memory and use of GPUs."""

import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

# NVML is asked through `nvidia-smi`, so that no NVIDIA library enters this process.
_QUERY = ["nvidia-smi", "--query-gpu=uuid,memory.used,memory.total,utilization.gpu", "--format=csv,noheader,nounits"]
_PATIENCE = 5.0


@dataclass(frozen=True)
class GpuStats:
    """A whole GPU, with every process that uses it. A figure that it does not report is None."""

    device: str
    memory_used: float | None  # bytes
    memory_total: float | None  # bytes
    utilization: float | None  # the share of the last moments in which a kernel was running


def read_gpus(uuids: Mapping[str, str]) -> list[GpuStats]:
    """Asks about the GPUs with these UUIDs, which are given by device. NVML need not number them as CUDA does."""
    if not uuids:
        return []
    try:
        output = subprocess.run(_QUERY, capture_output=True, text=True, timeout=_PATIENCE, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = {row[0]: row[1:] for line in output.splitlines() if len(row := line.split(", ")) == 4}
    return [
        GpuStats(device, *map(_figure, rows[uuid], (2**20, 2**20, 0.01)))
        for device, uuid in uuids.items()
        if uuid in rows
    ]


def _figure(text: str, unit: float) -> float | None:
    return int(text) * unit if text.isdecimal() else None
