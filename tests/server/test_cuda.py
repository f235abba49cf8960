"""What can be seen with no GPU. tests/gpu/test_cuda.py has the rest."""

import ctypes
import subprocess
import sys

import pytest

from perfkit_server import cuda

without_gpu = pytest.mark.skipif(cuda.device_count() > 0, reason="needs a machine with no GPU")

# Two GPUs, and one allocation of 0x100 bytes at 0x7f0000001000.
DRIVER = """
#include <stddef.h>
#include <stdio.h>
typedef unsigned long long address;
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int number) { *device = number; return number < 2 ? 0 : 101; }
int cuDeviceGetName(char *name, int n, int device) { snprintf(name, n, "G%d", device); return 0; }
int cuMemGetAddressRange_v2(address *base, size_t *size, address inside) {
    *base = 0x7f0000001000; *size = 0x100;
    return inside - *base < *size ? 0 : 500;
}
"""


def test_devices_and_allocations_are_read_from_the_driver(tmp_path, monkeypatch):
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "driver.so"]
    subprocess.run(compiler, input=DRIVER, text=True, check=True)
    monkeypatch.setattr(cuda, "_DRIVER_LIBRARY", str(tmp_path / "driver.so"))
    monkeypatch.setattr(cuda, "_driver", cuda._driver.__wrapped__)
    assert (cuda.device_count(), cuda.device_name(1)) == (2, "G1")
    assert cuda.bytes_from(0x7F0000001010) == 0xF0
    with pytest.raises(cuda.CudaError, match="there is no GPU 2: CUDA sees 2"):
        cuda.device_name(2)
    with pytest.raises(cuda.CudaError, match="0x10 is not in a CUDA allocation"):
        cuda.bytes_from(0x10)


def test_missing_bindings_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(cuda, "_runtime", cuda._runtime.__wrapped__)
    with pytest.raises(cuda.CudaError, match=r"perfkit\[gpu\]"):
        cuda.malloc(1)


def test_a_handle_of_the_wrong_length_never_reaches_cuda():
    with pytest.raises(cuda.CudaError, match="64 bytes, not 3"):
        cuda.ipc_open(b"abc")


@pytest.mark.extras
@without_gpu
@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (cuda.set_device, [0]),
        (lambda: cuda.on_device(0).__enter__(), []),
        (cuda.malloc, [8]),
        (cuda.free, [256]),
        (cuda.malloc_pinned, [8]),
        (cuda.free_pinned, [256]),
        (cuda.create_stream, []),
        (cuda.destroy_stream, [256]),
        (cuda.synchronize, [256]),
        (cuda.write, [256, b"data"]),
        (cuda.read, [256, 4]),
        (cuda.ipc_handle, [256]),
        (cuda.ipc_open, [bytes(64)]),
        (cuda.ipc_close, [256]),
    ],
)
def test_the_real_bindings_take_each_call_as_far_as_the_missing_driver(function, arguments):
    with pytest.raises(cuda.CudaError, match=r"cudaError(InsufficientDriver|NoDevice).*nvidia-smi"):
        function(*arguments)


@pytest.mark.extras
def test_an_ipc_handle_goes_in_and_out_of_the_real_structure(monkeypatch):
    raw, opened = bytes(range(64)), []
    monkeypatch.setattr(cuda, "_call", lambda name, handle, flags: opened.append(handle) or 0)
    cuda.ipc_open(raw)
    monkeypatch.setattr(cuda, "_call", lambda name, address: opened[0])
    assert cuda.ipc_handle(256) == raw


def test_a_host_view_shares_the_memory():
    memory = ctypes.create_string_buffer(b"abc")
    cuda.host_view(ctypes.addressof(memory), 3)[1] = ord("-")
    assert memory.value == b"a-c"
