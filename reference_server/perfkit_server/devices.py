"""Names the hardware that the models run on."""

import contextlib
import platform
import re
from collections.abc import Iterable
from pathlib import Path

from perfkit_server import cuda
from perfkit_server.model import Model


def describe(models: Iterable[Model]) -> str:
    """The GPUs that any of the models uses, or else the CPU."""
    groups = [group for model in models for group in model.config.instance_group]
    gpus = sorted({gpu for group in groups for gpu in group.gpus})
    return ", ".join(map(cuda.device_name, gpus)) or f"CPU ({_cpu_name()})"


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1].strip()
    return platform.processor() or platform.machine()
