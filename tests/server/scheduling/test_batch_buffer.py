import numpy as np
import pytest
from google.protobuf import text_format

from perfkit_server.backends.batch_buffer import gather, scatter
from perfkit_server.errors import ServerError
from perfkit_server.inference import InferRequest
from perfkit_server.pbtxt import empty_config
from perfkit_server.tensors import Tensor

RAGGED = 'input { name: "x" allow_ragged_batch: true }'


def config(text=""):
    return text_format.Parse(f"max_batch_size: 16 {text}", empty_config())


def requests(*shapes, dtype=np.uint8):
    arrays = [np.full(shape, number, dtype) for number, shape in enumerate(shapes, 1)]
    return [InferRequest("m", {"x": Tensor.from_numpy("x", a)}, ["y"], rows=len(a)) for a in arrays]


@pytest.mark.parametrize("dtype", [np.float32, object])
def test_each_request_gets_its_own_rows_back(dtype):
    batch = requests((1, 3), (2, 3), dtype=dtype)
    arrays, errors = gather(config(), batch)
    assert arrays["x"].shape == (3, 3) and not errors
    for request, response in zip(batch, scatter(config(), batch, {"y": arrays["x"]}), strict=True):
        assert bytes(response.outputs[0].data) == bytes(request.inputs["x"].data)


@pytest.mark.parametrize(
    ("first", "second", "dtype", "got", "expected"),
    [
        ((6, 256, 336, 3), (2, 384, 256, 3), np.uint8, 2138112, 2064384),
        ((6, 256, 256, 3), (6, 256, 336, 3), np.float32, 10911744, 9437184),
    ],
)
def test_unequal_shapes_overflow_with_the_numbers_that_triton_gave(
    first, second, dtype, got, expected
):
    _, errors = gather(config(), requests(first, second, dtype=dtype))
    message = f"unexpected total byte size {got} for input 'x', expecting {expected}"
    assert {position: error.message for position, error in errors.items()} == {1: message}


def test_a_smaller_second_request_is_silently_misread():
    arrays, errors = gather(config(), requests((1, 3), (2, 2)))
    assert not errors and arrays["x"].tolist() == [[1, 1, 1], [2, 2, 2], [2, 0, 0]]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("ELEMENT_COUNT", [3, 4]),
        ("ACCUMULATED_ELEMENT_COUNT", [3, 7]),
        ("ACCUMULATED_ELEMENT_COUNT_WITH_ZERO", [0, 3, 7]),
        ("MAX_ELEMENT_COUNT_AS_SHAPE", [0, 0, 0, 0]),
        ("ITEM_SHAPE", [[3], [2], [2]]),
        ("ITEM_SHAPE_FLATTEN", [3, 2, 2]),
    ],
)
def test_batch_inputs_describe_a_ragged_batch(kind, expected):
    extra = f'batch_input {{ kind: BATCH_{kind} target_name: "n" data_type: 8 source_input: "x" }}'
    arrays, _ = gather(config(RAGGED + extra), requests((1, 3), (2, 2)))
    assert arrays["x"].tolist() == [1, 1, 1, 2, 2, 2, 2] and arrays["n"].tolist() == expected


def test_a_batch_output_takes_the_shapes_of_its_input():
    ragged = config(RAGGED + 'batch_output { target_name: "y" source_input: "x" }')
    responses = scatter(ragged, requests((1, 3), (2, 2)), {"y": np.arange(7)})
    assert [r.outputs[0].to_numpy().tolist() for r in responses] == [[[0, 1, 2]], [[3, 4], [5, 6]]]


def test_an_output_with_the_wrong_rows_is_an_error():
    with pytest.raises(ServerError, match=r"has shape \[2\] for a batch of 3"):
        scatter(config(), requests((1, 3), (2, 3)), {"y": np.arange(2)})
