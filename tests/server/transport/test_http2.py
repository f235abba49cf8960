"""The h2 library is the client, and raises at anything that breaks the protocol."""

import asyncio
import gzip
import struct

import h2.config
import h2.connection
import h2.events
import h2.settings
import hpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perfkit_server.transport import http2, http2_frames
from perfkit_server.transport.grpc_call import GrpcCall
from perfkit_server.transport.http2_frames import PREFACE, HeaderDecoder, frame
from perfkit_server.transport.limits import Limits
from testbed.server_wire import Wire, run_async

HEADERS = [
    *((":method", "POST"), (":scheme", "http"), (":authority", "here"), (":path", "/echo")),
    ("content-type", "application/grpc"),
]


class Echo:
    cancelled = False

    def __init__(self, call):
        self.call = call

    def on_message(self, message):
        self.call.send([message[:1], message[1:]])

    def on_end(self):
        self.call.finish()

    def on_cancel(self):
        self.cancelled = True


def framed(message, compressed=False):
    return struct.pack(">BI", compressed, len(message)) + message


class Peer:
    def __init__(self, limits=None, piece=None):
        self.limits, self.piece = limits or Limits(200_000, 300_000), piece
        self.methods, self.data, self.trailers, self.events = [], {}, {}, []
        self.wire = Wire(http2.Http2Connection(self.limits, self._on_stream))
        self.client = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="ascii"))
        self.client.initiate_connection()

    def _on_stream(self, *arguments):
        GrpcCall(*arguments).start(lambda call: self.methods.append(Echo(call)) or self.methods[-1])

    def start(self, data, *headers, end=True, **options):
        stream = self.client.get_next_available_stream_id()
        self.client.send_headers(
            stream, [*HEADERS, *headers], priority_weight=None if headers else 3
        )
        self.client.send_data(stream, data, end_stream=end, **options)
        return stream

    async def exchange(self, acknowledge=True):
        while output := await self.wire.send(self.client.data_to_send(), self.piece):
            for event in self.client.receive_data(output):
                self.events.append(event)
                if isinstance(event, h2.events.DataReceived):
                    self.data[event.stream_id] = self.data.get(event.stream_id, b"") + event.data
                    if acknowledge:
                        self.client.acknowledge_received_data(len(event.data), event.stream_id)
                elif "grpc-status" in dict(getattr(event, "headers", ())):
                    self.trailers[event.stream_id] = dict(event.headers)

    def status(self, stream):
        return int(self.trailers[stream]["grpc-status"])


@pytest.mark.parametrize("piece", [None, 1, 13])
@run_async
async def test_messages_survive_any_cutting_padding_and_long_headers(piece):
    peer, messages = Peer(piece=piece), framed(b"one") + framed(b"") + framed(b"three")
    peer.client.ping(b"12345678")
    streams = [peer.start(messages), peer.start(messages, ("long", "~" * 20_000), pad_length=9)]
    await peer.exchange()
    assert [(peer.data[each], peer.status(each)) for each in streams] == [(messages, 0)] * 2
    assert any(isinstance(event, h2.events.PingAckReceived) for event in peer.events)


@pytest.mark.parametrize("window", [100, 65_535, 1 << 20])
@run_async
async def test_replies_keep_to_the_clients_windows_and_frame_size(window):
    peer, message = Peer(Limits(200_000, 10**6)), framed(bytes(range(256)) * 300)
    codes = h2.settings.SettingCodes
    peer.client.update_settings({codes.INITIAL_WINDOW_SIZE: window, codes.HEADER_TABLE_SIZE: 0})
    await peer.exchange()
    streams = [peer.start(message) for _ in range(3)]
    await peer.exchange()
    assert [(peer.data[each], peer.status(each)) for each in streams] == [(message, 0)] * 3


@run_async
async def test_the_client_never_runs_out_of_window(monkeypatch):
    monkeypatch.setattr(http2, "_WINDOW", 100_000)
    monkeypatch.setitem(http2._OUR_SETTINGS, http2_frames.INITIAL_WINDOW_SIZE, 100_000)
    peer, message = Peer(), framed(bytes(40_000))
    await peer.exchange()
    stream = peer.start(b"", end=False)
    for _ in range(10):
        peer.client.send_data(stream, message)
        await peer.exchange()
    assert peer.data[stream] == message * 10


