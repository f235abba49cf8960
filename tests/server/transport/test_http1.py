import asyncio
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perfkit_server.transport.http1 import Http1Connection
from perfkit_server.transport.limits import Limits
from testbed.server_wire import Wire, run_async

POST = b"POST /a HTTP/1.1\r\nContent-Length: 3\r\n\r\none"
CHUNKED = b"POST /b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nt\r\n2\r\nwo\r\n0\r\n\r\n"
UPGRADE = (
    b"POST /c HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 5\r\n\r\nthree"
)


def echo(request):
    request.reply(200, b"", [b"<", request.body, b">"])


def connect(limits=None, handle=echo):
    return Wire(Http1Connection(limits or Limits(100, 150), handle))


@pytest.mark.parametrize("piece", [None, 1, 7])
@run_async
async def test_requests_sent_ahead_are_answered_in_order(piece):
    wire = connect()
    output = await wire.send(POST + CHUNKED + UPGRADE + POST, piece)
    assert re.findall(rb"<(.*?)>", output) == [b"one", b"two", b"three", b"one"]
    assert wire.reading and not wire.closed


@run_async
async def test_reading_waits_for_a_slow_answer_and_a_half_close_still_gets_it():
    requests = []
    wire = connect(handle=requests.append)
    await wire.send(POST * 2)
    assert len(requests) == 1 and not wire.reading and wire.connection.eof_received()
    for position in range(2):
        echo(requests[position])
        assert b"<one>" in await wire.send(b"")
    assert wire.closed


@run_async
async def test_continue_and_close():
    wire = connect()
    head = (
        b"POST / HTTP/1.1\r\nExpect: 100-continue\r\nConnection: close\r\nContent-Length: 1\r\n\r\n"
    )
    assert await wire.send(head) == b"HTTP/1.1 100 Continue\r\n\r\n"
    assert (await wire.send(b"x")).endswith(b"<x>") and wire.closed


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"POST / HTTP/1.1\r\nContent-Length: 1000000000000\r\n\r\n", b"413"),
        (CHUNKED[:-5] + b"1\r\nx\r\n" * 200, b"413"),
        (b"GET / HTTP/1.1\r\nLong: " + b"x" * 100_000, b"400"),
        (CHUNKED[:-2] + b"Trailer: " + b"x" * 100_000, b"400"),
        (b"POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n", b"400"),
        (b"CONNECT / HTTP/1.1\r\n\r\n", b"400"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"400"),
        (b"\x16\x03\x01\x02\x00\x01", b"400"),
    ],
    ids=range(8),
)
@run_async
async def test_a_refusal_is_the_last_reply_and_frees_the_body(data, status):
    wire = connect()
    output = await wire.send(data, 1000) + await wire.send(POST)
    assert re.findall(rb"HTTP/1.1 (\d+) ", output) == [status] and wire.half_closed
    assert wire.connection.limits.uploading_bytes == 0


@run_async
async def test_uploads_share_a_limit_and_a_stalled_one_is_dropped():
    limits = Limits(100, 150, stall_s=0.01)
    unfinished = b"POST / HTTP/1.1\r\nContent-Length: 100\r\n\r\n" + bytes(90)
    first, second = connect(limits), connect(limits)
    first.connection.data_received(unfinished)
    second.connection.data_received(unfinished)
    assert second.output.startswith(b"HTTP/1.1 503")
    while not (first.closed and second.closed) or limits.uploading_bytes:
        await asyncio.sleep(0.005)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.integers(0, 220), st.integers(0, 9), st.binary(max_size=5), st.sampled_from([None, 3]))
@run_async
async def test_damage_never_raises_or_leaks(start, length, junk, piece):
    data, wire = POST + UPGRADE + CHUNKED, connect()
    output = await wire.send(data[:start] + junk + data[start + length :], piece)
    wire.close()
    await wire.send(b"")
    assert output[:9] in (b"", b"HTTP/1.1 ") and wire.connection.limits.uploading_bytes == 0
