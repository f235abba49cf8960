"""KServe v2's gRPC inference messages, to and from the server's own types."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2

from perfkit_server.errors import ServerError
from perfkit_server.frontends.exchange import Exchange, check_count, checked_shape
from perfkit_server.inference import InferRequest, InferResponse, Parameter
from perfkit_server.server import Server, parse_version
from perfkit_server.tensors import NUMPY_TYPES, Buffer, Tensor, join_strings

_CONTENTS_FIELD = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
_PARAMETER_FIELD = {bool: "bool_param", int: "int64_param", float: "double_param"}
# Protobuf's tags for two length-delimited fields, which are written here to save copying tensors.
_RAW_OUTPUT_CONTENTS_TAG = bytes([6 << 3 | 2])
_INFER_RESPONSE_TAG = bytes([2 << 3 | 2])


def plain_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    if not parameters:
        return {}
    check_count("parameters", len(parameters))
    values = {}
    for key, parameter in parameters.items():
        choice = parameter.WhichOneof("parameter_choice")
        if choice is None:
            raise ServerError(f"parameter '{key}' has no value")
        values[key] = getattr(parameter, choice)
    return values


def read_request(server: Server, message: Any) -> Exchange:
    version = parse_version(message.model_version)
    request = InferRequest(message.model_name, {}, version=version, id=message.id)
    model = server.repository.find(request.model, version)
    exchange = Exchange(model, request, server.shared_memory)
    inputs, outputs, raw = message.inputs, message.outputs, message.raw_input_contents
    check_count("tensors", len(inputs) + len(outputs))
    if message.parameters:
        exchange.set_parameters(plain_parameters(message.parameters))
    raw_used = 0
    for entry in inputs:
        name = entry.name
        data = exchange.shared_input(plain_parameters(entry.parameters))
        if data is None and not raw:
            data = _typed_contents(entry)
        elif data is None:
            if entry.contents.ByteSize():
                raise ServerError(
                    "contents field must not be specified when using raw_input_contents for "
                    f"'{name}' for model '{model.name}'"
                )
            data = raw[raw_used] if raw_used < len(raw) else b""
            raw_used += 1
        exchange.add_input(Tensor(name, entry.datatype, checked_shape(name, entry.shape), data))
    if raw_used < len(raw):
        raise ServerError(f"raw_input_contents has {len(raw)} entries for {raw_used} inputs")
    for entry in outputs:
        exchange.add_output(entry.name, plain_parameters(entry.parameters))
    return exchange


def _typed_contents(entry: Any) -> Buffer:
    if entry.datatype not in _CONTENTS_FIELD:
        return b""  # The model's checks name the wrong type or the missing bytes.
    values = getattr(entry.contents, _CONTENTS_FIELD[entry.datatype])
    if entry.datatype == "BYTES":
        return join_strings(values)
    try:
        return np.fromiter(values, NUMPY_TYPES[entry.datatype], len(values)).tobytes()
    except OverflowError as error:
        raise ServerError(f"input '{entry.name}' does not fit {entry.datatype}: {error}") from None


def write_response(exchange: Exchange, response: InferResponse) -> bytes:
    return b"".join(_response_parts(exchange, response, response.parameters))


def write_stream_response(exchange: Exchange, response: InferResponse) -> bytes:
    parameters = response.parameters | {"triton_final_response": response.final}
    parts = _response_parts(exchange, response, parameters)
    return b"".join([_INFER_RESPONSE_TAG, _varint(sum(map(len, parts))), *parts])


def write_stream_error(request_id: str, error: ServerError, final: bool | None) -> bytes:
    """As in Triton, `final` is None for a request that no model accepted."""
    message = service_pb2.ModelStreamInferResponse(error_message=error.message or "unknown error")
    message.infer_response.id = request_id
    if final is not None:
        message.infer_response.parameters["triton_final_response"].bool_param = final
    return bytes(message.SerializeToString())


def _response_parts(
    exchange: Exchange, response: InferResponse, parameters: Mapping[str, Parameter]
) -> list[Buffer]:
    message = service_pb2.ModelInferResponse(
        model_name=exchange.model.name,
        model_version=str(exchange.model.version),
        id=exchange.request.id,
    )
    for key, value in parameters.items():
        setattr(message.parameters[key], _PARAMETER_FIELD.get(type(value), "string_param"), value)
    parts: list[Buffer] = []
    for output in response.outputs:
        tensor, target = exchange.finish_output(output)
        message.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        data = b"" if target else tensor.data
        parts += [_RAW_OUTPUT_CONTENTS_TAG, _varint(len(data)), data]
    return [message.SerializeToString(), *parts]


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
