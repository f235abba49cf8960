"""What an ONNX file says about itself, read without a runtime."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

from perfkit_server.backends.base import inside
from perfkit_server.backends.signature import Declared, Signature
from perfkit_server.errors import LoadError
from perfkit_server.plan_header import PlanKind, read_plan_header
from perfkit_server.tensors import NUMPY_TYPES

_RENAMED = {"FP16": "FLOAT16", "FP32": "FLOAT", "FP64": "DOUBLE", "BF16": "BFLOAT16"}
ONNX_TYPES: dict[str, int] = {
    name: TensorProto.DataType.Value((_RENAMED | {"BYTES": "STRING"}).get(name, name))
    for name in NUMPY_TYPES
}
_DATATYPES = {number: name for name, number in ONNX_TYPES.items()}
_QUANTIZED_MARKS = ("uantize", "QLinear", "Integer", "NBits")
_DOMINANT_SHARE = 0.9


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    signature: Signature
    precision: str | None  # The type of nearly all its weights; None if mixed or quantized.
    weight_files: tuple[Path, ...]


def read_onnx_file(repository: Path, path: Path) -> OnnxFile:
    """`path` is the file or, as Triton allows, a folder that holds model.onnx and its weights."""
    if path.is_dir():
        path = inside(repository, path / "model.onnx")
    model = _parse(path)
    graph = model.graph
    locations = {
        entry.value
        for tensor in _weights(graph)
        for entry in tensor.external_data
        if entry.key == "location"
    }
    weight_files = tuple(inside(repository, path.parent / each) for each in sorted(locations))
    if not all(each.type.tensor_type.HasField("shape") for each in graph.output):
        graph = onnx.shape_inference.infer_shapes(model).graph
    has_default = {tensor.name for tensor in graph.initializer}
    signature = Signature(
        [_declared(each, each.name in has_default) for each in graph.input],
        [_declared(each) for each in graph.output if each.type.HasField("tensor_type")],
    )
    return OnnxFile(path, signature, _precision(graph), weight_files)


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if read_plan_header(path).kind is PlanKind.LFS_POINTER:
            raise LoadError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
        model = onnx.ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise LoadError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        raise LoadError(f"{path} is not an ONNX model, or is cut short. Export or copy it again.")
    return model


def _declared(value: onnx.ValueInfoProto, optional: bool = False) -> Declared:
    kind = value.type
    if kind.HasField("optional_type"):
        kind, optional = kind.optional_type.elem_type, True
    tensor = kind.tensor_type
    if tensor.elem_type not in _DATATYPES:
        raise LoadError(
            f"the model's tensor '{value.name}' has a type that KServe cannot carry. "
            "Export it with plain tensors as inputs and outputs."
        )
    dims = tuple(dim.dim_value if dim.dim_value > 0 else -1 for dim in tensor.shape.dim)
    known = tensor.HasField("shape")
    return Declared(value.name, _DATATYPES[tensor.elem_type], dims if known else None, optional)


def _weights(graph: onnx.GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from _weights(attribute.g)


def _precision(graph: onnx.GraphProto) -> str | None:
    if any(mark in node.op_type for node in graph.node for mark in _QUANTIZED_MARKS):
        return None
    elements: Counter[str] = Counter()
    for tensor in _weights(graph):
        if (datatype := _DATATYPES.get(tensor.data_type)) in _RENAMED:
            elements[str(datatype)] += math.prod(tensor.dims)
    for datatype, count in elements.most_common(1):
        if count >= _DOMINANT_SHARE * elements.total():
            return datatype
    return None
