"""ResNet-50 v1.5 as an ONNX graph. Weights are named as in the checkpoint `HUB_NAME`."""

from dataclasses import dataclass

import numpy as np
import onnx
from numpy.typing import DTypeLike

from perfkit_server.models.benchmark.graph import Graph
from perfkit_server.models.benchmark.weights import Weights

HUB_NAME = "microsoft/resnet-50"
_BLOCKS_PER_STAGE = (3, 4, 6, 3)
_STEM_CHANNELS = 64
_CLASSES = 1000
_BATCH_NORM_EPSILON = 1e-5
# Seeded weights: weak branches keep 16 residual sums far inside FP16's range.
_BRANCH_GAIN = 0.3


def build(weights: Weights, float_type: DTypeLike) -> onnx.ModelProto:
    """FP32 `images` of [N, 3, 224, 224] in, FP32 `logits` of [N, 1000] out."""
    graph = Graph("resnet50", float_type)
    layers = _Layers(graph, weights)
    x = graph.as_floats(graph.input("images", onnx.TensorProto.FLOAT, [3, 224, 224]))
    x = layers.convolution(x, "resnet.embedder.embedder", (_STEM_CHANNELS, 3), size=7, stride=2)
    x = graph.op("MaxPool", graph.op("Relu", x), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = _STEM_CHANNELS
    for stage, blocks in enumerate(_BLOCKS_PER_STAGE):
        for block in range(blocks):
            name = f"resnet.encoder.stages.{stage}.layers.{block}"
            stride = 2 if stage > 0 and block == 0 else 1
            x = layers.bottleneck(x, name, channels, 256 << stage, stride)
            channels = 256 << stage
    x = graph.op("Flatten", graph.op("GlobalAveragePool", x))
    matrix = weights("classifier.1.weight", (_CLASSES, channels), spread=channels**-0.5)
    bias = weights("classifier.1.bias", (_CLASSES,), spread=0.01)
    x = graph.op("Gemm", x, graph.floats(matrix), graph.floats(bias), transB=1)
    return graph.finish(x, "logits", [_CLASSES])


@dataclass(frozen=True)
class _Layers:
    graph: Graph
    weights: Weights

    def bottleneck(self, x: str, name: str, before: int, after: int, stride: int) -> str:
        op, narrow = self.graph.op, after // 4
        y = op("Relu", self.convolution(x, f"{name}.layer.0", (narrow, before)))
        # Striding here, and not in the convolution above, is what makes it v1.5.
        y = op("Relu", self.convolution(y, f"{name}.layer.1", (narrow, narrow), 3, stride))
        y = self.convolution(y, f"{name}.layer.2", (after, narrow), gain=_BRANCH_GAIN)
        if before != after:
            x = self.convolution(x, f"{name}.shortcut", (after, before), stride=stride)
        return op("Relu", op("Add", x, y))

    def convolution(
        self,
        x: str,
        name: str,
        channels: tuple[int, int],
        size: int = 1,
        stride: int = 1,
        gain: float = 1.0,
    ) -> str:
        """A convolution to `channels[0]` from `channels[1]`, with its batch norm folded in."""
        weights, each = self.weights, channels[:1]
        spread = (2 / (channels[1] * size * size)) ** 0.5
        kernel = weights(f"{name}.convolution.weight", (*channels, size, size), spread=spread)
        variance = weights(f"{name}.normalization.running_var", each, mean=1.0)
        mean = weights(f"{name}.normalization.running_mean", each)
        gamma = weights(f"{name}.normalization.weight", each, mean=gain)
        beta = weights(f"{name}.normalization.bias", each, spread=0.01)
        scale = gamma / np.sqrt(variance + _BATCH_NORM_EPSILON)
        return self.graph.op(
            "Conv",
            x,
            self.graph.floats(kernel * scale[:, None, None, None]),
            self.graph.floats(beta - mean * scale),
            kernel_shape=[size, size],
            strides=[stride, stride],
            pads=[size // 2] * 4,
        )
