"""Chooses the protocol's codec and channel. The gRPC ones load only when they are used."""

from collections.abc import Callable
from functools import partial

from perfkit.tensors import InferRequest, InferResponse
from perfkit.wire import http_codec
from perfkit.wire.calls import Channel, Encoded, Link, Listener, MalformedReply, Reply
from perfkit.wire.endpoint import Endpoint
from perfkit.wire.http1 import Http1Channel
from perfkit.wire.http2 import Http2Channel
from perfkit.wire.options import WireOptions
from perfkit.wire.placement import PlacedReader, Placement

Encoder = Callable[[InferRequest, Placement | None], Encoded]
Decoder = Callable[[Reply], list[InferResponse]]


def new_channel(endpoint: Endpoint, link: Link, listener: Listener) -> Channel:
    return Http2Channel(link, listener) if endpoint.is_grpc else Http1Channel(link, listener)


def encoder(endpoint: Endpoint, options: WireOptions) -> Encoder:
    if not options.grpc:
        return lambda request, placement: http_codec.encode(request, endpoint, options, placement)
    from perfkit.wire import grpc_codec

    head = grpc_codec.header_block(endpoint, "ModelInfer", options.compression)
    return lambda request, placement: grpc_codec.encode(request, head, options, placement)


def decoder(options: WireOptions) -> Decoder:
    """For replies as a sender hands them on. It raises MalformedReply."""
    return partial(decode, grpc=options.replies_are_grpc, streamed=options.streaming)


def decode(
    reply: Reply, *, grpc: bool, streamed: bool, placed: PlacedReader | None = None
) -> list[InferResponse]:
    if not grpc:
        return [http_codec.decode(reply.body, reply.header_length, placed)]
    from perfkit.wire import grpc_codec

    responses = grpc_codec.decode(reply.body, placed)
    if len(responses) != 1 and not streamed:
        raise MalformedReply(f"the server said OK with {len(responses)} messages in place of one")
    return responses
