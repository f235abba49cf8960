import uuid

import numpy as np
import pytest
from tritonclient.utils import shared_memory

from testbed.server_clients import floats, refusal

X = floats(1, 4, start=1)


@pytest.fixture
def region(client):
    """A segment that starts with X. Its first 112 bytes are registered as "r"."""
    key = f"/perfkit-test-{uuid.uuid4().hex}"
    handle = shared_memory.create_shared_memory_region("r", key, 128)
    try:
        shared_memory.set_shared_memory_region(handle, [X])
        client.stock.register_system_shared_memory("r", key, 112)
        yield key, handle
    finally:
        client.stock.unregister_system_shared_memory()
        shared_memory.destroy_shared_memory_region(handle)


def infer(client, source=("r", 16, 0), target=("r", 32, 32)):
    """Each place is a region, a size and an offset."""
    x = client.api.InferInput("x", [1, 4], "FP32")
    x.set_shared_memory(*source)
    y = client.api.InferRequestedOutput("y")
    y.set_shared_memory(*target)
    return client.infer("batcher", [x], [y, "info"])


def test_tensors_travel_through_shared_memory(client, region):
    result = infer(client)
    y = shared_memory.get_contents_as_numpy(region[1], np.float32, [1, 4], offset=32).copy()
    assert np.array_equal(y, X)
    described = {each["name"]: each for each in client.header(result)["outputs"]}
    assert [*map(int, described["y"]["shape"])] == [1, 4] and "data" not in described["y"]
    assert result.as_numpy("info").shape == (1, 5)


def test_status_and_unregister(client, region):
    status = client.ask("get_system_shared_memory_status")
    (entry,) = status["regions"].values() if client.protocol == "grpc" else status
    described = entry["name"], entry["key"], int(entry.get("offset", 0)), int(entry["byte_size"])
    assert described == ("r", region[0], 0, 112)
    client.stock.unregister_system_shared_memory("r")
    assert refusal(infer, client) == ("NOT_FOUND", "Unable to find shared memory region: 'r'")
    assert refusal(client.ask, "get_system_shared_memory_status", "r")[0] == "NOT_FOUND"


def test_nothing_reaches_past_a_region(client, region):
    past_the_end = "Invalid offset + byte size for shared memory region: 'r'"
    assert refusal(infer, client, source=("r", 16, 100)) == ("INVALID_ARGUMENT", past_the_end)
    assert refusal(infer, client, source=("r", 16, 2**62))[1] == (
        "Invalid offset for shared memory region: 'r'"
    )
    assert refusal(infer, client, target=("r", 8, 32)) == (
        "INTERNAL",
        "shared memory size specified with the request for output 'y' (8 bytes) should be at "
        "least 16 bytes to hold the results",
    )


def test_bad_registrations(client, region):
    register, key = client.stock.register_system_shared_memory, region[0]
    assert refusal(register, "r", key, 8)[1] == "shared memory region 'r' already in manager"
    assert refusal(register, "q", key, 129) == (
        "INTERNAL",
        f"Invalid shared memory region: '{key}'",
    )
    assert refusal(register, "q", f"{key}-not", 8) == (
        "INTERNAL",
        f"Unable to open shared memory region: '{key}-not'",
    )