@pytest.mark.parametrize(
    ("data", "coding", "status"),
    [
        (framed(gzip.compress(b"fine"), True), "gzip", 0),
        (framed(b"junk", True), "gzip", 3),
        (framed(b"junk", True), "snappy", 12),
        (framed(gzip.compress(bytes(300_000)), True), "gzip", 8),
        (b"\0\xff\xff\xff\xff", "identity", 8),
        (framed(b"cut short")[:-1], "identity", 13),
    ],
    ids=range(6),
)
@run_async
async def test_a_bad_message_ends_only_its_own_call(data, coding, status):
    peer = Peer()
    streams = peer.start(data, ("grpc-encoding", coding)), peer.start(framed(b"next"))
    await peer.exchange()
    assert [peer.status(each) for each in streams] == [status, 0]
    assert peer.limits.uploading_bytes == 0


@run_async
async def test_a_reset_a_deadline_and_a_lost_connection_each_cancel():
    peer = Peer()
    reset = peer.start(framed(b"part")[:-1], end=False)
    late = peer.start(b"", ("grpc-timeout", "1m"), end=False)
    peer.start(b"", end=False)
    peer.client.reset_stream(reset)
    while late not in peer.trailers:
        await peer.exchange()
    assert peer.status(late) == 4 and [m.cancelled for m in peer.methods] == [True, True, False]
    peer.wire.close()
    await peer.wire.send(b"")
    assert peer.methods[2].cancelled and peer.limits.uploading_bytes == 0


@run_async
async def test_a_client_that_takes_no_replies_is_dropped():
    peer = Peer()
    await peer.exchange()
    for _ in range(6):
        peer.start(framed(bytes(100_000)))
        await peer.exchange(acknowledge=False)
    assert peer.wire.closed


@run_async
async def test_a_stalled_message_is_dropped_but_an_idle_stream_is_not():
    idle, stalled = (Peer(Limits(100, 100, stall_s=0.01)) for _ in range(2))
    for peer, data in ((idle, framed(b"whole")), (stalled, framed(b"part")[:-1])):
        peer.start(data, end=False)
        await peer.exchange()
    while not stalled.wire.closed:
        await asyncio.sleep(0.005)
    assert not idle.wire.closed


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\n",
        PREFACE + b"\xff\xff\xff" + bytes(6),
        PREFACE + frame(http2_frames.DATA, 0, 1, b"x"),
        PREFACE + frame(http2_frames.HEADERS, 4, 1, b"\xff\xff"),
        PREFACE + frame(http2_frames.HEADERS, 0, 1) + frame(9, 0, 1, bytes(1000)) * 100,
        PREFACE + frame(http2_frames.SETTINGS, 0, 0, struct.pack(">HI", 5, 0)),
        PREFACE + frame(http2_frames.PING, 0, 0, b"short"),
    ],
    ids=range(7),
)
@run_async
async def test_a_broken_connection_is_told_why_and_closed(data):
    peer = Peer()
    events = peer.client.receive_data(await peer.wire.send(data))
    assert events[-1].error_code != 0 and events[-1].additional_data and peer.wire.closed


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(24, 220), st.integers(0, 255)), max_size=3), st.booleans())
@run_async
async def test_damage_never_raises_or_leaks(edits, bytewise):
    peer = Peer()
    peer.start(framed(b"one"), ("grpc-timeout", "9S"), pad_length=2)
    peer.client.increment_flow_control_window(5)
    peer.client.reset_stream(peer.start(framed(b"two"), end=False))
    data = bytearray(peer.client.data_to_send())
    for position, value in edits:
        data[position % len(data)] = value
    await peer.wire.send(bytes(data), 1 if bytewise else None)
    peer.wire.close()
    await peer.wire.send(b"")
    assert peer.limits.uploading_bytes == 0
    assert not any(method.call.is_open for method in peer.methods)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([b"a", b"b", b"c" * 3000, b"d" * 3000]), max_size=12))
def test_remembered_header_blocks_follow_the_clients_table(values):
    encoder, decoder = hpack.Encoder(), HeaderDecoder()
    for value in values:
        assert decoder.decode(encoder.encode([(b"k", value)], huffman=False)) == {b"k": value}
