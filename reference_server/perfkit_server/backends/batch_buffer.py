"""Joins the requests of a batch into one array for each input, and splits the outputs again."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from perfkit_server.errors import ServerError, Status
from perfkit_server.inference import InferRequest, InferResponse
from perfkit_server.pbtxt import ModelConfig
from perfkit_server.tensors import NUMPY_TYPES, Array, Tensor, datatype_of, shape_text


def gather(
    config: ModelConfig, requests: Sequence[InferRequest]
) -> tuple[dict[str, Array], dict[int, ServerError]]:
    """The batch's arrays, and the errors of requests that did not fit, by position."""
    ragged = {each.name for each in config.input if each.allow_ragged_batch}
    shape_tensors = {each.name for each in config.input if each.is_shape_tensor}
    arrays: dict[str, Array] = {}
    errors: dict[int, ServerError] = {}
    for name in requests[0].inputs:
        tensors = [request.inputs[name] for request in requests]
        if name in ragged:
            arrays[name] = np.concatenate([tensor.to_numpy().ravel() for tensor in tensors])
        elif len(tensors) == 1 or name in shape_tensors:
            arrays[name] = tensors[0].to_numpy()
        else:
            arrays[name] = _stack(tensors, errors)
    for batch_input in config.batch_input:
        array = _batch_input(batch_input, requests)
        arrays.update(dict.fromkeys(batch_input.target_name, array))
    return arrays, errors


def _stack(tensors: Sequence[Tensor], errors: dict[int, ServerError]) -> Array:
    """Like Triton's input collector, this trusts the batcher: the first request sets the shape."""
    first = tensors[0]
    shape = (sum(tensor.shape[0] for tensor in tensors), *first.shape[1:])
    dtype = NUMPY_TYPES[first.datatype]
    buffer = np.full(math.prod(shape), b"", object) if dtype.kind == "O" else np.zeros(shape, dtype)
    flat, end = buffer.reshape(-1), 0
    for index, tensor in enumerate(tensors):
        start, end = end, end + math.prod(tensor.shape)
        if end <= flat.size:
            flat[start:end] = tensor.to_numpy().reshape(-1)
        else:
            errors[index] = ServerError(
                f"unexpected total byte size {end * dtype.itemsize} for input '{first.name}', "
                f"expecting {flat.nbytes}"
            )
    return buffer.reshape(shape)


def _batch_input(batch_input: Any, requests: Sequence[InferRequest]) -> Array:
    """A tensor that tells the model where each request lies in a ragged input."""
    shapes = [request.inputs[batch_input.source_input[0]].shape for request in requests]
    counts = [math.prod(shape) for shape in shapes]
    dtype = NUMPY_TYPES[datatype_of(batch_input.data_type)]
    match batch_input.Kind.Name(batch_input.kind):
        case "BATCH_ELEMENT_COUNT":
            return np.array(counts, dtype)
        case "BATCH_ACCUMULATED_ELEMENT_COUNT":
            return np.array(list(itertools.accumulate(counts)), dtype)
        case "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO":
            return np.array(list(itertools.accumulate(counts, initial=0)), dtype)
        case "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE":
            return np.zeros(max(counts), dtype)
        case kind:
            items = np.array([shape[1:] for shape in shapes for _ in range(shape[0])], dtype)
            return items.ravel() if kind == "BATCH_ITEM_SHAPE_FLATTEN" else items


def scatter(
    config: ModelConfig, requests: Sequence[InferRequest], outputs: Mapping[str, Array]
) -> list[InferResponse]:
    shaped_like = {
        name: each.source_input[0] for each in config.batch_output for name in each.target_name
    }
    shape_tensors = {each.name for each in config.output if each.is_shape_tensor}
    responses = [InferResponse() for _ in requests]
    for name, array in outputs.items():
        if name in shaped_like:
            parts = _split_like(name, array, [r.inputs[shaped_like[name]].shape for r in requests])
        elif config.max_batch_size == 0 or name in shape_tensors:
            parts = [array] * len(requests)
        else:
            parts = _split_rows(name, array, [request.rows for request in requests])
        for request, response, part in zip(requests, responses, parts, strict=True):
            if name in request.outputs:
                response.outputs.append(Tensor.from_numpy(name, part))
    return responses


def _split_rows(name: str, array: Array, rows: list[int]) -> list[Array]:
    if array.shape[:1] != (sum(rows),):
        raise ServerError(
            f"output '{name}' has shape {shape_text(array.shape)} for a batch of {sum(rows)}. "
            "Set max_batch_size to 0 if its first dimension is not the batch.",
            Status.INTERNAL,
        )
    return [array[a:b] for a, b in itertools.pairwise(itertools.accumulate(rows, initial=0))]


def _split_like(name: str, array: Array, shapes: list[tuple[int, ...]]) -> list[Array]:
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    if array.size != ends[-1]:
        raise ServerError(
            f"output '{name}' has {array.size} elements, but batch_output expects {ends[-1]}",
            Status.INTERNAL,
        )
    parts = np.split(array.reshape(-1), ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
