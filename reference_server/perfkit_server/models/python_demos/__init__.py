"""The light Python models, and an ensemble. Each file here becomes a model.py."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from perfkit_server.models.folders import (
    IMAGES,
    MAX_BATCH_SIZE,
    SCORES,
    Port,
    batching,
    write_config,
)
from perfkit_server.tensors import NUMPY_TYPES

_RUNNING_SUM = f"""max_batch_size: {MAX_BATCH_SIZE}
sequence_batching {{
  max_sequence_idle_microseconds: 10000000
  oldest {{ max_candidate_sequences: 256 }}
  state {{ input_name: "sum_before" output_name: "sum" data_type: TYPE_FP32 dims: [8] }}
}}"""
_PIPELINE = f"""platform: "ensemble"
max_batch_size: {MAX_BATCH_SIZE}
ensemble_scheduling {{
  step {{
    model_name: "normalize" model_version: -1
    input_map {{ key: "images" value: "images" }}
    output_map {{ key: "normalized" value: "normalized" }}
  }}
  step {{
    model_name: "image_classifier" model_version: -1
    input_map {{ key: "images" value: "normalized" }}
    output_map {{ key: "scores" value: "scores" }}
  }}
}}"""


def _write(folder: Path, settings: str, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
    if "instance_group" not in settings:
        settings += "\ninstance_group { kind: KIND_CPU }"
    write_config(folder, f'backend: "python"\n{settings}', inputs, outputs)
    shutil.copyfile(Path(__file__).with_name(f"{folder.name}.py"), folder / "1/model.py")


def write_every_type(repository: Path, options: Mapping[str, str]) -> None:
    """In Python because ONNX Runtime's binding cannot take BF16 and strings in one model."""
    inputs = [(f"in_{each.lower()}", each, [8]) for each in NUMPY_TYPES]
    outputs = [(f"out_{each.lower()}", each, [8]) for each in NUMPY_TYPES]
    _write(repository / "every_type", batching(options, delay_us=0, kind="CPU"), inputs, outputs)


def write_running_sum(repository: Path, options: Mapping[str, str]) -> None:
    _write(repository / "running_sum", _RUNNING_SUM, [("x", "FP32", [8])], [("sum", "FP32", [8])])


def write_token_stream(repository: Path, options: Mapping[str, str]) -> None:
    settings = "model_transaction_policy { decoupled: true }"
    inputs, outputs = [("prompt", "INT32", [-1])], [("token", "INT32", [1])]
    _write(repository / "token_stream", settings, inputs, outputs)


def write_normalize(repository: Path, options: Mapping[str, str]) -> None:
    outputs = [("normalized", *IMAGES[1:])]
    _write(repository / "normalize", f"max_batch_size: {MAX_BATCH_SIZE}", [IMAGES], outputs)


def write_normalize_and_classify(repository: Path, options: Mapping[str, str]) -> None:
    folder = repository / "normalize_and_classify"
    _write(folder, f"max_batch_size: {MAX_BATCH_SIZE}", [IMAGES], [SCORES])
    shutil.copyfile(Path(__file__).with_name("normalize.py"), folder / "1/normalize.py")


def write_image_pipeline(repository: Path, options: Mapping[str, str]) -> None:
    write_config(repository / "image_pipeline", _PIPELINE, [IMAGES], [SCORES])
