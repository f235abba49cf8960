"""Tensors that the server makes itself: for warm-up, initial state and padding."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from perfkit_server.backends.base import ModelSource, inside
from perfkit_server.errors import LoadError
from perfkit_server.inference import InferRequest
from perfkit_server.tensors import NUMPY_TYPES, STRING_LENGTH, Tensor, datatype_of, shape_text

MAX_SAMPLE_BYTES = 1 << 30


def zero_tensor(name: str, datatype: str, shape: tuple[int, ...]) -> Tensor:
    return Tensor(name, datatype, shape, bytes(_byte_size(name, datatype, shape)))


def file_tensor(
    name: str, datatype: str, shape: tuple[int, ...], repository: Path, path: Path
) -> Tensor:
    """The raw bytes of a file. As in Triton, it may hold more than is needed."""
    needed = _byte_size(name, datatype, shape)
    with inside(repository, path).open("rb") as file:
        data = file.read(MAX_SAMPLE_BYTES if datatype == "BYTES" else needed)
    if len(data) < needed:
        raise LoadError(
            f"{path} has {len(data)} bytes, but '{name}' {shape_text(shape)} needs {needed}."
        )
    return Tensor(name, datatype, shape, data)


def warmup_batches(source: ModelSource) -> Iterator[tuple[str, list[InferRequest]]]:
    """Each sample's name and batch, as often as its `count` says. A request has one row."""
    config = source.config
    outputs = [each.name for each in config.output]
    for sample in config.model_warmup:
        if not 1 <= sample.batch_size <= max(1, config.max_batch_size):
            raise LoadError(
                f"model_warmup '{sample.name}' needs a batch_size from 1 to "
                f"{max(1, config.max_batch_size)}."
            )
        inputs = {name: _warmup_input(source, name, sample.inputs[name]) for name in sample.inputs}
        for _ in range(max(1, sample.count)):
            requests = [
                InferRequest(config.name, dict(inputs), list(outputs), source.version)
                for _ in range(sample.batch_size)
            ]
            yield sample.name, requests


def _warmup_input(source: ModelSource, name: str, entry: Any) -> Tensor:
    datatype = datatype_of(entry.data_type)
    if datatype not in NUMPY_TYPES:
        raise LoadError(f"model_warmup input '{name}' needs a data_type.")
    shape = (1, *entry.dims) if source.config.max_batch_size else tuple(entry.dims)
    if entry.input_data_file:
        path = source.folder / "warmup" / entry.input_data_file
        return file_tensor(name, datatype, shape, source.repository, path)
    zeros = zero_tensor(name, datatype, shape)
    if not entry.random_data or datatype == "BYTES":
        return zeros
    # Floats in [0, 1) and integers 0 or 1 are valid for nearly any model; random bits are not.
    values = np.random.default_rng(0).random(shape, np.float32)
    values = values if "F" in datatype else values.round()
    return Tensor.from_numpy(name, np.asarray(values, NUMPY_TYPES[datatype]))


def _byte_size(name: str, datatype: str, shape: tuple[int, ...]) -> int:
    item_size = STRING_LENGTH.size if datatype == "BYTES" else NUMPY_TYPES[datatype].itemsize
    size = math.prod(shape) * item_size
    if min(shape, default=0) < 0 or size > MAX_SAMPLE_BYTES:
        raise LoadError(
            f"the dims {shape_text(shape)} of '{name}' must be fixed, and come to at most 1 GiB."
        )
    return size
