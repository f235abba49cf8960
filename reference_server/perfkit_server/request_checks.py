"""Checks a request against its model's config, in Triton's order and with Triton's messages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from perfkit_server.errors import ServerError
from perfkit_server.inference import InferRequest
from perfkit_server.pbtxt import ModelConfig
from perfkit_server.tensors import NUMPY_TYPES, STRING_LENGTH, Tensor, datatype_of, shape_text

# Each element of a BYTES tensor is walked on the event loop.
MAX_STRING_ELEMENTS = 1 << 20

_BATCH_NOTE = (
    "NOTE: Setting a non-zero max_batch_size in the model config requires a batch dimension to "
    "be prepended to each input shape. If you want to specify the full shape including the batch "
    "dim in your input dims config, try setting max_batch_size to zero. See the model "
    "configuration docs for more info on max_batch_size."
)


@dataclass(frozen=True, slots=True)
class TensorRule:
    """An input or output of the config, as plain values: protobuf's fields are slow to read."""

    datatype: str
    dims: tuple[int, ...]
    reshape: tuple[int, ...] | None
    batched: bool  # Whether a batch dimension comes before `dims`.
    optional: bool

    @classmethod
    def of(cls, entry: Any, model_batches: bool) -> "TensorRule":
        return cls(
            datatype_of(entry.data_type),
            tuple(entry.dims),
            tuple(entry.reshape.shape) if entry.HasField("reshape") else None,
            model_batches and not entry.is_shape_tensor,
            getattr(entry, "optional", False),
        )


def fits(dims: Sequence[int], shape: Sequence[int]) -> bool:
    if len(dims) != len(shape):
        return False
    return all(dim in (-1, size) for dim, size in zip(dims, shape, strict=True))


def reshaped(tensor: Tensor, old: Sequence[int], new: Sequence[int], batched: bool) -> Tensor:
    """`tensor`, which fits `old`, in the form `new`. Variable sizes carry over in order."""
    sizes = iter([size for dim, size in zip(old, tensor.shape[batched:], strict=True) if dim == -1])
    shape = (*tensor.shape[:batched], *(next(sizes) if dim == -1 else dim for dim in new))
    return Tensor(tensor.name, tensor.datatype, shape, tensor.data)


