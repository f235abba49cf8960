"""The gRPC front end: Triton's GRPCInferenceService, and the standard health check."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from perfkit_server.errors import ServerError, Status
from perfkit_server.frontends import grpc_codec
from perfkit_server.frontends.exchange import as_server_error
from perfkit_server.frontends.grpc_stream import InferenceStream
from perfkit_server.model import MAX_REQUESTS_IN_FLIGHT
from perfkit_server.server import Server

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
# HealthCheckResponse with its one field set to SERVING or NOT_SERVING.
_HEALTH_REPLIES = {True: b"\x08\x01", False: b"\x08\x02"}

Fields = dict[str, Any]


def create(server: Server) -> Any:
    """A grpc.aio.Server with no port yet."""
    listener = grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", min(server.max_request_bytes, 2**31 - 1)),
            ("grpc.max_send_message_length", -1),
            ("grpc.so_reuseport", 0),  # Or a second server would silently share the port.
            # gRPC cancels calls at random once 1,000 wait for Python; the model's limit is clearer.
            ("grpc.server.max_pending_requests", MAX_REQUESTS_IN_FLIGHT),
            ("grpc.server.max_pending_requests_hard_limit", 2 * MAX_REQUESTS_IN_FLIGHT),
        ]
    )
    handlers = {
        name: grpc.unary_unary_rpc_method_handler(functools.partial(_control, server, name, call))
        for name, call in _CONTROL_CALLS.items()
    }
    handlers["ModelInfer"] = grpc.unary_unary_rpc_method_handler(functools.partial(_infer, server))
    handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(
        functools.partial(_stream_infer, server)
    )
    health = {"Check": grpc.unary_unary_rpc_method_handler(functools.partial(_health, server))}
    listener.add_generic_rpc_handlers(
        [
            grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers),
            grpc.method_handlers_generic_handler("grpc.health.v1.Health", health),
        ]
    )
    return listener


def _parse(message_type: Any, data: bytes) -> Any:
    try:
        return message_type.FromString(data)
    except DecodeError:
        raise ServerError(f"the message is not a valid {message_type.DESCRIPTOR.name}") from None


def _set_error(context: Any, failure: Exception) -> bytes:
    error = as_server_error(failure)
    context.set_code(grpc.StatusCode[error.status.name])
    context.set_details(error.message)
    return b""


async def _infer(server: Server, data: bytes, context: Any) -> bytes:
    try:
        exchange = grpc_codec.read_request(server, _parse(service_pb2.ModelInferRequest, data))
        if exchange.model.decoupled:
            raise ServerError(
                "ModelInfer RPC doesn't support models with decoupled transaction policy",
                Status.UNIMPLEMENTED,
            )
        server.admit(exchange.model, exchange.request, context.peer)
        response = await server.infer(exchange.model, exchange.request)
        return grpc_codec.write_response(exchange, response)
    except Exception as error:
        return _set_error(context, error)


async def _stream_infer(server: Server, stream: AsyncIterator[bytes], context: Any) -> None:
    ends_on_error = ("triton_grpc_error", "true") in map(tuple, context.invocation_metadata())
    messages = (_parse(service_pb2.ModelInferRequest, data) async for data in stream)
    try:
        await InferenceStream(server, context.peer, ends_on_error).run(messages, context.write)
    except Exception as error:
        _set_error(context, error)


async def _health(server: Server, data: bytes, context: Any) -> bytes:
    return _HEALTH_REPLIES[server.ready]


async def _control(
    server: Server, name: str, call: Callable[[Server, Any], Any], data: bytes, context: Any
) -> bytes:
    try:
        fields = call(server, _parse(getattr(service_pb2, f"{name}Request"), data))
        if isinstance(fields, Awaitable):
            fields = await fields
        return bytes(getattr(service_pb2, f"{name}Response")(**fields or {}).SerializeToString())
    except Exception as error:
        return _set_error(context, error)


def _regions(server: Server, kind: str, name: str) -> Fields:
    return {"regions": {each["name"]: each for each in server.shared_memory.status(kind, name)}}


# Each takes the server and the request, and gives the response's fields.
_CONTROL_CALLS: dict[str, Callable[[Server, Any], Fields | Awaitable[None] | None]] = {
    "ServerLive": lambda server, _: {"live": True},
    "ServerReady": lambda server, _: {"ready": server.ready},
    "ServerMetadata": lambda server, _: server.metadata(),
    "ModelReady": lambda server, r: {"ready": server.is_model_ready(r.name, r.version)},
    "ModelMetadata": lambda server, r: server.model_metadata(r.name, r.version),
    "ModelConfig": lambda server, r: {"config": server.model(r.name, r.version).config},
    "ModelStatistics": lambda server, r: server.statistics(r.name, r.version),
    "RepositoryIndex": lambda server, r: {"models": server.repository.index(r.ready)},
    "RepositoryModelLoad": lambda server, r: server.load(
        r.model_name, grpc_codec.plain_parameters(r.parameters)
    ),
    "RepositoryModelUnload": lambda server, r: server.unload(
        r.model_name, grpc_codec.plain_parameters(r.parameters)
    ),
    "SystemSharedMemoryStatus": lambda server, r: _regions(server, "system", r.name),
    "SystemSharedMemoryRegister": lambda server, r: server.shared_memory.register_system(
        r.name, r.key, r.offset, r.byte_size
    ),
    "SystemSharedMemoryUnregister": lambda server, r: server.shared_memory.unregister(
        "system", r.name
    ),
    "CudaSharedMemoryStatus": lambda server, r: _regions(server, "cuda", r.name),
    "CudaSharedMemoryRegister": lambda server, r: server.shared_memory.register_cuda(
        r.name, r.raw_handle, r.device_id, r.byte_size
    ),
    "CudaSharedMemoryUnregister": lambda server, r: server.shared_memory.unregister("cuda", r.name),
}
