"""The gRPC front end: Triton's GRPCInferenceService, and the standard health check."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from tritonclient.grpc import service_pb2

from perfkit_server.errors import ServerError, Status, as_server_error
from perfkit_server.frontends import grpc_codec
from perfkit_server.frontends.exchange import Exchange
from perfkit_server.frontends.grpc_stream import InferenceStream
from perfkit_server.inference import InferResponse
from perfkit_server.server import Server
from perfkit_server.tensors import Buffer
from perfkit_server.threads import in_background
from perfkit_server.transport.grpc_call import GrpcCall, Method
from perfkit_server.transport.http2 import Http2Connection, Stream
from perfkit_server.transport.http2_frames import Headers

_SERVICE = "/inference.GRPCInferenceService/"
# HealthCheckResponse with its one field set to SERVING or NOT_SERVING.
_HEALTH_REPLIES = {True: b"\x08\x01", False: b"\x08\x02"}

Fields = dict[str, Any]


class GrpcFrontend:
    def __init__(self, server: Server) -> None:
        self._server = server
        methods: dict[str, Callable[[Server, GrpcCall], Method]] = {
            _SERVICE + "ModelInfer": _Inference,
            _SERVICE + "ModelStreamInfer": InferenceStream,
            "/grpc.health.v1.Health/Check": _HealthCheck,
        }
        methods |= {_SERVICE + name: functools.partial(_Control, name) for name in _CONTROL_CALLS}
        self._methods = {path.encode(): method for path, method in methods.items()}

    def on_stream(self, connection: Http2Connection, stream: Stream, headers: Headers) -> None:
        GrpcCall(connection, stream, headers).start(self._find_method)

    def _find_method(self, call: GrpcCall) -> Method:
        path = call.headers.get(b":path", b"")
        if path not in self._methods:
            raise ServerError(f"no method {path.decode('latin-1')}", Status.UNIMPLEMENTED)
        return self._methods[path](self._server, call)


class _Unary:
    def __init__(self, server: Server, call: GrpcCall) -> None:
        self._server, self._call = server, call
        self._has_message = False

    def _answer(self, message: Buffer) -> None:
        raise NotImplementedError

    def on_message(self, message: Buffer) -> None:
        """At once: a message that waited for the end of its stream would count towards no limit."""
        if self._has_message:
            raise ServerError("this method takes one message, not several", Status.INTERNAL)
        self._has_message = True
        try:
            self._answer(message)
        except Exception as error:
            self._call.finish(as_server_error(error))

    def on_end(self) -> None:
        if not self._has_message:
            raise ServerError("the call has no message", Status.INTERNAL)

    def on_cancel(self) -> None:
        pass

    def _reply(self, message: list[Buffer]) -> None:
        self._call.send(message)
        self._call.finish()


class _Inference(_Unary):
    _cancel: Callable[[], None] | None = None

    def _answer(self, message: Buffer) -> None:
        exchange = grpc_codec.read_request(self._server, *grpc_codec.parse_request(message))
        model, exchange.request.message_bytes = exchange.model, len(message)
        if model.decoupled:
            raise ServerError(
                "ModelInfer RPC doesn't support models with decoupled transaction policy",
                Status.UNIMPLEMENTED,
            )
        deliver = functools.partial(self._on_response, exchange)
        job = self._server.submit(model, exchange.request, deliver, self._call.connection)
        self._cancel = functools.partial(model.cancel, job)

    def on_cancel(self) -> None:
        if self._cancel:
            self._cancel()

    def _on_response(self, exchange: Exchange, response: InferResponse) -> None:
        if response.error:
            self._call.finish(response.error.fit_to_send())
        elif self._call.is_open:
            try:
                self._reply(grpc_codec.write_response(exchange, response))
            except Exception as error:
                self._call.finish(as_server_error(error))


class _HealthCheck(_Unary):
    def _answer(self, message: Buffer) -> None:
        self._reply([_HEALTH_REPLIES[self._server.ready]])


class _Control(_Unary):
    def __init__(self, name: str, server: Server, call: GrpcCall) -> None:
        super().__init__(server, call)
        self._name = name

    def _answer(self, message: Buffer) -> None:
        request = grpc_codec.parse(getattr(service_pb2, f"{self._name}Request"), message)
        in_background(self._run(request))

    async def _run(self, request: Any) -> None:
        try:
            fields = _CONTROL_CALLS[self._name](self._server, request)
            if isinstance(fields, Awaitable):
                await fields
                fields = None
            response = getattr(service_pb2, f"{self._name}Response")(**fields or {})
            self._reply([response.SerializeToString()])
        except Exception as error:
            self._call.finish(as_server_error(error))


def _regions(server: Server, kind: str, name: str) -> Fields:
    return {"regions": {each["name"]: each for each in server.shared_memory.status(kind, name)}}


# Each takes the server and the request, and gives the response's fields.
_CONTROL_CALLS: dict[str, Callable[[Server, Any], Fields | Awaitable[object] | None]] = {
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