class RequestRules:
    def __init__(self, config: ModelConfig) -> None:
        self._model: str = config.name
        self._max_rows: int = config.max_batch_size
        self.batched = self._max_rows > 0
        self.inputs = {each.name: TensorRule.of(each, self.batched) for each in config.input}
        self.outputs = {each.name: TensorRule.of(each, self.batched) for each in config.output}
        self._required = [name for name, rule in self.inputs.items() if not rule.optional]

    def check(self, request: InferRequest) -> int:
        """The request's rows, or ServerError."""
        for name in request.outputs:
            if name not in self.outputs:
                raise ServerError(f"unexpected inference output '{name}' for model '{self._model}'")
        self._check_names(request)
        rows = self._rows(request) if self.batched else 1
        for tensor in request.inputs.values():
            self._check_type_and_shape(request, tensor)
            if tensor.datatype == "BYTES":
                self._check_strings(request, tensor)
            else:
                self._check_byte_size(request, tensor)
        if rows == 0:
            raise ServerError(
                f"{request.label}inference request batch-size must be >= 1 for '{self._model}'"
            )
        return rows

    def _check_names(self, request: InferRequest) -> None:
        given = request.inputs
        if given.keys() == self.inputs.keys():
            return
        missing = [name for name in self._required if name not in given]
        if len(given) >= len(self._required):
            for name in given:
                if name not in self.inputs:
                    raise ServerError(
                        f"unexpected inference input '{name}' for model '{self._model}'"
                    )
        if missing:
            expected = f"{len(self.inputs)} inputs but got {len(given)} inputs"
            if len(self._required) < len(self.inputs):
                expected = (
                    f"number of inputs between {len(self._required)} and {len(self.inputs)} "
                    f"but got {len(given)} inputs"
                )
            raise ServerError(
                f"{request.label}expected {expected} for model '{self._model}'. "
                f"Got input(s) {_names(list(given))}, but missing required input(s) "
                f"{_names(missing)}. Please provide all required input(s)."
            )

    def _rows(self, request: InferRequest) -> int:
        rows = None
        for name, tensor in request.inputs.items():
            if not self.inputs[name].batched:
                continue
            if not tensor.shape:
                raise ServerError(
                    f"{request.label}input '{name}' has no shape but model requires batch "
                    f"dimension for '{self._model}'"
                )
            if rows is not None and tensor.shape[0] != rows:
                raise ServerError(
                    f"{request.label}input '{name}' batch size does not match other inputs "
                    f"for '{self._model}'"
                )
            rows = tensor.shape[0]
        if rows is not None and rows > self._max_rows:
            raise ServerError(
                f"{request.label}inference request batch-size must be <= {self._max_rows} "
                f"for '{self._model}'"
            )
        return 1 if rows is None else rows

    def _check_type_and_shape(self, request: InferRequest, tensor: Tensor) -> None:
        rule = self.inputs[tensor.name]
        if tensor.datatype != rule.datatype:
            given = tensor.datatype if tensor.datatype in NUMPY_TYPES else "<invalid>"
            raise ServerError(
                f"{request.label}inference input '{tensor.name}' data-type is '{given}', "
                f"but model '{self._model}' expects '{rule.datatype}'"
            )
        if min(tensor.shape, default=0) < 0:
            raise ServerError(
                f"{request.label}All input dimensions should be specified for input "
                f"'{tensor.name}' for model '{self._model}', got {shape_text(tensor.shape)}"
            )
        shape = tensor.shape[rule.batched :]
        if shape != rule.dims and not fits(rule.dims, shape):
            expected = shape_text((-1,) * rule.batched + rule.dims)
            raise ServerError(
                f"{request.label}unexpected shape for input '{tensor.name}' for model "
                f"'{self._model}'. Expected {expected}, got {shape_text(tensor.shape)}. "
                + _BATCH_NOTE
                * self.batched
            )

    def _check_byte_size(self, request: InferRequest, tensor: Tensor) -> None:
        shape = tensor.shape
        if self.inputs[tensor.name].batched and shape[0] == 0:
            shape = shape[1:]  # Triton sizes an empty batch as one row.
        expected = math.prod(shape) * NUMPY_TYPES[tensor.datatype].itemsize
        if len(tensor.data) != expected:
            raise ServerError(
                f"{request.label}input byte size mismatch for input '{tensor.name}' for model "
                f"'{self._model}'. Expected {expected}, got {len(tensor.data)}"
            )

    def _check_strings(self, request: InferRequest, tensor: Tensor) -> None:
        expected, size = math.prod(tensor.shape), len(tensor.data)
        where = f"for inference input '{tensor.name}' for model '{self._model}'"
        if expected > MAX_STRING_ELEMENTS:
            raise ServerError(
                f"{request.label}{expected} string elements {where}; "
                f"the limit is {MAX_STRING_ELEMENTS}"
            )
        count = offset = 0
        while offset < size:
            if count == expected:
                raise ServerError(
                    f"{request.label}unexpected number of string elements {count + 1} {where}, "
                    f"expecting {expected}"
                )
            if size - offset < STRING_LENGTH.size:
                raise ServerError(
                    f"{request.label}incomplete string length indicator {where}, expecting 4 "
                    f"bytes but only {size - offset} bytes available. Please make sure the "
                    "string length indicator is in one buffer."
                )
            (length,) = STRING_LENGTH.unpack_from(tensor.data, offset)
            offset += STRING_LENGTH.size
            if length > size - offset:
                raise ServerError(
                    f"incomplete string data for inference input '{tensor.name}', expecting "
                    f"string of length {length} but only {size - offset} bytes available"
                )
            count, offset = count + 1, offset + length
        if count != expected:
            raise ServerError(
                f"{request.label}expected {expected} string elements {where}, got {count}"
            )


def _names(names: list[str]) -> str:
    return "[" + ",".join(f"'{name}'" for name in names) + "]"
