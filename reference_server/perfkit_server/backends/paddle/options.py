"""The settings of Triton's Paddle backend, with its defaults."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from perfkit_server.backends import settings
from perfkit_server.errors import LoadError
from perfkit_server.pbtxt import ModelConfig

_SHAPE_SECTIONS = ("min_shape", "opt_shape", "max_shape")
_PRECISIONS = {"trt_fp32": "FP32", "trt_fp16": "FP16", "trt_int8": "INT8"}
_TENSORRT_KEYS = (
    "precision",
    "min_graph_size",
    "workspace_size",
    "max_batch_size",
    "enable_tensorrt_oss",
    "is_dynamic",
    "disenable_trt_tune",
)


@dataclass(frozen=True)
class TensorRtOptions:
    precision: str
    min_graph_size: int
    workspace_bytes: int
    max_batch_size: int
    variable_length: bool
    # The smallest, usual and largest shape of each input; empty unless `is_dynamic`.
    shapes: list[dict[str, list[int]]]
    use_saved_ranges: bool


@dataclass(frozen=True)
class Options:
    cpu_threads: int
    onednn: bool
    onednn_capacity: int
    tensorrt: TensorRtOptions | None


def read_options(config: ModelConfig) -> Options:
    settings.refuse_other_optimization(config, ["execution_accelerators"])
    cpu = settings.accelerators(config, "cpu", ["mkldnn"])
    onednn = cpu.get("mkldnn", {})
    settings.refuse_other_keys(onednn, ("cpu_threads", "capacity"), "the mkldnn accelerator's")
    # That backend's manual calls the section "config", and its source "tensorrt".
    gpu = settings.accelerators(config, "gpu", ("tensorrt", "config", *_SHAPE_SECTIONS))
    if ("tensorrt" in gpu) == ("config" in gpu) and gpu:
        raise LoadError("gpu_execution_accelerator needs exactly one section named 'tensorrt'.")
    return Options(
        cpu_threads=settings.integer(onednn, "cpu_threads", 1),
        onednn="mkldnn" in cpu,
        onednn_capacity=settings.integer(onednn, "capacity", 10),
        tensorrt=_tensorrt_options(config, gpu) if gpu else None,
    )


def _tensorrt_options(
    config: ModelConfig, sections: Mapping[str, Mapping[str, str]]
) -> TensorRtOptions:
    given = sections.get("tensorrt") or sections.get("config", {})
    settings.refuse_other_keys(given, _TENSORRT_KEYS, "the tensorrt accelerator's")
    dynamic = settings.boolean(given, "is_dynamic")
    saved = dynamic and settings.boolean(given, "disenable_trt_tune")
    if not dynamic and any(name in sections for name in _SHAPE_SECTIONS):
        raise LoadError("min_shape, opt_shape and max_shape do nothing unless is_dynamic is 1.")
    wanted = _SHAPE_SECTIONS if dynamic and not saved else ()
    return TensorRtOptions(
        precision=_PRECISIONS[settings.choice(given, "precision", _PRECISIONS, "trt_fp32")],
        min_graph_size=settings.integer(given, "min_graph_size", 5),
        workspace_bytes=settings.integer(given, "workspace_size", 1 << 30),
        max_batch_size=settings.integer(given, "max_batch_size", max(config.max_batch_size, 1)),
        variable_length=settings.boolean(given, "enable_tensorrt_oss"),
        shapes=[_shapes(config, name, sections.get(name, {})) for name in wanted],
        use_saved_ranges=saved,
    )


def _shapes(config: ModelConfig, section: str, given: Mapping[str, str]) -> dict[str, list[int]]:
    names = [each.name for each in config.input]
    if sorted(given) != sorted(names):
        raise LoadError(f"{section} must give a shape for each input: {', '.join(names)}.")
    for name, text in given.items():
        if not re.fullmatch(r"\s*\d{1,10}(\s+\d{1,10})*\s*", text):
            raise LoadError(f"{section} of '{name}' is '{text}'. Write it like \"1 128 1\".")
    return {name: [int(size) for size in text.split()] for name, text in given.items()}
