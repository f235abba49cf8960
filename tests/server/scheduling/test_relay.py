"""A quick Python model behind a backlog, which the event loop feeds by itself."""

import asyncio
import contextlib
import threading
import time

import numpy as np
import pytest
import uvloop

from perfkit_server import backends
from perfkit_server.backends.base import InstanceSpec
from perfkit_server.backends.python.process import ModelProcess
from perfkit_server.faults import NoFault
from perfkit_server.inference import InferRequest
from perfkit_server.scheduling import instances
from perfkit_server.scheduling.dynamic import DynamicBatcher
from perfkit_server.scheduling.job import Job
from perfkit_server.statistics import Statistics
from perfkit_server.tensors import Tensor
from testbed.backends import arrays_of, model_source

RAISES, CRASHES, HANGS, SWELLS = -1, -2, -3, -4
MODEL = f"""
    import os, time
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            x = pb.get_input_tensor_by_name(requests[0], "x").as_numpy()
            if x[0] == {RAISES}:
                raise ValueError("on request")
            if x[0] == {CRASHES}:
                os._exit(7)
            if x[0] == {HANGS}:
                time.sleep(600)
            y = np.repeat(x, 5_000_000) if x[0] == {SWELLS} else x
            return [pb.InferenceResponse([pb.Tensor("y", y)])]
"""
CONFIG = """
    input { name: "x" data_type: TYPE_FP32 dims: -1 }
    output { name: "y" data_type: TYPE_FP32 dims: -1 }
"""


class Served:
    def __init__(self, folder):
        source = model_source(folder, "python", {"model.py": MODEL}, CONFIG)
        self.statistics, self._loop = Statistics(), asyncio.get_running_loop()
        config, runtime = source.config, backends.load(source)
        batcher = DynamicBatcher(config, 1)
        self.pool = instances.InstancePool(
            config, runtime, batcher, self.statistics, NoFault(), self._loop
        )
        self.pool.start([InstanceSpec("model_0", "CPU")], lambda instance: None)

    def submit(self, x):
        answer = self._loop.create_future()
        tensor = Tensor.from_numpy("x", np.atleast_1d(np.float32(x)))
        request = InferRequest("model", {"x": tensor}, ["y"])
        job = Job(request, time.monotonic_ns(), lambda _, response: answer.set_result(response))
        self.pool.submit(job)
        return answer

    async def answers(self, *values):
        return await asyncio.wait_for(asyncio.gather(*map(self.submit, values)), 60)


@pytest.fixture
def relayed(monkeypatch):
    """The first value of each request that the event loop has handed to the model."""
    values, begin = [], ModelProcess.begin

    def spy(process, requests):
        assert threading.current_thread() is threading.main_thread()
        values.append(requests[0].inputs["x"].to_numpy()[0])
        return begin(process, requests)

    monkeypatch.setattr(ModelProcess, "begin", spy)
    monkeypatch.setattr(instances, "_QUICK_EXECUTION_NS", 10**12)  # However busy the machine is.
    return values


@pytest.fixture(params=[uvloop.new_event_loop, asyncio.new_event_loop], ids=["uvloop", "asyncio"])
def serve(request, tmp_path):
    async def main(test):
        served = Served(tmp_path)
        try:
            await test(served)
        finally:
            await asyncio.to_thread(served.pool.close)

    with contextlib.closing(request.param()) as loop:
        yield lambda test: loop.run_until_complete(main(test))


def firsts(responses):
    return [arrays_of(each)["y"][0] for each in responses]


def test_each_request_gets_its_own_answer_and_the_thread_can_take_over_again(serve, relayed):
    async def test(served):
        assert firsts(await served.answers(*range(200))) == list(range(200))
        assert relayed
        relayed.clear()
        for value in range(5):
            assert firsts(await served.answers(value)) == [value]
        assert not relayed
        assert served.statistics.execution_count == served.statistics.successes.count == 205

    serve(test)


@pytest.mark.parametrize(("bad", "words"), [(RAISES, "on request"), (CRASHES, "with code 7")])
def test_a_failure_takes_only_its_own_request(serve, relayed, bad, words):
    async def test(served):
        responses = await served.answers(*range(100), bad, *range(20))
        assert bad in relayed
        assert words in responses.pop(100).error.message
        assert firsts(responses) == [*range(100), *range(20)]

    serve(test)


def test_large_requests_and_results_are_left_to_the_thread(serve, relayed):
    async def test(served):
        large = np.full(100_000, 0.5)
        responses = await served.answers(*range(100), SWELLS, 1, 2, large, 3)
        assert SWELLS in relayed
        assert 0.5 not in relayed
        assert firsts(responses) == [*range(100), SWELLS, 1, 2, 0.5, 3]
        assert arrays_of(responses[100])["y"].shape == (5_000_000,)

    serve(test)


def test_a_hang_holds_up_neither_earlier_answers_nor_closing(serve, relayed):
    async def test(served):
        *earlier, stuck, _ = map(served.submit, [*range(100), HANGS, 1])
        assert firsts(await asyncio.wait_for(asyncio.gather(*earlier), 60)) == list(range(100))
        assert HANGS in relayed
        await asyncio.to_thread(served.pool.close)
        assert "signal 9" in (await asyncio.wait_for(stuck, 60)).error.message

    serve(test)
