"""A small builder of ONNX graphs that compute in one floating-point type."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

# The oldest with LayerNormalization; every supported ONNX Runtime and TensorRT reads it.
_OPSET = 17
_IR_VERSION = 8


class Graph:
    """Methods take and return the names of values. Outputs are FP32 whatever the type inside."""

    def __init__(self, name: str, float_type: DTypeLike) -> None:
        self._float_type = np.dtype(float_type)
        self._model = helper.make_model(
            helper.make_graph([], name, [], []),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
        )
        self._graph = self._model.graph

    def input(self, name: str, element_type: int, dims: Sequence[int]) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, element_type, ["N", *dims]))
        return name

    def floats(self, values: ArrayLike) -> str:
        return self._constant(np.asarray(values, self._float_type))

    def integers(self, values: ArrayLike) -> str:
        return self._constant(np.asarray(values, np.int64))

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def as_floats(self, value: str) -> str:
        return self.op("Cast", value, to=helper.np_dtype_to_tensor_dtype(self._float_type))

    def finish(self, value: str, name: str, dims: Sequence[int]) -> onnx.ModelProto:
        fp32 = onnx.TensorProto.FLOAT
        self._graph.node.append(helper.make_node("Cast", [value], [name], name, to=fp32))
        self._graph.output.append(helper.make_tensor_value_info(name, fp32, ["N", *dims]))
        return self._model

    def _constant(self, array: np.ndarray) -> str:
        name = f"constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name
