"""Senders on grpcio: unary calls, for comparison with the thin client, and streams."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from perfkit.tensors import InferRequest
from perfkit.wire.bodies import Body
from perfkit.wire.calls import (
    CONNECTION,
    MAX_ERROR_CHARACTERS,
    PROTOCOL,
    Failure,
    Listener,
    Ticket,
    reply_too_large,
)
from perfkit.wire.endpoint import Endpoint
from perfkit.wire.grpc_codec import SERVICE, framed, request_body
from perfkit.wire.grpcio_calls import failure_of, metadata_of, open_channel
from perfkit.wire.options import WireOptions
from perfkit.wire.placement import Placement
from perfkit.wire.senders.sender import Sender

_CONNECT_TIMEOUT_S = 5
_PAUSE_AFTER_BREAK_S = 0.05  # Keeps a closed loop from spinning on a server that is down.


class _OnGrpcio(Sender):
    def __init__(self, endpoint: Endpoint, options: WireOptions, listener: Listener) -> None:
        self._options = options
        self._listener = listener
        self._metadata = metadata_of(endpoint)
        self._channel = open_channel(grpc.aio, endpoint, options.compression)

    async def connect(self, in_flight: int) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._channel.channel_ready(), _CONNECT_TIMEOUT_S)

    def encode(self, request: InferRequest, placement: Placement | None = None) -> Body:
        return request_body(request, self._options, placement)

    async def close(self) -> None:
        await self._channel.close()


class UnarySender(_OnGrpcio):
    def __init__(self, endpoint: Endpoint, options: WireOptions, listener: Listener) -> None:
        super().__init__(endpoint, options, listener)
        self._infer = self._channel.unary_unary(SERVICE + "ModelInfer")
        self._calls: dict[bytes, tuple[Ticket, asyncio.Task[None]]] = {}

    def send(self, encoded: Body, request_id: bytes, ticket: Ticket) -> None:
        call = self._call(encoded.before_id + request_id + encoded.after_id, request_id)
        self._calls[request_id] = (ticket, asyncio.get_running_loop().create_task(call))

    def abandon(self, is_overdue: Callable[[Ticket], bool]) -> list[Ticket]:
        overdue = list(takewhile(lambda each: is_overdue(each[1][0]), self._calls.items()))
        for request_id, (_, task) in overdue:
            del self._calls[request_id]
            task.cancel()
        return [ticket for _, (ticket, _) in overdue]

    async def _call(self, request: bytes, request_id: bytes) -> None:
        try:
            response = await self._infer(request, metadata=self._metadata)
        except grpc.RpcError as error:
            failure = failure_of(error)
            if failure.status == CONNECTION:
                await asyncio.sleep(_PAUSE_AFTER_BREAK_S)
            self._listener.on_failure(self._calls.pop(request_id)[0], failure)
        else:
            self._listener.on_reply(self._calls.pop(request_id)[0], framed(response), -1)


@dataclass
class _StreamedCall:
    ticket: Ticket
    responses: list[bytes] = field(default_factory=list)
    received_bytes: int = 0
    first_response_ns: int = 0


class StreamSender(_OnGrpcio):
    """All calls share one ModelStreamInfer stream, which is opened again if it breaks.

    A call's reply is its responses in a row, without their ids, which have served to find it.
    """

    def __init__(self, endpoint: Endpoint, options: WireOptions, listener: Listener) -> None:
        super().__init__(endpoint, options, listener)
        self._calls: dict[str, _StreamedCall] = {}
        self._outbox: asyncio.Queue[tuple[Body, bytes] | None] = asyncio.Queue()
        self._reader: asyncio.Task[None] | None = None

    def send(self, encoded: Body, request_id: bytes, ticket: Ticket) -> None:
        self._calls[request_id.decode()] = _StreamedCall(ticket)
        self._outbox.put_nowait((encoded, request_id))
        if self._reader is None:
            self._reader = asyncio.get_running_loop().create_task(self._read_stream())

    def abandon(self, is_overdue: Callable[[Ticket], bool]) -> list[Ticket]:
        overdue = list(takewhile(lambda each: is_overdue(self._calls[each].ticket), self._calls))
        return [self._calls.pop(request_id).ticket for request_id in overdue]

    async def close(self) -> None:
        self._calls.clear()
        if self._reader:
            self._outbox.put_nowait(None)
            await asyncio.wait([self._reader], timeout=1)
        await super().close()

    async def _read_stream(self) -> None:
        stream = self._channel.stream_stream(SERVICE + "ModelStreamInfer")
        call = stream(self._requests(self._outbox), metadata=self._metadata)
        failure = Failure(CONNECTION, "the server ended the stream before the reply")
        try:
            async for message in call:
                self._on_message(service_pb2.ModelStreamInferResponse.FromString(message))
        except grpc.RpcError as error:
            failure = failure_of(error)
        except DecodeError as error:
            call.cancel()
            failure = Failure(PROTOCOL, f"the reply is not a ModelStreamInferResponse ({error})")
        await asyncio.sleep(_PAUSE_AFTER_BREAK_S)
        self._outbox.put_nowait(None)
        broken, self._calls, self._outbox, self._reader = self._calls, {}, asyncio.Queue(), None
        for each in broken.values():
            self._listener.on_failure(each.ticket, failure)

    def _on_message(self, message: Any) -> None:
        response = message.infer_response
        request_id = response.id or next(iter(self._calls), "")  # Without ids, order must do.
        call = self._calls.get(request_id)
        if call is None:
            return  # Its call has timed out.
        if message.error_message:
            failure = Failure("stream error", message.error_message[:MAX_ERROR_CHARACTERS])
            self._listener.on_failure(self._calls.pop(request_id).ticket, failure)
            return
        flags = response.parameters
        is_last = "triton_final_response" not in flags or flags["triton_final_response"].bool_param
        if response.outputs:
            call.first_response_ns = call.first_response_ns or time.monotonic_ns()
            response.ClearField("id")
            response.ClearField("parameters")
            call.responses.append(framed(response.SerializeToString(deterministic=True)))
            call.received_bytes += len(call.responses[-1])
        if call.received_bytes > self._listener.max_reply_bytes:
            del self._calls[request_id]
            self._listener.on_failure(call.ticket, reply_too_large(self._listener.max_reply_bytes))
        elif is_last:
            del self._calls[request_id]
            first_ns = call.first_response_ns or time.monotonic_ns()
            self._listener.on_streamed(call.ticket, first_ns, len(call.responses))
            self._listener.on_reply(call.ticket, b"".join(call.responses), -1)

    async def _requests(
        self, outbox: asyncio.Queue[tuple[Body, bytes] | None]
    ) -> AsyncIterator[bytes]:
        while entry := await outbox.get():
            body, request_id = entry
            if request_id.decode() in self._calls:  # Or it timed out while it waited here.
                yield body.before_id + request_id + body.after_id
