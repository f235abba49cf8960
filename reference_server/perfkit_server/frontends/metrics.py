"""Triton's Prometheus metrics, written here as prometheus_client adds `_total` to counters."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from perfkit_server.errors import ServerError, Status, as_server_error
from perfkit_server.model import Model
from perfkit_server.server import Server
from perfkit_server.threads import in_background, in_thread
from perfkit_server.transport.http1 import HttpRequest

Labels = dict[str, str]
Sample = tuple[Labels, float]

_MODEL_COUNTERS: dict[str, tuple[str, Callable[[Any], int]]] = {
    "request_success": ("Successful requests", lambda s: s.successes.count),
    "count": ("Rows inferred", lambda s: s.inference_count),
    "exec_count": ("Executions of a batch", lambda s: s.execution_count),
    "request_duration_us": ("Time in the server", lambda s: s.success_ns // 1000),
    "queue_duration_us": ("Time in the queue", lambda s: s.queue_ns // 1000),
    "compute_input_duration_us": ("Time on inputs", lambda s: s.successes.input_ns // 1000),
    "compute_infer_duration_us": ("Time in the model", lambda s: s.successes.infer_ns // 1000),
    "compute_output_duration_us": ("Time on outputs", lambda s: s.successes.output_ns // 1000),
}
# The name, its meaning, and how to read it given the pynvml module and a device.
_GPU_METRICS: dict[str, tuple[str, Callable[[Any, Any], float]]] = {
    "nv_gpu_utilization": (
        "Share of time with a kernel running, 0 to 1",
        lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    ),
    "nv_gpu_memory_total_bytes": (
        "GPU memory",
        lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu, version=nvml.nvmlMemory_v2).total,
    ),
    "nv_gpu_memory_used_bytes": (
        "GPU memory in use",
        lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu, version=nvml.nvmlMemory_v2).used,
    ),
    "nv_gpu_power_usage": (
        "Power in watts",
        lambda nvml, gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    ),
    "nv_gpu_power_limit": (
        "Power limit in watts",
        lambda nvml, gpu: nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000,
    ),
    "nv_energy_consumption": (
        "Joules since the driver loaded",
        lambda nvml, gpu: nvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
    ),
}


class MetricsFrontend:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._gpus: dict[str, Any] | None = None  # By UUID, found at the first scrape.
        self._cpu_s = (0.0, 0.0)  # Idle and total, at the last scrape.

    def handle(self, http: HttpRequest) -> None:
        if http.path.rstrip("/") == "/metrics":
            in_background(self._reply(http))
        else:
            http.reply_error(ServerError("Not Found", Status.NOT_FOUND))

    async def _reply(self, http: HttpRequest) -> None:
        try:
            # NVML can block.
            lines = await in_thread(lambda: [*self._host_lines(), *self._gpu_lines()])
        except Exception as error:
            http.reply_error(as_server_error(error))
            return
        lines[:0] = _model_lines(self._server.repository.models())
        text = "".join(f"{line}\n" for line in lines).encode(errors="replace")
        http.reply(200, b"Content-Type: text/plain; charset=utf-8\r\n", [text])

    def _host_lines(self) -> Iterator[str]:
        import psutil

        times, memory = psutil.cpu_times(), psutil.virtual_memory()
        before, self._cpu_s = self._cpu_s, (times.idle, sum(times))
        idle_s, total_s = times.idle - before[0], sum(times) - before[1]
        if total_s > 0:
            busy = min(max(1 - idle_s / total_s, 0), 1)
            yield from _family("nv_cpu_utilization", "gauge", "Busy share, 0 to 1", [({}, busy)])
        used = memory.total - memory.available
        yield from _family("nv_cpu_memory_total_bytes", "gauge", "Memory", [({}, memory.total)])
        yield from _family("nv_cpu_memory_used_bytes", "gauge", "Memory in use", [({}, used)])

    def _gpu_lines(self) -> Iterator[str]:
        """A value that NVML cannot give is left out, never shown as zero."""
        import pynvml

        if self._gpus is None:
            gpus = {}
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                for index in range(pynvml.nvmlDeviceGetCount()):
                    gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
                    gpus[pynvml.nvmlDeviceGetUUID(gpu)] = gpu
            self._gpus = gpus
        for name, (meaning, read) in _GPU_METRICS.items():
            samples = []
            for uuid, gpu in self._gpus.items():
                with contextlib.suppress(pynvml.NVMLError):
                    samples.append(({"gpu_uuid": uuid}, read(pynvml, gpu)))
            yield from _family(name, "gauge" if "gpu" in name else "counter", meaning, samples)


def _model_lines(models: list[Model]) -> Iterator[str]:
    labelled = [(_labels(model), model) for model in models]
    for suffix, (meaning, read) in _MODEL_COUNTERS.items():
        samples = [(labels, read(model.statistics)) for labels, model in labelled]
        yield from _family(f"nv_inference_{suffix}", "counter", meaning, samples)
    failures = [
        (labels | {"reason": reason}, count)
        for labels, model in labelled
        for reason, count in model.statistics.failures.items()
    ]
    yield from _family("nv_inference_request_failure", "counter", "Failed requests", failures)
    pending = [(labels, model.scheduler.pending()) for labels, model in labelled]
    yield from _family("nv_inference_pending_request_count", "gauge", "Waiting requests", pending)


def _labels(model: Model) -> Labels:
    tags = model.config.metric_tags
    own = {"_" + re.sub(r"[^A-Za-z0-9_]", "_", key): tags[key] for key in tags}
    return own | {"model": model.name, "version": str(model.version)}


def _family(name: str, kind: str, meaning: str, samples: Iterable[Sample]) -> list[str]:
    lines = [f"{name}{_label_text(labels)} {value}" for labels, value in samples]
    return [f"# HELP {name} {meaning}", f"# TYPE {name} {kind}", *lines] if lines else []


def _label_text(labels: Labels) -> str:
    escapes = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
    pairs = [f'{key}="{labels[key].translate(escapes)}"' for key in sorted(labels)]
    return "{" + ",".join(pairs) + "}" if pairs else ""
