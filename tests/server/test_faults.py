"""Each fault, seen from outside with the stock client: clean when alone, wrong under load."""

import re

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from perfkit_server import faults
from perfkit_server.errors import LoadError
from perfkit_server.inference import InferResponse
from perfkit_server.pbtxt import empty_config
from perfkit_server.statistics import Statistics
from perfkit_server.tensors import Tensor
from testbed import reference
from testbed.server_clients import PROTOCOLS, Client, floats, metric, refusal, wait_for

# Two requests of 8 rows make a full batch. One alone waits, so a pair is sure to overlap.
PAIRED = ("--model=echo", "--model-option=queue_delay_us=30000000")


def alone(client, start=0):
    x = floats(16, 4, start=start)
    return np.array_equal(client.infer("echo", {"x": x}).as_numpy("y"), x)


def pair(client, start=0):
    xs = [floats(8, 4, start=start + offset) for offset in (0, 100)]
    return xs, [client.start("echo", {"x": x}) for x in xs]


def answers_to_pairs(fault, count=1):
    """The inputs and results of the last pair, from a server that answers lone requests right."""
    with reference.serve(*PAIRED, f"--fault={fault}") as server, Client(server, "grpc") as client:
        assert all(alone(client, start) for start in range(10))
        for number in range(count):
            xs, futures = pair(client, start=1000 * number)
            results = [future.result() for future in futures]
        assert alone(client)
        return xs, results, server.statistics("echo")


def test_swap_rows_exchanges_rows_between_requests():
    xs, results, _ = answers_to_pairs("swap-rows=50%")
    ys = [result.as_numpy("y") for result in results]
    assert [(x != y).any(axis=1).sum() for x, y in zip(xs, ys, strict=True)] == [1, 1]
    assert sorted(np.vstack(ys).tolist()) == np.vstack(xs).tolist()


def test_stale_response_repeats_an_earlier_answer():
    _, results, _ = answers_to_pairs("stale-response=0.5", count=2)
    firsts = [result.as_numpy("y")[0, 0] for result in results]
    assert min(firsts) in (0, 100)


def test_truncate_output_keeps_the_shape():
    _, results, _ = answers_to_pairs("truncate-output=0.5")
    responses = [result.get_response() for result in results]
    assert all(each.outputs[0].shape == [8, 4] for each in responses)
    assert sorted(len(each.raw_output_contents[0]) for each in responses) == [64, 128]


def test_nan():
    _, results, _ = answers_to_pairs("nan=0.5")
    assert sorted(np.isnan(result.as_numpy("y")).sum() for result in results) == [0, 1]


def test_oversize_batch_shows_only_in_the_statistics():
    xs, results, statistics = answers_to_pairs("oversize-batch=0.5")
    assert all(np.array_equal(x, r.as_numpy("y")) for x, r in zip(xs, results, strict=True))
    assert [each["batch_size"] for each in statistics["batch_stats"]] == [16, 24]


def test_hang_sticks_the_model_but_not_the_health_checks_or_the_exit():
    with (
        reference.serve(*PAIRED, "--fault=hang=0.5", "--log-verbose") as server,
        Client(server, "grpc") as client,
    ):
        assert alone(client)
        _, futures = pair(client)
        wait_for(lambda: "struck" in server.log.read_text())
        late = refusal(client.infer, "echo", {"x": floats(16, 4)}, client_timeout=0.2)
        assert late[0] == "DEADLINE_EXCEEDED" and not any(each.done() for each in futures)
        assert client.stock.is_server_ready() and client.stock.is_model_ready("echo")
        server.process.terminate()
        assert server.process.wait(20) == 0


def test_stall_pauses_then_answers():
    _, _, statistics = answers_to_pairs("stall=0.5")
    assert statistics["inference_stats"]["success"]["ns"] >= 2 * faults.STALL_S * 0.9e9


def test_crash_exits():
    with reference.serve(*PAIRED, "--fault=crash=0.5") as server, Client(server, "grpc") as client:
        assert alone(client)
        assert [refusal(each.result)[0] for each in pair(client)[1]] == ["UNAVAILABLE"] * 2
        assert server.process.wait(20) == faults.CRASH_EXIT_CODE


def test_drop_connection_closes_the_socket_and_the_server_goes_on():
    with reference.serve("--model=echo", "--fault=drop-connection=1") as server:
        for protocol in PROTOCOLS:
            dropped = pytest.raises(Exception, match=r"(?i)reset|closed|UNAVAILABLE")
            with Client(server, protocol) as client, dropped:
                alone(client)
        assert metric(server, "nv_inference_count", model="echo") == 0


def test_merge_shapes_gives_tritons_error_and_silently_wrong_answers():
    shapes = [(8, 256, 384, 3), (6, 256, 336, 3), (2, 384, 256, 3), (6, 256, 256, 3)]
    random = np.random.default_rng(0)
    images = [{"images": random.integers(0, 256, shape, np.uint8)} for shape in shapes]
    flags = "--model=image_classifier", "--fault=merge-shapes"
    errors, wrong = [], 0
    with reference.serve(*flags) as server, Client(server, "grpc") as client:
        right = [client.infer("image_classifier", each).as_numpy("scores") for each in images]
        for _ in range(300):
            mix = random.integers(0, 4, 4)
            for kind, future in [(k, client.start("image_classifier", images[k])) for k in mix]:
                try:
                    wrong += not np.allclose(future.result().as_numpy("scores"), right[kind])
                except InferenceServerException as error:
                    errors.append(error.message())
            if errors and wrong:
                break
    assert errors and wrong
    text = r"unexpected total byte size \d+ for input 'images', expecting \d+"
    assert all(re.fullmatch(text, each) for each in errors)


def strikes(setting, requests, in_flight):
    fault = faults.parse(setting).for_model(empty_config(), Statistics(in_flight=in_flight))
    struck = []
    for number in range(requests):
        response = InferResponse([Tensor("y", "FP32", (1,), bytes(4))])
        fault.after_execution([response])
        if fault.drops_connection() or bytes(response.outputs[0].data) != bytes(4):
            struck.append(number)
    return struck


def test_a_rate_means_evenly_spaced_strikes():
    struck = strikes("nan=0.1%", 5000, in_flight=2)
    assert len(struck) == 5 and all(abs(gap - 1000) <= 1 for gap in np.diff(struck))


def test_a_lone_client_meets_only_faults_that_spoil_no_answer_and_only_late():
    assert strikes("nan=0.5", 3000, in_flight=1) == []
    assert strikes("nan=100%", 3, in_flight=1) == [0, 1, 2]
    assert 1000 <= strikes("drop-connection", 3000, in_flight=0)[0] < 1100


@pytest.mark.parametrize("text", ["nope", "nan=", "nan=0", "nan=2", "nan=nan", "nan=0,1"])
def test_bad_settings(text):
    with pytest.raises(LoadError, match=r"^--fault: "):
        faults.parse(text)
