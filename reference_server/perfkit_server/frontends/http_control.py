"""The HTTP routes other than inference: health, metadata, the repository and shared memory."""

import base64
import re
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

from perfkit_server.config import as_json
from perfkit_server.errors import ServerError, Status
from perfkit_server.frontends.exchange import flag, unsigned
from perfkit_server.frontends.http_codec import member
from perfkit_server.server import Server

MODEL_PATH = r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[0-9]+))?"
_REGION_PATH = r"/v2/(?P<kind>system|cuda)sharedmemory(?:/region/(?P<name>[^/]+))?"

# Takes the server, the JSON body and the path's named parts; returns JSON, or None for no body.
Handler = Callable[..., Awaitable[Any]]
Body = dict[str, Any]
_ROUTES: list[tuple[str, re.Pattern[str], Handler]] = []


def find_route(path: str) -> tuple[str, Handler, dict[str, str]]:
    """The method that the path takes, its handler, and the handler's arguments."""
    for method, pattern, handler in _ROUTES:
        if found := pattern.fullmatch(path):
            return method, handler, {k: unquote(v) for k, v in found.groupdict("").items()}
    raise ServerError("Not Found", Status.NOT_FOUND)


def _route(method: str, pattern: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _ROUTES.append((method, re.compile(pattern), handler))
        return handler

    return register


@_route("GET", "/v2/?")
async def _server_metadata(server: Server, body: Body) -> Any:
    return server.metadata()


@_route("GET", "/v2/health/live")
async def _live(server: Server, body: Body) -> None:
    pass


@_route("GET", "/v2/health/ready")
async def _ready(server: Server, body: Body) -> None:
    if not server.ready:
        raise ServerError("Server not ready")


@_route("GET", "/v2/models/stats")
@_route("GET", MODEL_PATH + "/stats")
async def _statistics(server: Server, body: Body, name: str = "", version: str = "") -> Any:
    return server.statistics(name, version)


@_route("GET", MODEL_PATH)
async def _model_metadata(server: Server, body: Body, name: str, version: str) -> Any:
    return server.model_metadata(name, version)


@_route("GET", MODEL_PATH + "/ready")
async def _model_ready(server: Server, body: Body, name: str, version: str) -> None:
    if not server.is_model_ready(name, version):
        raise ServerError("Model version not ready")


@_route("GET", MODEL_PATH + "/config")
async def _model_config(server: Server, body: Body, name: str, version: str) -> Any:
    return as_json(server.model(name, version).config)


@_route("POST", "/v2/repository/index")
async def _index(server: Server, body: Body) -> Any:
    return server.repository.index(flag(body, "ready"))


@_route("POST", "/v2/repository/models/(?P<name>[^/]+)/load")
async def _load(server: Server, body: Body, name: str) -> None:
    await server.load(name, member(body, "parameters", dict, {}))


@_route("POST", "/v2/repository/models/(?P<name>[^/]+)/unload")
async def _unload(server: Server, body: Body, name: str) -> None:
    await server.unload(name, member(body, "parameters", dict, {}))


@_route("GET", _REGION_PATH + "/status")
async def _region_status(server: Server, body: Body, kind: str, name: str) -> Any:
    return server.shared_memory.status(kind, name)


@_route("POST", _REGION_PATH + "/register")
async def _register(server: Server, body: Body, kind: str, name: str) -> None:
    member(body, "byte_size", int)
    byte_size = unsigned(body, "byte_size")
    if kind == "system":
        key, offset = member(body, "key", str), unsigned(body, "offset")
        server.shared_memory.register_system(name, key, offset, byte_size)
        return
    try:
        raw_handle = base64.b64decode(member(member(body, "raw_handle", dict), "b64", str))
    except ValueError as error:
        raise ServerError(f"Unable to parse 'raw_handle': {error}") from error
    server.shared_memory.register_cuda(name, raw_handle, unsigned(body, "device_id"), byte_size)


@_route("POST", _REGION_PATH + "/unregister")
async def _unregister(server: Server, body: Body, kind: str, name: str) -> None:
    server.shared_memory.unregister(kind, name)
