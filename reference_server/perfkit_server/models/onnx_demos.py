"""The light ONNX models. Weights come from a fixed seed, so answers repeat from run to run.

No layer mixes the rows of a batch or picks its kernel by the batch size, so on a CPU a row's
answer is the same to the last bit whatever it is batched with.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from perfkit_server.models.folders import CLASSES, IMAGES, SCORES, Port, batching, write_config
from perfkit_server.tensors import NUMPY_TYPES, Array

VOCABULARY = 30_000
EMBEDDING_WIDTH = 64
_OPSET, _IR_VERSION = 17, 8


class _Graph:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._nodes: list[Any] = []
        self._weights: list[Any] = []

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        name = f"constant_{len(self._weights)}"
        self._weights.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def normal(self, *shape: int) -> Array:
        return self._random.standard_normal(shape, np.float32)

    def op(self, kind: str, *inputs: str, to_output: str = "", **attributes: Any) -> str:
        name = to_output or f"{kind}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def conv(self, x: str, ins: int, outs: int, size: int, stride: int, gain: float = 1) -> str:
        weights = self.normal(outs, ins, size, size) * gain / (size * ins**0.5)
        pads = [size // 2] * 4
        return self.op("Conv", x, self.constant(weights), strides=[stride] * 2, pads=pads)

    def waves(self, x: str, axis: int, count: int) -> str:
        """[length, count]: sine waves along an axis of `x`, which make a sum depend on order."""
        length = self.op("Gather", self.op("Shape", x), self.constant(axis, np.int64))
        length = self.op("Cast", length, to=TensorProto.FLOAT)
        positions = self.op("Range", self.constant(0), length, self.constant(1))
        column = self.op("Unsqueeze", positions, self.constant([1], np.int64))
        angles = self.op("Mul", column, self.constant(np.linspace(0.3, 2.8, count)))
        return self.op("Sin", self.op("Add", angles, self.constant(self.normal(count))))

    def save(
        self, folder: Path, inputs: Sequence[Port], outputs: Sequence[Port], settings: str
    ) -> None:
        graph = helper.make_graph(
            self._nodes,
            folder.name,
            [_value_info(port) for port in inputs],
            [_value_info(port) for port in outputs],
            self._weights,
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        write_config(folder, f'backend: "onnxruntime"\n{settings}', inputs, outputs)
        (folder / "1/model.onnx").write_bytes(model.SerializeToString())


def _value_info(port: Port) -> Any:
    name, datatype, dims = port
    element_type = helper.np_dtype_to_tensor_dtype(NUMPY_TYPES[datatype])
    shape = ["batch", *(None if dim == -1 else dim for dim in dims)]
    return helper.make_tensor_value_info(name, element_type, shape)


def write_echo(repository: Path, options: Mapping[str, str]) -> None:
    graph = _Graph()
    graph.op("Identity", "x", to_output="y")
    settings = batching(options, delay_us=0)
    graph.save(repository / "echo", [("x", "FP32", [-1])], [("y", "FP32", [-1])], settings)


def write_image_classifier(repository: Path, options: Mapping[str, str]) -> None:
    graph, channels, waves = _Graph(), 16, 4
    x = graph.op("Cast", graph.op("Transpose", "images", perm=[0, 3, 1, 2]), to=TensorProto.FLOAT)
    x = graph.op("Relu", graph.conv(x, 3, channels, size=5, stride=4, gain=1 / 128))
    x = graph.conv(x, channels, channels, size=3, stride=2)
    colour = graph.conv(graph.op("GlobalAveragePool", x), channels, CLASSES, 1, 1, gain=0.5)

    # Plain averaging would give all noise images the same answer, whatever their layout. So
    # each map is standardised, then weighted by waves across its rows and columns.
    ones, zeros = graph.constant(np.ones(channels)), graph.constant(np.zeros(channels))
    x = graph.op("InstanceNormalization", x, ones, zeros, epsilon=1e-3)
    down = graph.op("Transpose", graph.waves(x, axis=2, count=waves))
    across = graph.waves(x, axis=3, count=waves)
    x = graph.op("MatMul", down, graph.op("MatMul", x, across))
    features = channels * waves * waves
    x = graph.op("Reshape", x, graph.constant([0, features, 1, 1], np.int64))
    x = graph.op("LayerNormalization", x, graph.constant(np.ones((features, 1, 1))), axis=1)
    logits = graph.op("Add", graph.conv(x, features, CLASSES, 1, 1), colour)
    graph.op("Softmax", graph.op("Flatten", logits), to_output="scores")

    folder = repository / "image_classifier"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "labels.txt").write_text("".join(f"class_{each}\n" for each in range(CLASSES)))
    settings = batching(options, delay_us=500, preferred=4)
    graph.save(folder, [IMAGES], [SCORES], settings)


def write_text_embedder(repository: Path, options: Mapping[str, str]) -> None:
    graph = _Graph()
    table = graph.constant(
        (graph.normal(VOCABULARY, EMBEDDING_WIDTH) * 30).clip(-127, 127), np.int8
    )
    x = graph.op("Cast", graph.op("Gather", table, "input_ids"), to=TensorProto.FLOAT)
    x = graph.op("Mul", x, graph.waves("input_ids", axis=1, count=EMBEDDING_WIDTH))
    mask = graph.op("Cast", "attention_mask", to=TensorProto.FLOAT)
    mask = graph.op("Unsqueeze", mask, graph.constant([1], np.int64))
    x = graph.op("Flatten", graph.op("MatMul", mask, x))
    scale = graph.constant(np.full(EMBEDDING_WIDTH, EMBEDDING_WIDTH**-0.5))  # To unit length.
    graph.op("LayerNormalization", x, scale, to_output="embedding")
    inputs = [("input_ids", "INT64", [-1]), ("attention_mask", "INT64", [-1])]
    outputs = [("embedding", "FP32", [EMBEDDING_WIDTH])]
    graph.save(repository / "text_embedder", inputs, outputs, batching(options, delay_us=500))
