"""The sender that the options ask for. Each kind loads only when it is used."""

from functools import partial

from perfkit.wire.calls import Listener
from perfkit.wire.control import ControlPlane
from perfkit.wire.endpoint import Endpoint
from perfkit.wire.options import WireOptions
from perfkit.wire.senders.pool import ConnectionPool
from perfkit.wire.senders.sender import Sender


def new_sender(endpoint: Endpoint, options: WireOptions, listener: Listener) -> Sender:
    if not options.shared_memory:
        return _over_the_network(endpoint, options, listener)
    from perfkit.wire.senders.shared_memory import SharedMemorySender

    control = ControlPlane(endpoint, grpcio=options.grpcio)
    return SharedMemorySender(
        partial(_over_the_network, endpoint, options), control, options, listener
    )


def _over_the_network(endpoint: Endpoint, options: WireOptions, listener: Listener) -> Sender:
    if not (options.streaming or options.grpcio):
        return ConnectionPool(endpoint, options, listener)
    from perfkit.wire.senders.grpcio import StreamSender, UnarySender

    return (StreamSender if options.streaming else UnarySender)(endpoint, options, listener)
