"""An HTTP/2 server connection: streams, settings and flow control.

Clients get windows so wide that they never wait; a request over a limit is refused instead.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from perfkit_server.tensors import Buffer
from perfkit_server.transport import http2_frames as h2
from perfkit_server.transport.http2_frames import ErrorCode, Headers, Http2Error
from perfkit_server.transport.limits import MAX_HEADER_BYTES, Limits
from perfkit_server.transport.listener import Connection

MAX_STREAMS = 20_000
_WINDOW = 1 << 30
_PART_OVERHEAD_BYTES = 200  # So that a flood of tiny replies also reaches the limit.
_EMPTY_TABLE = b"\x20"  # Tells the client that our headers use no table, whatever size it allows.
_OUR_SETTINGS = {
    h2.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    h2.INITIAL_WINDOW_SIZE: _WINDOW,
    h2.MAX_FRAME_SIZE: h2.FRAME_LIMIT_BYTES,
    h2.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
}
_FIXED_LENGTHS = {h2.PING: 8, h2.RST_STREAM: 4, h2.WINDOW_UPDATE: 4}


class Receiver(Protocol):
    @property
    def is_mid_message(self) -> bool: ...

    def on_data(self, data: memoryview) -> None: ...

    def on_end(self) -> None:
        """The client has sent all that it will."""

    def on_reset(self) -> None:
        """The client has cancelled, or gone."""


class Stream:
    __slots__ = ("client_done", "id", "receiver", "trailers", "unacknowledged", "unsent", "window")

    def __init__(self, stream_id: int, window: int) -> None:
        self.id, self.window = stream_id, window
        self.receiver: Receiver | None = None  # None once the server has ended its side.
        self.unsent: deque[Buffer] = deque()
        self.trailers: bytes | None = None
        self.unacknowledged = 0
        self.client_done = False


class Http2Connection(Connection):
    def __init__(
        self, limits: Limits, on_stream: Callable[["Http2Connection", Stream, Headers], None]
    ) -> None:
        """`on_stream` sets the stream's receiver, or ends the stream."""
        super().__init__(limits)
        self._on_stream = on_stream
        self._reader, self._decoder = h2.FrameReader(), h2.HeaderDecoder()
        self._streams: dict[int, Stream] = {}
        self._uploading: dict[int, Stream] = {}  # Those that the client has not ended.
        self._blocked: dict[int, Stream] = {}  # Those that wait for a window.
        self._last_stream_id = 0
        self._partial_headers: tuple[int, int, bytearray] | None = None
        self._window = self._initial_window = h2.DEFAULT_WINDOW
        self._frame_bytes = h2.DEFAULT_FRAME_BYTES
        self._unacknowledged = self._unsent_bytes = 0
        self._header_prefix = _EMPTY_TABLE
        self._output: list[Buffer] = []
        self._will_flush = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        settings = b"".join(h2.SETTING.pack(*pair) for pair in _OUR_SETTINGS.items())
        self._write(h2.frame(h2.SETTINGS, 0, 0, settings))
        self._grant(0, _WINDOW - h2.DEFAULT_WINDOW)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        for stream in list(self._streams.values()):
            self._reset(stream)

    def is_mid_request(self) -> bool:
        return self._reader.is_mid_frame or any(
            stream.receiver and stream.receiver.is_mid_message
            for stream in self._uploading.values()
        )

    def say_goodbye(self, code: ErrorCode = ErrorCode.NO_ERROR, reason: str = "") -> None:
        payload = h2.WORD.pack(self._last_stream_id) + h2.WORD.pack(code) + reason.encode()
        self._write(h2.frame(h2.GOAWAY, 0, 0, payload))
        self._flush()
        self.transport.close()

    def receive(self, data: bytes) -> None:
        try:
            for kind, flags, stream_id, payload in self._reader.feed(data):
                self._on_frame(kind, flags, stream_id, payload)
        except Http2Error as error:
            self.say_goodbye(error.code, str(error))

    # Sending.

    def send_headers(self, stream: Stream, block: bytes, flags: int = 0) -> None:
        """Only before any data, since these do not wait for a window."""
        block, self._header_prefix = self._header_prefix + block, b""
        self._write(h2.frame(h2.HEADERS, h2.END_HEADERS | flags, stream.id, block))

    def send_data(self, stream: Stream, parts: Sequence[Buffer]) -> None:
        size = sum(map(len, parts))
        if not stream.unsent and size <= min(stream.window, self._window, self._frame_bytes):
            self._write_data(stream, parts, size)
        elif self._unsent_bytes > self.limits.buffered_bytes:
            self.transport.abort()  # The client has stopped taking its replies.
        else:
            stream.unsent += parts
            self._unsent_bytes += size + len(parts) * _PART_OVERHEAD_BYTES
            self._send_unsent(stream)

    def end(self, stream: Stream, trailers: bytes) -> None:
        stream.receiver, stream.trailers = None, trailers
        self._send_unsent(stream)

    def _send_unsent(self, stream: Stream) -> None:
        while stream.unsent:
            room = min(stream.window, self._window, self._frame_bytes)
            if room <= 0:
                self._blocked[stream.id] = stream
                return
            parts: list[Buffer] = []
            size = 0
            while stream.unsent and size + len(stream.unsent[0]) <= room:
                parts.append(stream.unsent.popleft())
                size += len(parts[-1])
                self._unsent_bytes -= _PART_OVERHEAD_BYTES
            if stream.unsent and size < room:
                rest = memoryview(stream.unsent[0])
                parts.append(rest[: room - size])
                stream.unsent[0], size = rest[room - size :], room
            self._unsent_bytes -= size
            self._write_data(stream, parts, size)
        self._blocked.pop(stream.id, None)
        if stream.trailers is not None:
            self.send_headers(stream, stream.trailers, h2.END_STREAM)
            if not stream.client_done:
                self._send_reset(stream.id, ErrorCode.NO_ERROR)
            self._forget(stream)

    def _write_data(self, stream: Stream, parts: Sequence[Buffer], size: int) -> None:
        stream.window -= size
        self._window -= size
        self._write(h2.frame_head(h2.DATA, 0, stream.id, size))
        self._output += parts

    def _send_reset(self, stream_id: int, code: ErrorCode) -> None:
        self._write(h2.frame(h2.RST_STREAM, 0, stream_id, h2.WORD.pack(code)))

    def _grant(self, stream_id: int, size: int) -> None:
        self._write(h2.frame(h2.WINDOW_UPDATE, 0, stream_id, h2.WORD.pack(size)))

    def _write(self, data: Buffer) -> None:
        """All that one turn of the event loop writes, a whole batch's replies say, is one call."""
        self._output.append(data)
        if not self._will_flush:
            self._will_flush = True
            self.loop.call_soon(self._flush)

    def _flush(self) -> None:
        output, self._output, self._will_flush = self._output, [], False
        if not output or self.transport.is_closing():
            return
        if (
            self.write_blocked
            and self.transport.get_write_buffer_size() > self.limits.buffered_bytes
        ):
            self.transport.abort()
        else:
            self.transport.writelines(output)

    # Receiving.

    def _on_frame(self, kind: int, flags: int, stream_id: int, payload: memoryview) -> None:
        if self._partial_headers or kind == h2.CONTINUATION:
            self._on_continuation(kind, flags, stream_id, payload)
        elif kind == h2.DATA:
            self._on_data(flags, stream_id, payload)
        elif kind == h2.HEADERS:
            block = h2.unpadded(flags, payload)[5 if flags & h2.HAS_PRIORITY else 0 :]
            if flags & h2.END_HEADERS:
                self._on_headers(flags, stream_id, bytes(block))
            else:
                self._partial_headers = flags, stream_id, bytearray(block)
        elif len(payload) != _FIXED_LENGTHS.get(kind, len(payload)):
            raise Http2Error("wrong frame length", ErrorCode.FRAME_SIZE)
        elif kind == h2.WINDOW_UPDATE:
            self._on_window_update(stream_id, h2.WORD.unpack(payload)[0] & h2.MAX_WINDOW)
        elif kind == h2.PING and not flags & h2.ACK:
            self._write(h2.frame(h2.PING, h2.ACK, 0, bytes(payload)))
        elif kind == h2.SETTINGS and not flags & h2.ACK:
            self._on_settings(payload)
        elif kind == h2.RST_STREAM and stream_id in self._streams:
            self._reset(self._streams[stream_id])
        elif kind == h2.PUSH_PROMISE:
            raise Http2Error("a client cannot push")

    def _on_continuation(self, kind: int, flags: int, stream_id: int, payload: memoryview) -> None:
        if not self._partial_headers or (kind, stream_id) != (
            h2.CONTINUATION,
            self._partial_headers[1],
        ):
            raise Http2Error("a header block was interrupted")
        first_flags, _, block = self._partial_headers
        block += payload
        if flags & h2.END_HEADERS or len(block) > MAX_HEADER_BYTES:
            self._partial_headers = None
            self._on_headers(first_flags, stream_id, bytes(block))

    def _on_headers(self, flags: int, stream_id: int, block: bytes) -> None:
        if len(block) > MAX_HEADER_BYTES:
            raise Http2Error("headers too long", ErrorCode.ENHANCE_YOUR_CALM)
        headers = self._decoder.decode(block)  # Always, to keep in step with the client's table.
        if stream_id % 2 == 0:
            raise Http2Error("a client's streams have odd numbers")
        if stream_id > self._last_stream_id:
            self._last_stream_id = stream_id
            if len(self._streams) >= MAX_STREAMS:
                self._send_reset(stream_id, ErrorCode.REFUSED_STREAM)
                return
            stream = Stream(stream_id, self._initial_window)
            self._streams[stream_id] = self._uploading[stream_id] = stream
            self._on_stream(self, stream, headers)
        if flags & h2.END_STREAM:
            self._on_client_done(stream_id)

    def _on_data(self, flags: int, stream_id: int, payload: memoryview) -> None:
        if not 0 < stream_id <= self._last_stream_id:
            raise Http2Error("data on a stream that was never opened")
        self._unacknowledged += len(payload)
        if self._unacknowledged > _WINDOW // 2:
            self._grant(0, self._unacknowledged)
            self._unacknowledged = 0
        stream = self._uploading.get(stream_id)
        if stream and stream.receiver:
            stream.unacknowledged += len(payload)
            if stream.unacknowledged > _WINDOW // 2:
                self._grant(stream_id, stream.unacknowledged)
                stream.unacknowledged = 0
            stream.receiver.on_data(h2.unpadded(flags, payload))
        if flags & h2.END_STREAM:
            self._on_client_done(stream_id)

    def _on_client_done(self, stream_id: int) -> None:
        if stream := self._uploading.pop(stream_id, None):
            stream.client_done = True
            if stream.receiver:
                stream.receiver.on_end()

    def _on_window_update(self, stream_id: int, increment: int) -> None:
        if stream_id == 0:
            self._window += increment
            if not increment or self._window > h2.MAX_WINDOW:
                raise Http2Error("bad window", ErrorCode.FLOW_CONTROL)
            self._send_blocked()
        elif stream := self._streams.get(stream_id):
            stream.window += increment
            if stream.unsent:
                self._send_unsent(stream)

    def _on_settings(self, payload: memoryview) -> None:
        if len(payload) % h2.SETTING.size:
            raise Http2Error("wrong frame length", ErrorCode.FRAME_SIZE)
        settings = dict(h2.SETTING.iter_unpack(payload))
        window = settings.get(h2.INITIAL_WINDOW_SIZE, self._initial_window)
        self._frame_bytes = settings.get(h2.MAX_FRAME_SIZE, self._frame_bytes)
        if window > h2.MAX_WINDOW or not h2.DEFAULT_FRAME_BYTES <= self._frame_bytes < 1 << 24:
            self._frame_bytes = h2.DEFAULT_FRAME_BYTES
            raise Http2Error("bad setting")
        for stream in self._streams.values():
            stream.window += window - self._initial_window
        self._initial_window = window
        self._write(h2.frame(h2.SETTINGS, h2.ACK, 0))
        self._send_blocked()

    def _send_blocked(self) -> None:
        for stream in list(self._blocked.values()):
            if self._window <= 0:
                return
            self._send_unsent(stream)

    def _reset(self, stream: Stream) -> None:
        receiver = stream.receiver
        self._unsent_bytes -= sum(len(part) + _PART_OVERHEAD_BYTES for part in stream.unsent)
        self._forget(stream)
        if receiver:
            receiver.on_reset()

    def _forget(self, stream: Stream) -> None:
        stream.receiver = stream.trailers = None
        stream.unsent.clear()
        for streams in (self._streams, self._uploading, self._blocked):
            streams.pop(stream.id, None)
