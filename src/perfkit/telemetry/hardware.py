"""The machine that perfkit runs on, for repeating a run and for telling two runs apart."""

import contextlib
import platform
from pathlib import Path
from typing import Any

import psutil

from perfkit.telemetry.names import Metric
from perfkit.telemetry.nvml import NoGpuError, Nvml


def describe_hardware() -> dict[str, Any]:
    """Plain JSON. It holds no host name or serial number, since reports are passed around."""
    return {
        "cpu": _cpu_model(),
        "cores": _usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "os": f"{platform.system()} {platform.release()} {platform.machine()}",
        **_gpus(),
    }


def _cpu_model() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _usable_cores() -> int | None:
    with contextlib.suppress(AttributeError, psutil.Error):  # macOS has no affinity.
        return len(psutil.Process().cpu_affinity())
    return psutil.cpu_count()


def _gpus() -> dict[str, Any]:
    try:
        nvml = Nvml()
    except NoGpuError:
        return {"gpus": []}
    with contextlib.closing(nvml):
        memory = {
            gpu: int(v) for gpu, metric, v in nvml.read() if metric == Metric.GPU_MEMORY_TOTAL
        }
    gpus = [
        {"name": gpu.name, "memory_bytes": memory.get(gpu.label), "mig": gpu.mig}
        for gpu in nvml.gpus
        if not gpu.instance
    ]
    return {"gpus": gpus, "driver": nvml.driver}
