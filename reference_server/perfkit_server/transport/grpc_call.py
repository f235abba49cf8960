"""One gRPC call on an HTTP/2 stream: length-prefixed messages, a deadline, and a status."""

import asyncio
import re
import struct
from collections.abc import Callable, Sequence
from typing import Protocol
from urllib.parse import quote

from perfkit_server.errors import ServerError, Status
from perfkit_server.tensors import Buffer
from perfkit_server.transport.compression import decompress
from perfkit_server.transport.http2 import Http2Connection, Stream
from perfkit_server.transport.http2_frames import Headers, encode_headers
from perfkit_server.transport.limits import Upload, too_large

_PREFIX = struct.Struct(">BI")  # Whether the message is compressed, and its length.
_RESPONSE_HEADERS = encode_headers(
    (b":status", b"200"),
    (b"content-type", b"application/grpc"),
    (b"grpc-accept-encoding", b"identity,deflate,gzip"),
)
_OK_TRAILERS = encode_headers((b"grpc-status", b"0"))
_NOT_GRPC = encode_headers((b":status", b"415"))
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_UNIT_S = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")


class Method(Protocol):
    """The server's side of one call. A ServerError from the first two ends the call."""

    def on_message(self, message: Buffer) -> None: ...

    def on_end(self) -> None: ...

    def on_cancel(self) -> None:
        """The call is over before the method finished it."""


class GrpcCall:
    __slots__ = (
        *("_deadline", "_length", "_method", "_prefix", "_replied", "_stream", "_upload"),
        *("connection", "headers"),
    )

    def __init__(self, connection: Http2Connection, stream: Stream, headers: Headers) -> None:
        self.connection, self.headers, self._stream = connection, headers, stream
        self._method: Method | None = None
        self._prefix = b""
        self._length = 0
        self._upload = Upload(connection.limits)
        self._deadline: asyncio.TimerHandle | None = None
        self._replied = False

    @property
    def is_open(self) -> bool:
        return self._stream.receiver is not None

    @property
    def is_mid_message(self) -> bool:
        return bool(self._prefix)

    def start(self, find_method: Callable[["GrpcCall"], Method]) -> None:
        if not self.headers.get(b"content-type", b"").startswith(b"application/grpc"):
            self.connection.end(self._stream, _NOT_GRPC)
            return
        self._stream.receiver = self
        timeout = self.headers.get(b"grpc-timeout")
        if timeout and (found := _TIMEOUT.fullmatch(timeout)):
            expired = ServerError("Deadline Exceeded", Status.DEADLINE_EXCEEDED)
            timeout_s = int(found[1]) * _UNIT_S[found[2]]
            self._deadline = self.connection.loop.call_later(timeout_s, self.abort, expired)
        try:
            self._method = find_method(self)
        except ServerError as error:
            self.abort(error)

    def send(self, message: Sequence[Buffer]) -> None:
        """One message, given in parts so that tensors need not be copied."""
        if not self.is_open:
            return
        if not self._replied:
            self._replied = True
            self.connection.send_headers(self._stream, _RESPONSE_HEADERS)
        prefix = _PREFIX.pack(False, sum(map(len, message)))
        self.connection.send_data(self._stream, [prefix, *filter(None, message)])

    def finish(self, error: ServerError | None = None) -> None:
        if not self.is_open:
            return
        trailers = _OK_TRAILERS
        if error:
            trailers = encode_headers(
                (b"grpc-status", b"%d" % error.status.grpc),
                (b"grpc-message", quote(error.message.strip(), _UNESCAPED).encode()),
            )
        self.connection.end(
            self._stream, trailers if self._replied else _RESPONSE_HEADERS + trailers
        )
        self._release()

    def abort(self, error: ServerError) -> None:
        """Ends the call, and whatever its method has under way."""
        method = self._method
        self.finish(error.fit_to_send())
        if method:
            method.on_cancel()

    def on_data(self, data: memoryview) -> None:
        try:
            while data and self._method:
                data = self._read_message(data)
        except ServerError as error:
            self.abort(error)

    def on_end(self) -> None:
        try:
            if self._prefix:
                raise ServerError("the request ends in the middle of a message", Status.INTERNAL)
            if self._method:
                self._method.on_end()
        except ServerError as error:
            self.abort(error)

    def on_reset(self) -> None:
        method = self._method
        self._release()
        if method:
            method.on_cancel()

    def _read_message(self, data: memoryview) -> memoryview:
        """Takes what belongs to the current message, and returns the rest."""
        limit_bytes = self.connection.limits.request_bytes
        if missing := _PREFIX.size - len(self._prefix):
            self._prefix += data[:missing]
            data = data[missing:]
            if len(self._prefix) < _PREFIX.size:
                return data
            self._length = _PREFIX.unpack(self._prefix)[1]
            if self._length > limit_bytes:
                raise too_large(limit_bytes)
        missing = self._length - self._upload.size
        self._upload.add(data[:missing])
        if len(data) >= missing and self._method:
            message: Buffer = self._upload.take()
            if self._prefix[0]:
                coding = self.headers.get(b"grpc-encoding", b"").decode("latin-1")
                message = decompress(message, coding, limit_bytes)
            self._prefix = b""
            self._method.on_message(message)
        return data[missing:]

    def _release(self) -> None:
        self._method = None
        if self._upload.size:
            self._upload.take()
        if self._deadline:
            self._deadline.cancel()
