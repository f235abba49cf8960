"""ResNet-50 and BERT-base at their real sizes, built as ONNX on first use and cached."""

import hashlib
import logging
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from perfkit_server.backends import settings
from perfkit_server.backends.cache import cache_folder, write_whole
from perfkit_server.models.benchmark import bert, resnet
from perfkit_server.models.benchmark.weights import published_weights, seeded_weights
from perfkit_server.pbtxt import ModelConfig

_log = logging.getLogger(__name__)

# The first value of each is its default.
_OPTIONS = {
    "precision": ("fp32", "fp16"),
    "accelerator": ("auto", "cpu", "cuda", "tensorrt"),
    "weights": ("seeded", "published"),
}
_KINDS = {"auto": "KIND_AUTO", "cpu": "KIND_CPU", "cuda": "KIND_GPU", "tensorrt": "KIND_GPU"}
_FLOAT_TYPES = {"fp32": np.float32, "fp16": np.float16}


@dataclass(frozen=True)
class _Benchmark:
    name: str
    display_name: str
    architecture: ModuleType
    inputs: Mapping[str, str]  # Each one's shape, less the batch, as TensorRT's profiles take it.
    # An engine is tuned for one shape in each profile, and a sweep has small and large batches.
    tuned_batch_sizes: tuple[int, ...]


_RESNET50 = _Benchmark("resnet50", "ResNet50 v1.5", resnet, {"images": "3x224x224"}, (1, 8, 128))
_ERNIE_BASE = _Benchmark(
    "ernie_base",
    "BERT-base (ERNIE Base size)",
    bert,
    {"input_ids": "128", "token_type_ids": "128"},
    (1, 8, 32),
)


def write_resnet50(repository: Path, options: Mapping[str, str]) -> None:
    _write(_RESNET50, repository, options)


def write_ernie_base(repository: Path, options: Mapping[str, str]) -> None:
    _write(_ERNIE_BASE, repository, options)


def _write(benchmark: _Benchmark, repository: Path, options: Mapping[str, str]) -> None:
    settings.refuse_other_keys(options, _OPTIONS, f"{benchmark.name}'s", noun="option")
    chosen = {k: settings.choice(options, k, values, values[0]) for k, values in _OPTIONS.items()}
    cached = _cached_onnx(benchmark, chosen["precision"], chosen["weights"])
    model_file = repository / benchmark.name / "1" / "model.onnx"
    model_file.parent.mkdir(parents=True, exist_ok=True)
    model_file.unlink(missing_ok=True)
    try:  # Not a symbolic link: the server loads nothing from outside the repository.
        os.link(cached, model_file)
    except OSError:
        shutil.copyfile(cached, model_file)
    config = text_format.MessageToString(_config(benchmark, chosen["accelerator"]))
    (repository / benchmark.name / "config.pbtxt").write_text(config)


def _cached_onnx(benchmark: _Benchmark, precision: str, weights: str) -> Path:
    stem = f"{benchmark.name}-{weights}-{precision}"
    path = cache_folder("models") / f"{stem}-{_source_digest(benchmark.architecture)}.onnx"
    if not path.exists():
        _log.info("Building %s with %s weights, once, as %s.", benchmark.name, weights, path)
        architecture = benchmark.architecture
        source = seeded_weights if weights == "seeded" else published_weights(architecture.HUB_NAME)
        write_whole(path, architecture.build(source, _FLOAT_TYPES[precision]).SerializeToString())
    return path


def _source_digest(architecture: ModuleType) -> str:
    """So that a release that builds the model differently does not find the old one."""
    own = Path(str(architecture.__file__))
    files = (own, own.with_name("graph.py"), own.with_name("weights.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def _config(benchmark: _Benchmark, accelerator: str) -> ModelConfig:
    """The backend fills in the tensors, and says what precision and accelerator it runs."""
    sizes = benchmark.tuned_batch_sizes
    backend = "tensorrt" if accelerator == "tensorrt" else "onnxruntime"
    config = model_config_pb2.ModelConfig(
        name=benchmark.name, backend=backend, max_batch_size=max(sizes)
    )
    config.instance_group.add(count=1, kind=_KINDS[accelerator])
    config.parameters["display_name"].string_value = benchmark.display_name
    if backend == "tensorrt":
        smallest = (1,) * len(sizes)
        for key, batches in {"min": smallest, "opt": sizes, "max": sizes}.items():
            config.parameters[f"{key}_shapes"].string_value = ";".join(
                ",".join(f"{name}:{batch}x{dims}" for name, dims in benchmark.inputs.items())
                for batch in batches
            )
    return config
