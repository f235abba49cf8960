"""Shared memory around a scripted server. CUDA's runtime is played by host memory."""

import asyncio
import ctypes
import subprocess
import sys
import types

import pytest

from perfkit.tensors import InferRequest, InferResponse, Tensor
from perfkit.wire import grpc_codec
from perfkit.wire.options import WireOptions
from perfkit.wire.senders.shared_memory import SharedMemorySender

X = Tensor("x", "UINT8", (1, 4), b"\x01\x02\x03\x04")
EMPTY_Y = grpc_codec.response_bytes(InferResponse("7", (Tensor("y", "UINT8", (1, 4), b""),)))


class Scripted:
    """The control plane, the inner sender, the listener and the GPU, all in one."""

    def __init__(self):
        self.regions, self.blocks, self.calls, self.answers = {}, {}, [], []

    def runtime(self):
        def malloc(size):
            block = ctypes.create_string_buffer(size)
            self.blocks[ctypes.addressof(block)] = block
            return 0, ctypes.addressof(block)

        def free(address):
            assert address not in self.regions.values(), "the server still has it open"
            del self.blocks[address]
            return (0,)

        def copy(target, source, size, kind):
            assert isinstance(target if kind == "in" else source, int)
            host = target if kind == "in" else (ctypes.c_char * size).from_buffer(target)
            ctypes.memmove(host, source, size)
            return (0,)

        def handle_of(address):
            self.handle = ctypes.create_string_buffer(address.to_bytes(64), 64)
            return 0, types.SimpleNamespace(getPtr=lambda: ctypes.addressof(self.handle))

        kinds = types.SimpleNamespace(cudaMemcpyHostToDevice="in", cudaMemcpyDeviceToHost="out")
        return types.SimpleNamespace(
            cudaSetDevice=lambda device: (0,),
            cudaDeviceSynchronize=lambda: (0,),
            cudaMalloc=malloc,
            cudaFree=free,
            cudaMemcpy=copy,
            cudaIpcGetMemHandle=handle_of,
            cudaMemcpyKind=kinds,
        )

    def register_cuda_memory(self, name, handle, device, size_bytes):
        self.regions[name] = int.from_bytes(handle)

    def unregister_memory(self, kind, name):
        del self.regions[name]

    def within(self, timeout_s):
        return self

    def encode(self, request, placement):
        return placement

    def send(self, placement, request_id, ticket):
        self.calls.append((placement, ticket))

    async def close(self):
        pass

    def on_reply(self, ticket, body, header_length):
        self.answers.append(grpc_codec.decode(body)[0].outputs[0].data)

    def address(self, at):
        return self.regions[at["shared_memory_region"]] + at["shared_memory_offset"]


def test_outputs_are_fetched_and_one_never_written_cannot_pass_for_the_last(monkeypatch):
    server = Scripted()
    monkeypatch.setitem(
        sys.modules, "cuda.bindings", types.SimpleNamespace(runtime=server.runtime())
    )
    options = WireOptions(grpc=True, shared_memory="cuda")
    sender = SharedMemorySender(lambda listener: server, server, options, server)
    request = InferRequest("m", "", (X,))
    sender.place([(request, {"y": 4})])
    for writes in (True, False):
        sender.send(sender.encode(request), b"7", "ticket")
        placement, ticket = server.calls.pop()
        if writes:
            source, target = placement.inputs["x"], placement.outputs["y"]
            ctypes.memmove(server.address(target), server.address(source), 4)
        sender.on_reply(ticket, EMPTY_Y, -1)
    assert server.answers == [X.data, b"\xff" * 4]
    asyncio.run(sender.close())
    assert not server.regions and not server.blocks


@pytest.mark.extras
def test_nvidias_bindings_take_the_arguments_that_we_pass():
    """Null addresses and no bytes, so that this is harmless where there is a GPU."""
    script = """
from cuda.bindings import runtime as cuda
kinds = cuda.cudaMemcpyKind
results = [
    cuda.cudaSetDevice(0), cuda.cudaMalloc(0), cuda.cudaIpcGetMemHandle(0), cuda.cudaFree(0),
    cuda.cudaMemcpy(0, b"x", 0, kinds.cudaMemcpyHostToDevice), cuda.cudaDeviceSynchronize(),
    cuda.cudaMemcpy(bytearray(1), 0, 0, kinds.cudaMemcpyDeviceToHost),
]
assert all(isinstance(each[0], cuda.cudaError_t) for each in results)
assert cuda.cudaIpcMemHandle_t().getPtr()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
