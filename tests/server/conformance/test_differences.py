"""Where the reference server differs from Triton 2.51 on purpose. docs/server.md lists these."""

import json

import pytest

from testbed.server_clients import floats, plain_http, refusal, wait_for

X = floats(1, 4)


def on(server, reference, triton):
    return reference if server.kind == "reference" else triton


def entry(**changes):
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]} | changes]}


@pytest.mark.parametrize("body", ["{nope", {}, entry(data=[1, 2]), entry(shape=[1, -1])])
def test_malformed_json_is_the_clients_fault(server, body):
    status = plain_http(server, "POST", "/v2/models/batcher/infer", body)[0]
    assert status == on(server, reference=400, triton=500)


def test_corrupt_gzip_is_named(server):
    headers = {"Content-Encoding": "gzip"}
    reply = plain_http(server, "POST", "/v2/models/two/infer", "not gzip", headers)[2]
    assert on(server, "not valid gzip", "Raw request") in json.loads(reply)["error"]


def failures_added(server, client, model, arrays, output):
    def count(outcome):
        return server.statistics(model)["inference_stats"][outcome]["count"]

    before = count("success"), count("fail")
    refusal(client.infer, model, arrays, [output], parameters={"fail": True})
    wait_for(lambda: (count("success"), count("fail")) != before)
    return count("fail") - before[1]


def test_an_error_response_counts_as_a_failure(server, grpc):
    assert failures_added(server, grpc, "batcher", {"x": X}, "y") == on(
        server, reference=1, triton=0
    )


def test_a_failed_ensemble_counts_once(server, grpc):
    before = server.statistics("doubler")["inference_stats"]["fail"]["count"]
    failures_added(server, grpc, "doubler", {"x": X}, "sum")
    expected = before + on(server, reference=1, triton=2)
    wait_for(lambda: server.statistics("doubler")["inference_stats"]["fail"]["count"] == expected)


def test_there_is_no_tracing_or_log_control(server):
    for path in ("/v2/logging", "/v2/models/two/trace/setting"):
        assert plain_http(server, "GET", path)[0] == on(server, reference=404, triton=200)
    assert server.get("/v2")["name"] == on(server, "perfkit_server", "triton")
