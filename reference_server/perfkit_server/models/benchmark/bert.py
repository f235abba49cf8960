"""BERT-base as an ONNX graph. Weights are named as in the checkpoint `HUB_NAME`.

It stands in for ERNIE Base, which has the same depth, width and heads, and the same inputs.
"""

from dataclasses import dataclass

import onnx
from numpy.typing import DTypeLike

from perfkit_server.models.benchmark.graph import Graph
from perfkit_server.models.benchmark.weights import Weights

HUB_NAME = "google-bert/bert-base-uncased"
_LENGTH = 128
_LAYERS = 12
_HEADS = 12
_WIDTH = 768
_HEAD_WIDTH = _WIDTH // _HEADS
_INNER_WIDTH = 3072
_VOCABULARY = 30522
_POSITIONS = 512
_LAYER_NORM_EPSILON = 1e-12
_MASKED_SCORE = -10_000.0  # Finite in FP16, so that a row of padding alone gives no NaN.
# Seeded weights: sharp attention and weak branches keep the answers to different inputs apart.
_ATTENTION_GAIN = 1.5
_BRANCH_GAIN = 0.5


def build(weights: Weights, float_type: DTypeLike) -> onnx.ModelProto:
    """INT64 `input_ids` and `token_type_ids` of [N, 128] in, FP32 `pooled_output` out.

    Id 0 is padding, which attention leaves out.
    """
    graph = Graph("bert_base", float_type)
    layers = _Layers(graph, weights)
    ids = graph.input("input_ids", onnx.TensorProto.INT64, [_LENGTH])
    types = graph.input("token_type_ids", onnx.TensorProto.INT64, [_LENGTH])
    padding = graph.as_floats(graph.op("Equal", ids, graph.integers(0)))
    mask = graph.op("Mul", padding, graph.floats(_MASKED_SCORE))
    mask = graph.op("Unsqueeze", mask, graph.integers([1, 2]))
    x = layers.embed(ids, types)
    for layer in range(_LAYERS):
        name = f"bert.encoder.layer.{layer}"
        x = layers.feed_forward(layers.attend(x, mask, f"{name}.attention"), name)
    first_token = graph.op("Gather", x, graph.integers(0), axis=1)
    pooled = graph.op("Tanh", layers.dense(first_token, "bert.pooler.dense"))
    return graph.finish(pooled, "pooled_output", [_WIDTH])


@dataclass(frozen=True)
class _Layers:
    graph: Graph
    weights: Weights

    def embed(self, ids: str, types: str) -> str:
        def table(kind: str, rows: int, used: int | None = None) -> str:
            name = f"bert.embeddings.{kind}_embeddings.weight"
            return self.graph.floats(self.weights(name, (rows, _WIDTH), spread=0.05)[:used])

        op = self.graph.op
        x = op("Gather", table("word", _VOCABULARY), ids)
        x = op("Add", x, op("Gather", table("token_type", 2), types))
        x = op("Add", x, table("position", _POSITIONS, _LENGTH))
        return self.normalize(x, "bert.embeddings")

    def attend(self, x: str, mask: str, name: str) -> str:
        graph, op = self.graph, self.graph.op

        def heads(role: str, order: list[int], gain: float = 1.0) -> str:
            projected = self.dense(x, f"{name}.self.{role}", gain=gain)
            split = op("Reshape", projected, graph.integers([0, 0, _HEADS, _HEAD_WIDTH]))
            return op("Transpose", split, perm=order)

        queries = heads("query", [0, 2, 1, 3], _ATTENTION_GAIN)
        keys = heads("key", [0, 2, 3, 1], _ATTENTION_GAIN)
        scores = op("Div", op("MatMul", queries, keys), graph.floats(_HEAD_WIDTH**0.5))
        shares = op("Softmax", op("Add", scores, mask), axis=-1)
        y = op("Transpose", op("MatMul", shares, heads("value", [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        y = op("Reshape", y, graph.integers([0, 0, _WIDTH]))
        y = self.dense(y, f"{name}.output.dense", gain=_BRANCH_GAIN)
        return self.normalize(op("Add", y, x), f"{name}.output")

    def feed_forward(self, x: str, name: str) -> str:
        y = self.gelu(self.dense(x, f"{name}.intermediate.dense", after=_INNER_WIDTH))
        y = self.dense(y, f"{name}.output.dense", before=_INNER_WIDTH, gain=_BRANCH_GAIN)
        return self.normalize(self.graph.op("Add", y, x), f"{name}.output")

    def gelu(self, x: str) -> str:
        """In the order of operations that runtimes recognise and fuse."""
        op, number = self.graph.op, self.graph.floats
        gate = op("Add", op("Erf", op("Div", x, number(2**0.5))), number(1.0))
        return op("Mul", op("Mul", x, gate), number(0.5))

    def dense(
        self, x: str, name: str, before: int = _WIDTH, after: int = _WIDTH, gain: float = 1.0
    ) -> str:
        matrix = self.weights(f"{name}.weight", (after, before), spread=gain * before**-0.5)
        bias = self.weights(f"{name}.bias", (after,), spread=0.01)
        product = self.graph.op("MatMul", x, self.graph.floats(matrix.T))
        return self.graph.op("Add", product, self.graph.floats(bias))

    def normalize(self, x: str, name: str) -> str:
        gamma = self.graph.floats(self.weights(f"{name}.LayerNorm.gamma", (_WIDTH,), mean=1.0))
        beta = self.graph.floats(self.weights(f"{name}.LayerNorm.beta", (_WIDTH,), spread=0.01))
        return self.graph.op("LayerNormalization", x, gamma, beta, epsilon=_LAYER_NORM_EPSILON)
