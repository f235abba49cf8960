"""The HTTP front end: reads bodies within limits, routes them, and writes replies."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from urllib.parse import unquote

from aiohttp import web

from perfkit_server.errors import LoadError, ServerError, Status
from perfkit_server.frontends import compression, http_control
from perfkit_server.frontends.exchange import Exchange, as_server_error, too_large
from perfkit_server.frontends.http_codec import HttpInference, parse_object, to_json
from perfkit_server.inference import InferRequest
from perfkit_server.server import Server, parse_version
from perfkit_server.tensors import Buffer

BODY_IDLE_S = 30.0  # How long an upload may pause.
_HEADER_LENGTH = "Inference-Header-Content-Length"
_INFER_PATH = re.compile(http_control.MODEL_PATH + "/infer")
_BACKLOG = 4096

# aiohttp logs a traceback for each malformed request, which it has already answered with 400.
_SILENT = logging.getLogger("perfkit_server_http")
_SILENT.disabled = True


class HttpListener:
    def __init__(self, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        self._connections = web.Server(
            handler, access_log=None, logger=_SILENT, auto_decompress=False, read_bufsize=1 << 20
        )
        self._listener: asyncio.Server | None = None

    async def bind(self, host: str, port: int, flag: str) -> int:
        """Returns the port. Until `start`, connections are refused."""
        try:
            self._listener = await asyncio.get_running_loop().create_server(
                self._connections, host, port, backlog=_BACKLOG, start_serving=False
            )
        except OSError as error:
            raise cannot_listen(host, port, flag, error.strerror or str(error)) from error
        return int(self._listener.sockets[0].getsockname()[1])

    async def start(self) -> None:
        assert self._listener
        await self._listener.start_serving()

    async def stop(self, grace_s: float) -> None:
        """Lets the replies that are being written go out."""
        if self._listener:
            self._listener.close()
        self._connections.pre_shutdown()
        await self._connections.shutdown(grace_s)


def cannot_listen(host: str, port: int, flag: str, reason: str) -> LoadError:
    reason = reason.rpartition(": ")[2]
    return LoadError(
        f"cannot listen on {host} port {port} ({reason}). Choose another with {flag}, "
        "or 0 for any free port."
    )


class HttpFrontend:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._uploading_bytes = 0

    async def handle(self, request: web.BaseRequest) -> web.Response:
        try:
            path = request.rel_url.raw_path
            if found := _INFER_PATH.fullmatch(path):
                if request.method != "POST":
                    return _json_reply({"error": "Method Not Allowed"}, 405)
                return await self._infer(request, unquote(found["name"]), found["version"] or "")
            method, handler, arguments = http_control.find_route(path)
            if request.method != method:
                return _json_reply({"error": "Method Not Allowed"}, 405)
            body = await self._read_body(request)
            result = await handler(self._server, parse_object(body) if body else {}, **arguments)
            return web.Response() if result is None else _json_reply(result)
        except Exception as failure:
            error = as_server_error(failure)
            return _json_reply({"error": error.message}, error.status.http)

    async def _infer(self, http: web.BaseRequest, name: str, version: str) -> web.Response:
        server, headers = self._server, http.headers
        body = await self._read_body(http)
        request = InferRequest(name, {}, version=parse_version(version))
        model = server.repository.find(name, request.version)
        if model.decoupled:
            raise ServerError(
                "HTTP end point doesn't support models with decoupled transaction policy",
                Status.UNIMPLEMENTED,
            )
        call = HttpInference(Exchange(model, request, server.shared_memory))
        call.read(body, headers.get(_HEADER_LENGTH))
        server.admit(model, request, lambda: f":{http.get_extra_info('peername', ('', 0))[1]}")
        header, binary = call.write(await server.infer(model, request))

        reply_headers = {"Content-Type": "application/json"}
        if binary:
            reply_headers["Content-Type"] = "application/octet-stream"
            reply_headers[_HEADER_LENGTH] = str(len(header))
        reply = b"".join([header, *binary])
        accepted = headers.get("Accept-Encoding")
        if accepted and (coding := compression.preferred_coding(accepted)):
            reply_headers["Content-Encoding"] = coding
            reply = await asyncio.to_thread(compression.compress, reply, coding)
        return web.Response(body=reply, headers=reply_headers)

    async def _read_body(self, request: web.BaseRequest) -> Buffer:
        limit = self._server.max_request_bytes
        if (request.content_length or 0) > limit:
            raise too_large(limit)
        content = request.content
        body = content.read_nowait() if content.is_eof() else await self._receive(request)
        coding = request.headers.get("Content-Encoding", "identity").strip().lower()
        if coding == "identity":
            return body
        # On the event loop, so that only one body at a time can swell to the limit.
        return compression.decompress(body, coding, limit)

    async def _receive(self, request: web.BaseRequest) -> bytes:
        server, content = self._server, request.content
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunks, size = [], 0
        try:
            while not content.at_eof():
                async with asyncio.timeout(BODY_IDLE_S):
                    chunk, _ = await content.readchunk()
                chunks.append(chunk)
                size += len(chunk)
                self._uploading_bytes += len(chunk)
                if size > server.max_request_bytes:
                    raise too_large(server.max_request_bytes)
                if self._uploading_bytes > max(server.max_queue_bytes, server.max_request_bytes):
                    raise ServerError("Exceeds maximum queue size", Status.UNAVAILABLE)
        except TimeoutError:
            raise ServerError(f"the request body stopped after {size} bytes") from None
        except web.RequestPayloadError as error:
            raise ServerError(f"the request body is malformed: {error}") from None
        finally:
            self._uploading_bytes -= size
        return b"".join(chunks)


def _json_reply(value: object, status: int = 200) -> web.Response:
    return web.Response(body=to_json(value), status=status, content_type="application/json")
