"""tritonclient and Locust as load generators, as their users would write them. No checks.

python -m benchmarks._other_clients CLIENT PROTOCOL ADDRESS ELEMENTS IN_FLIGHT COUNT
"""

import asyncio
import importlib
import json
import os
import sys
import time

import numpy as np


def inputs_for(module, elements):
    tensor = module.InferInput("x", [1, elements], "FP32")
    tensor.set_data_from_numpy(np.random.default_rng(0).random((1, elements), np.float32))
    return [tensor]


def with_tritonclient(protocol, address, elements, in_flight, count):
    module = importlib.import_module(f"tritonclient.{protocol}.aio")
    inputs, turns = inputs_for(module, elements), iter(range(count))

    async def caller(client):
        for _ in turns:
            await client.infer("echo", inputs)

    async def run():
        async with module.InferenceServerClient(address) as client:
            await asyncio.gather(*(caller(client) for _ in range(in_flight)))

    asyncio.run(run())


def with_locust(protocol, address, elements, in_flight, count):
    import locust  # First, since it patches the standard library.
    from locust.env import Environment

    turns = iter(range(count))
    base, send = (_http_user if protocol == "http" else _grpc_user)(locust, address, elements)

    class Caller(base):
        host = f"http://{address}"

        @locust.task
        def infer(self):
            if next(turns, None) is None:
                raise locust.exception.StopUser
            send(self)

    environment = Environment(user_classes=[Caller])
    runner = environment.create_local_runner()
    runner.start(in_flight, spawn_rate=1000)
    while environment.stats.total.num_requests < count:
        time.sleep(0.2)
    runner.quit()
    assert not environment.stats.total.num_failures


def _http_user(locust, address, elements):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, elements]}
    tensor["parameters"] = {"binary_data_size": 4 * elements}
    header = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    body = header + np.random.default_rng(0).random(elements, np.float32).tobytes()
    headers = {"Inference-Header-Content-Length": str(len(header)), "Accept-Encoding": "identity"}
    path = "/v2/models/echo/infer"
    return locust.FastHttpUser, lambda user: user.client.post(path, body, headers=headers)


def _grpc_user(locust, address, elements):
    import grpc.experimental.gevent
    import tritonclient.grpc

    grpc.experimental.gevent.init_gevent()
    client = tritonclient.grpc.InferenceServerClient(address)
    inputs = inputs_for(tritonclient.grpc, elements)

    def send(user):
        with user.environment.events.request.measure("grpc", "infer"):
            client.infer("echo", inputs)

    return locust.User, send


if __name__ == "__main__":
    client, protocol, address, *numbers = sys.argv[1:]
    globals()[f"with_{client}"](protocol, address, *map(int, numbers))
    os._exit(0)  # Under gevent, closing a gRPC channel at exit hangs.
