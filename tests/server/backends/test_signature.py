import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from perfkit_server.backends.signature import Declared, Signature, complete_config
from perfkit_server.errors import LoadError

X, Y = Declared("x", "FP32", (-1, 3)), Declared("y", "INT64", (-1,))


def complete(text, inputs=(X,), outputs=(Y,)):
    config = text_format.Parse(text, ModelConfig())
    complete_config(config, Signature(inputs, outputs))
    return config


def test_one_value_a_row_becomes_dims_1_with_an_empty_reshape():
    (output,) = complete("").output
    assert (output.dims, output.HasField("reshape"), output.reshape.shape) == ([1], True, [])


def test_a_config_that_lists_its_tensors_keeps_its_batching():
    config = complete('input { name: "x" } output { name: "y" }')
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (0, False)
    assert config.input[0].dims == [-1, 3]


def test_a_fixed_first_dimension_is_not_a_batch():
    config = complete("", inputs=[Declared("x", "FP32", (1, 3))])
    assert (config.max_batch_size, config.input[0].dims) == (0, [1, 3])


def test_tensors_that_the_server_supplies_are_not_asked_of_clients():
    text = """sequence_batching { control_input { name: "start" }
        state { input_name: "before" output_name: "after" } }"""
    inputs = [X, Declared("start", "FP32", (-1, 1)), Declared("before", "FP32", (-1, 1))]
    config = complete(text, inputs, [Y, Declared("after", "FP32", (-1, 1))])
    assert [each.name for each in (*config.input, *config.output)] == ["x", "y"]
    assert config.WhichOneof("scheduling_choice") == "sequence_batching"


def test_a_ragged_input_is_flat_in_the_model():
    text = 'max_batch_size: 4 input { name: "x" dims: -1 allow_ragged_batch: true }'
    assert complete(text, [Declared("x", "FP32", (-1,))]).input[0].dims == [-1]


@pytest.mark.parametrize(
    ("text", "inputs", "message"),
    [
        ('input { name: "z" }', [X], "input 'z', which the model lacks. Use one of: x"),
        ('input { name: "x" data_type: TYPE_FP16 }', [X], "Set its data_type to TYPE_FP32"),
        ('input { name: "x" dims: 4 }', [X], r"shape \[-1,4\], batch included.*dims to \[3\]"),
        ('input { name: "x" dims: -1 }', [X], r"dims to \[3\]"),
        ('input { name: "x" optional: true }', [X], "cannot run without input 'x'"),
        ('input { name: "x" }', [X, Declared("b", "FP32", (-1,))], "needs input 'b'"),
        ("max_batch_size: 8", [Declared("x", "FP32", (1, 3))], "set max_batch_size to 0"),
        ("", [Declared("x", "FP32", None)], "does not declare the type and shape of input 'x'"),
        ('sequence_batching { control_input { name: "go" } }', [X], "input 'go', which the model"),
    ],
)
def test_a_disagreement_names_the_tensor_and_the_fix(text, inputs, message):
    with pytest.raises(LoadError, match=message):
        complete(text, inputs)
