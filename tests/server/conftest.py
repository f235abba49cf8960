"""Stock clients for whichever `server` fixture a test module defines."""

import pytest

from testbed.server_clients import PROTOCOLS, Client


@pytest.fixture(params=PROTOCOLS)
def client(request, server):
    with Client(server, request.param) as connected:
        yield connected


@pytest.fixture
def grpc(server):
    with Client(server, "grpc") as connected:
        yield connected
