"""CUDA shared memory in the reference server. It needs a GPU and cuda-bindings."""

import base64

import numpy as np
import pytest

from perfkit_server import cuda
from testbed import reference, server_models
from testbed.server_clients import PROTOCOLS, Client, floats, refusal
from testbed.triton import write_model

pytestmark = pytest.mark.gpu
REGION_BYTES = 4096


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not cuda.device_count():
        pytest.skip("CUDA finds no GPU")
    pytest.importorskip("cuda.bindings")
    repository = tmp_path_factory.mktemp("models")
    write_model(repository, "m", server_models.probe_config(), server_models.PROBE)
    with reference.serve("--model-repository", repository) as running:
        yield running


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_tensors_travel_through_device_memory_and_stay_inside_it(server, protocol):
    x = floats(2, 8, start=1)
    cuda.set_device(0)
    address = cuda.malloc(REGION_BYTES)
    handle = base64.b64encode(cuda.ipc_handle(address))
    with Client(server, protocol) as client:
        try:
            cuda.write(address, x.tobytes())
            register = client.stock.register_cuda_shared_memory
            assert "bytes, not" in refusal(register, "r", handle, 0, 1 << 40)[1]
            register("r", handle, 0, REGION_BYTES)
            source, target = (
                client.api.InferInput("x", [2, 8], "FP32"),
                client.api.InferRequestedOutput("y"),
            )
            source.set_shared_memory("r", x.nbytes)
            target.set_shared_memory("r", x.nbytes, offset=1024)
            client.infer("m", [source], [target])
            assert np.array_equal(
                np.frombuffer(cuda.read(address + 1024, x.nbytes), x.dtype), x.ravel()
            )
            target.set_shared_memory("r", x.nbytes, offset=REGION_BYTES - 1)
            assert "Invalid offset" in refusal(client.infer, "m", [source], [target])[1]
        finally:
            client.stock.unregister_cuda_shared_memory()
            cuda.free(address)
