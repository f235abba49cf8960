"""HTTP/2 frames and header blocks as bytes, with no connection state (RFC 9113 and 7541)."""

import struct
from collections.abc import Iterator
from enum import IntEnum

import hpack

from perfkit_server.transport.limits import MAX_HEADER_BYTES

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS = range(5)
PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(5, 10)
END_STREAM = ACK = 0x1
END_HEADERS, PADDED, HAS_PRIORITY = 0x4, 0x8, 0x20
MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE, MAX_HEADER_LIST_SIZE = range(3, 7)
DEFAULT_WINDOW, DEFAULT_FRAME_BYTES, MAX_WINDOW = 65_535, 16_384, 2**31 - 1
FRAME_LIMIT_BYTES = 1 << 20  # The largest that a client may send us.

SETTING = struct.Struct(">HI")
WORD = struct.Struct(">I")
_HEAD = struct.Struct(">IBI")  # The length and the type share the first word.
_MAX_CACHED_BLOCKS = 32

Headers = dict[bytes, bytes]
# Type, flags, stream, payload. A long DATA frame comes as several short ones.
Frame = tuple[int, int, int, memoryview]


class ErrorCode(IntEnum):
    NO_ERROR = 0
    PROTOCOL = 1
    FLOW_CONTROL = 3
    STREAM_CLOSED = 5
    FRAME_SIZE = 6
    REFUSED_STREAM = 7
    COMPRESSION = 9
    ENHANCE_YOUR_CALM = 11


class Http2Error(Exception):
    """Ends the connection."""

    def __init__(self, reason: str, code: ErrorCode = ErrorCode.PROTOCOL) -> None:
        super().__init__(reason)
        self.code = code


def frame_head(kind: int, flags: int, stream: int, length: int) -> bytes:
    return _HEAD.pack(length << 8 | kind, flags, stream)


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return frame_head(kind, flags, stream, len(payload)) + payload


def encode_headers(*headers: tuple[bytes, bytes]) -> bytes:
    """Leaves the peer's table alone, so that the bytes can be used again on any connection."""
    fields = [hpack.NeverIndexedHeaderTuple(name, value) for name, value in headers]
    return hpack.Encoder().encode(fields, huffman=False)


def unpadded(flags: int, payload: memoryview) -> memoryview:
    if not flags & PADDED:
        return payload
    if not payload or payload[0] >= len(payload):
        raise Http2Error("more padding than payload")
    return payload[1 : len(payload) - payload[0]]


class FrameReader:
    """Cuts a client's bytes into frames. The payload of DATA is passed on as it comes."""

    def __init__(self) -> None:
        self._pending = bytearray()
        self._needed = len(PREFACE)  # What `_pending` must reach to be worth a look.
        self._greeted = False
        self._data_left = self._data_flags = self._data_stream = 0

    @property
    def is_mid_frame(self) -> bool:
        return bool(self._pending or self._data_left)

    def feed(self, data: bytes) -> Iterator[Frame]:
        view = self._with_pending(data)
        offset, end = 0, len(view)
        while offset < end:
            if self._data_left:
                size = min(self._data_left, end - offset)
                self._data_left -= size
                flags = 0 if self._data_left else self._data_flags
                yield DATA, flags, self._data_stream, view[offset : offset + size]
                offset += size
                continue
            self._needed = _HEAD.size
            if end - offset < _HEAD.size:
                break
            word, flags, stream = _HEAD.unpack_from(view, offset)
            length, kind, stream, start = word >> 8, word & 0xFF, stream & MAX_WINDOW, offset + 9
            if length > FRAME_LIMIT_BYTES:
                raise Http2Error("frame too long", ErrorCode.FRAME_SIZE)
            if start + length <= end:
                offset = start + length
                yield kind, flags, stream, view[start:offset]
            elif kind == DATA and not flags & PADDED:
                self._data_left, self._data_flags, self._data_stream = length, flags, stream
                offset = start
            else:
                self._needed += length
                break
        if offset < end:
            self._pending = bytearray(view[offset:])

    def _with_pending(self, data: bytes) -> memoryview:
        if self._greeted and not self._pending:
            return memoryview(data)
        self._pending += data
        if not self._greeted and not PREFACE.startswith(self._pending[: len(PREFACE)]):
            raise Http2Error("this port speaks gRPC, over HTTP/2 without TLS")
        if len(self._pending) < self._needed:
            return memoryview(b"")
        view = memoryview(self._pending)[0 if self._greeted else len(PREFACE) :]
        self._pending, self._greeted = bytearray(), True
        return view


class HeaderDecoder:
    """hpack is slow, but clients repeat a block, and it means the same until the table changes."""

    def __init__(self) -> None:
        self._decoder = hpack.Decoder(MAX_HEADER_BYTES)
        self._known: dict[bytes, Headers] = {}

    def decode(self, block: bytes) -> Headers:
        """The result is shared, and must not be changed."""
        if (headers := self._known.get(block)) is not None:
            return headers
        table = self._decoder.header_table.dynamic_entries
        before = tuple(table), self._decoder.header_table_size
        try:
            pairs = self._decoder.decode(block, raw=True)
        except hpack.HPACKError as error:
            raise Http2Error("bad header block", ErrorCode.COMPRESSION) from error
        headers = {bytes(name): bytes(value) for name, value in pairs}  # type: ignore[arg-type,unused-ignore]
        # By identity, since a block may push out an entry and add an equal one.
        is_unchanged = (
            len(table) == len(before[0])
            and (not table or table[0] is before[0][0])
            and self._decoder.header_table_size == before[1]
        )
        if not is_unchanged or len(self._known) >= _MAX_CACHED_BLOCKS:
            self._known.clear()
        if is_unchanged:
            self._known[block] = headers
        return headers
