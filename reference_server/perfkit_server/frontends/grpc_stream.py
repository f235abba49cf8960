"""One ModelStreamInfer call: many requests in, and their responses out as they come."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from perfkit_server.errors import ServerError, Status
from perfkit_server.frontends import grpc_codec
from perfkit_server.frontends.exchange import Exchange, as_server_error
from perfkit_server.inference import InferRequest, InferResponse
from perfkit_server.model import Model
from perfkit_server.scheduling.job import Job
from perfkit_server.server import Server

_MESSAGE_OVERHEAD_BYTES = 256  # So that a flood of tiny responses also reaches the limit.


class InferenceStream:
    def __init__(self, server: Server, peer: Callable[[], str], ends_on_error: bool) -> None:
        self._server, self._peer, self._ends_on_error = server, peer, ends_on_error
        self._in_flight: dict[InferRequest, tuple[Model, Job]] = {}
        # An error ends the stream with its status, and None ends it well.
        self._outgoing = asyncio.Queue[bytes | ServerError | None]()
        self._unsent_bytes = 0
        self._all_read = self._ended = False

    async def run(
        self, messages: AsyncIterator[Any], write: Callable[[bytes], Awaitable[None]]
    ) -> None:
        reader = asyncio.create_task(self._read(messages))
        try:
            while (item := await self._outgoing.get()) is not None:
                if isinstance(item, ServerError):
                    raise item
                await write(item)
                self._unsent_bytes -= len(item) + _MESSAGE_OVERHEAD_BYTES
        finally:
            reader.cancel()
            self._cancel_requests()

    async def _read(self, messages: AsyncIterator[Any]) -> None:
        try:
            async for message in messages:
                self._submit(message)
                if self._ended:
                    return
        except Exception as error:
            self._outgoing.put_nowait(as_server_error(error))
        self._all_read = True
        self._end_if_done()

    def _submit(self, message: Any) -> None:
        try:
            exchange = grpc_codec.read_request(self._server, message)
            model, request = exchange.model, exchange.request
            self._server.admit(model, request, self._peer)
            job = model.submit(request, functools.partial(self._on_response, exchange))
            self._in_flight[request] = model, job
        except Exception as error:
            self._send(grpc_codec.write_stream_error(message.id, as_server_error(error), None))

    def _on_response(self, exchange: Exchange, response: InferResponse) -> None:
        failure: Exception | None = response.error
        is_empty_final = exchange.model.decoupled and response.final and not response.outputs
        if not failure and (exchange.wants_empty_final or not is_empty_final):
            try:
                self._send(grpc_codec.write_stream_response(exchange, response))
            except Exception as error:
                failure = error
        if failure and self._ends_on_error:
            self._outgoing.put_nowait(as_server_error(failure))
        elif failure:
            request_id, safe = exchange.request.id, as_server_error(failure)
            self._send(grpc_codec.write_stream_error(request_id, safe, response.final))
        if response.final:
            self._in_flight.pop(exchange.request, None)
            self._end_if_done()

    def _send(self, message: bytes) -> None:
        if self._ended:
            return
        if self._unsent_bytes > self._server.max_queue_bytes:
            reason = "the client does not read its responses as fast as they come"
            self._outgoing.put_nowait(ServerError(reason, Status.RESOURCE_EXHAUSTED))
            self._cancel_requests()
            return
        self._unsent_bytes += len(message) + _MESSAGE_OVERHEAD_BYTES
        self._outgoing.put_nowait(message)

    def _end_if_done(self) -> None:
        if self._all_read and not self._in_flight:
            self._outgoing.put_nowait(None)

    def _cancel_requests(self) -> None:
        self._ended = True
        for model, job in list(self._in_flight.values()):
            model.cancel(job)
