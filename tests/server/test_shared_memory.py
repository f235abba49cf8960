"""The bookkeeping around CUDA regions, over a stand-in. tests/gpu has the real thing."""

import pytest

from perfkit_server import cuda
from perfkit_server.errors import ServerError
from perfkit_server.shared_memory import SharedMemory, Slice

BASE = 1000


def test_a_cuda_region_is_checked_used_on_its_device_and_closed(monkeypatch):
    memory, calls = bytearray(64), []

    def write(address, data):
        memory[address - BASE : address - BASE + len(data)] = data

    monkeypatch.setattr(cuda, "set_device", calls.append)
    monkeypatch.setattr(cuda, "ipc_open", lambda handle: BASE)
    monkeypatch.setattr(cuda, "ipc_close", calls.append)
    monkeypatch.setattr(cuda, "bytes_from", lambda address: len(memory))
    monkeypatch.setattr(cuda, "read", lambda address, size: memory[address - BASE :][:size])
    monkeypatch.setattr(cuda, "write", write)
    regions = SharedMemory(max_read_bytes=64)

    with pytest.raises(ServerError, match="has 64 bytes, not 65"):
        regions.register_cuda("r", b"handle", 3, 65)
    assert calls == [3, 3, BASE]
    regions.register_cuda("r", b"handle", 3, 32)
    region = regions.region_of(Slice("r", 30, 2))
    region.write(30, b"ab")
    assert region.read(29, 3) == b"\0ab"
    with pytest.raises(ServerError, match="Invalid offset"):
        regions.region_of(Slice("r", 30, 3))
    regions.unregister("system")
    assert regions.status("cuda") == [{"name": "r", "device_id": 3, "byte_size": 32}]
    regions.unregister("cuda")
    assert calls[-2:] == [3, BASE] and regions.status("cuda") == []
