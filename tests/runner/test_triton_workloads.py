"""Every kind of workload and transport, against real Triton, with the checks on."""

import json
from pathlib import Path

import numpy as np
import pytest

from perfkit.errors import InputError, RunError
from perfkit.tensors import DTYPES
from testbed import harness, nginx, triton
from testbed.harness import PROTOCOLS, assert_all_right, assert_values_checked, errors, finding
from testbed.triton_models import add_model, tensors

pytestmark = pytest.mark.interop

TYPES = [{"BYTES": "STRING"}.get(name, name) for name in DTYPES if name != "BF16"]
SEQUENCES = """
sequence_batching { oldest { max_candidate_sequences: 16 max_queue_delay_microseconds: 2000 } }
"""
RUNNING_SUM = """
ids = [each.correlation_id() for each in requests]
for sequence, request, x in zip(ids, requests, xs):
    is_first = request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
    self.state[sequence] = x + (0 if is_first else self.state[sequence])
if {swaps} and len(ids) > 1 and self.calls % 7 == 0:
    self.state[ids[0]], self.state[ids[1]] = self.state[ids[1]], self.state[ids[0]]
ys = [self.state[sequence] for sequence in ids]
for sequence, request in zip(ids, requests):
    if request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
        del self.state[sequence]
with open({live!r}, "w") as file:
    file.write(str(len(self.state)))
return ys
"""
DECOUPLED = """
import time
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            x = pb.get_input_tensor_by_name(request, "x").as_numpy()
            for step in range(3):
                sender.send(pb.InferenceResponse([pb.Tensor("y", x + step)]))
                time.sleep(0.004)
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
# Appends what it was sent to a file, for the tests to read.
WITNESS = """
import json
with open({path!r}, "a") as file:
    for request, given in zip(requests, inputs):
        seen = {{n: [list(a.shape), [str(v) for v in a.flat][:64]] for n, a in given.items()}}
        about = [request.parameters(), sorted(request.requested_output_names()), time.monotonic()]
        print(json.dumps([seen, *about]), file=file)
digests = lambda array: np.array([hash(str(row.tolist())) % 997 for row in array])
sums = [sum(map(digests, each.values())) for each in inputs]
ys = [np.sin(np.outer(each, np.arange(1, 17))).astype(np.float32) for each in sums]
return [{{"y": y, "z": -y}} for y in ys]
"""


class Witness:
    def __init__(self, path):
        self.path = path

    def requests(self):
        return [json.loads(line) for line in self.path.read_text().splitlines()]

    def values(self, name):
        return {tuple(seen[name][1]) for seen, *_ in self.requests()}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("workloads") / "models"
    echo = {"inputs": {"x": "FP32 [-1]"}, "outputs": {"y": "FP32 [-1]"}}
    add_model(repository, "echo", "return xs", **echo)
    pooled = "return [x.reshape(len(x), 16, -1).mean(2).astype(np.float32) for x in xs]"
    add_model(repository, "pool", pooled, inputs={"x": "UINT8 [-1, -1, 3]"})
    add_model(
        repository,
        "every_type",
        'return [{"out_" + name: array for name, array in each.items()} for each in inputs]',
        inputs={kind: f"{kind} [8]" for kind in TYPES},
        outputs={f"out_{kind}": f"{kind} [8]" for kind in TYPES},
    )
    for version in (1, 2):
        settings = "version_policy { all {} }"
        add_model(
            repository,
            "versions",
            f"return [x * 0 + {version} for x in xs]",
            settings=settings,
            version=version,
        )
    add_model(repository, "swaps", "return [x[::-1] if len(xs) > 1 else x for x in xs]")
    for name, swaps in (("sums", False), ("mixes_sums", True)):
        body = RUNNING_SUM.format(swaps=swaps, live=str(repository.with_name("live")))
        add_model(repository, name, body, settings=SEQUENCES)
    config = "model_transaction_policy { decoupled: true }\n"
    config += tensors("input", x="FP32 [16]") + tensors("output", y="FP32 [16]")
    triton.write_model(repository, "decoupled", config, DECOUPLED)
    add_model(
        repository,
        "witness",
        WITNESS.format(path=str(repository.with_name("witness.jsonl"))),
        inputs={
            "ids": "INT64 [-1] optional: true",
            "attention_mask": "INT64 [-1] optional: true",
            "text": "STRING [1] optional: true",
            "x": "FP32 [4] optional: true",
        },
        outputs={"y": "FP32 [16]", "z": "FP32 [16]"},
        settings="",
    )
    priorities = "dynamic_batching { priority_levels: 2 default_priority_level: 2 }"
    add_model(
        repository, "queued", "time.sleep(0.005); return xs", settings=priorities, max_batch_size=1
    )
    with triton.serve(repository) as running:
        running.witness = Witness(repository.with_name("witness.jsonl"))
        yield running


@pytest.fixture
def witness(server):
    server.witness.path.write_text("")
    return server.witness


@pytest.fixture(scope="module")
def proxy(server, tmp_path_factory):
    # Few streams and short-lived connections, so that the stream limit and GOAWAY are met.
    settings = "http2_max_concurrent_streams 4; keepalive_requests 40;"
    with nginx.serve(tmp_path_factory.mktemp("nginx"), server, settings) as running:
        yield running


def run(folder, target, model="echo", shape=(2, 64), concurrency=4, count=60, **keys):
    keys.setdefault("requests", [{"inputs": {"x": list(shape)}}])
    keys.setdefault("load", {"concurrency": concurrency, "count": count})
    return harness.run(folder, target=target, model=model, **keys)


def successes(server, model):
    return server.statistics(model)["inference_stats"]["success"]["count"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_mixed_shapes_pass_and_the_count_is_tritons_own(server, tmp_path, protocol):
    shapes = [[8, 64, 96, 3], [6, 64, 84, 3], [2, 96, 64, 3], [6, 64, 64, 3]]
    before = successes(server, "pool")
    requests = [{"inputs": {"x": shape}} for shape in shapes]
    load = {"concurrency": 4, "duration": "1s", "warmup": "200ms"}
    result = run(tmp_path, server.url(protocol), "pool", requests=requests, load=load)
    assert result.summary.verdict == "pass"
    assert_values_checked(result)
    assert len(harness.rows(result, phase=None)) == successes(server, "pool") - before
    assert "count-mismatch" not in harness.kinds(result)
    assert len(result.summary.stages[0].by_request) == 4


@pytest.mark.parametrize(
    ("protocol", "transport"),
    [
        ("http", {}),
        ("grpc", {}),
        ("grpc", {"grpc_client": "grpcio"}),
        ("grpc", {"streaming": True}),
        ("http", {"tensors": "shared_memory"}),
        ("grpc", {"tensors": "shared_memory"}),
        ("grpc", {"tensors": "shared_memory", "streaming": True}),
        ("http", {"compression": "gzip"}),
        ("http", {"compression": "deflate"}),
        ("grpc", {"compression": "gzip"}),
        ("grpc", {"compression": "deflate"}),
    ],
    ids=str,
)
def test_every_type_comes_back_intact(server, tmp_path, protocol, transport):
    request = {"inputs": {"BOOL": [2, 8]}}
    result = run(
        tmp_path, server.url(protocol), "every_type", requests=[request], transport=transport
    )
    assert_all_right(result)
    assert_values_checked(result)


@pytest.mark.parametrize(
    ("protocol", "transport"),
    [
        ("http", {"tensors": "json"}),
        ("http", {"tensors": "json", "output_tensors": "binary"}),
        ("http", {"output_tensors": "json"}),
        ("http", {"compression": "gzip"}),
        ("http", {"tensors": "shared_memory"}),
        ("grpc", {"tensors": "shared_memory"}),
        ("grpc", {"streaming": True}),
        ("grpc", {"grpc_client": "grpcio"}),
    ],
    ids=str,
)
def test_a_wrong_answer_is_caught_on_every_transport(server, tmp_path, protocol, transport):
    segments_before = set(Path("/dev/shm").glob("perfkit_*"))
    result = run(tmp_path, server.url(protocol), "swaps", (2, 16), transport=transport)
    assert errors(result) == {"crosstalk"}
    assert server.get("/v2/systemsharedmemory/status") == []
    assert set(Path("/dev/shm").glob("perfkit_*")) <= segments_before


@pytest.mark.parametrize("through", ["direct", "nginx"])
@pytest.mark.parametrize("client", ["thin", "grpcio"])
@pytest.mark.parametrize("width", [16, 300_000])
def test_both_grpc_clients_get_the_bytes_that_they_sent(
    server, proxy, tmp_path, through, client, width
):
    items = np.random.default_rng(0).random((6, width), np.float32)
    np.save(tmp_path / "x.npy", items)
    request = {"inputs": {"x": str(tmp_path / "x.npy")}, "expected": {"y": str(tmp_path / "x.npy")}}
    before = successes(server, "echo")
    result = run(
        tmp_path,
        (proxy if through == "nginx" else server).url("grpc"),
        concurrency=10,
        count=130,
        requests=[request],
        transport={"grpc_client": client},
        checks={"exact": True},
    )
    if (through, client) == ("nginx", "grpcio"):  # It fails some calls at each GOAWAY.
        assert errors(result) <= {"request-errors"}
        assert result.summary.stages[0].counts.ok > 60
    else:
        assert_all_right(result)
        assert len(harness.rows(result, phase=None)) == successes(server, "echo") - before


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_tls_and_mutual_tls(proxy, tmp_path, protocol):
    trust = {"ca": str(proxy.ca)}
    identity = {"cert": str(proxy.client_cert), "key": str(proxy.client_key)}
    assert_all_right(
        run(tmp_path, {"url": proxy.url(protocol, "tls"), "tls": trust}, shape=(2, 50_000))
    )
    assert_all_right(run(tmp_path, {"url": proxy.url(protocol, "mutual"), "tls": trust | identity}))
    assert_all_right(run(tmp_path, {"url": proxy.url(protocol, "tls"), "tls": {"verify": False}}))
    with pytest.raises(RunError, match=r"certificate was not accepted.*target\.tls\.ca"):
        run(tmp_path, proxy.url(protocol, "tls"))
    with pytest.raises(RunError, match=r"target\.tls\.cert"):
        run(tmp_path, {"url": proxy.url(protocol, "mutual"), "tls": trust})


def test_a_stream_goes_through_mutual_tls(proxy, tmp_path):
    tls = {"ca": str(proxy.ca), "cert": str(proxy.client_cert), "key": str(proxy.client_key)}
    target = {"url": proxy.url("grpc", "mutual"), "tls": tls}
    assert_all_right(run(tmp_path, target, transport={"streaming": True}))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_headers_are_sent_and_never_stored(proxy, tmp_path, protocol):
    url = proxy.url(protocol, "token")
    result = run(tmp_path, {"url": url, "headers": {"Authorization": nginx.TOKEN}})
    assert_all_right(result)
    secret = nginx.TOKEN.split()[1].encode()
    assert not any(secret in path.read_bytes() for path in result.folder.path.iterdir())
    with pytest.raises(InputError, match=r"target\.headers"):
        run(tmp_path, url)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_mistakes_are_refused_before_any_load(server, tmp_path, protocol):
    url, other = server.url(protocol), PROTOCOLS[protocol == "http"]
    with pytest.raises(InputError, match=r"no model 'ecko'.*Did you mean 'echo'"):
        run(tmp_path, url, "ecko")
    with pytest.raises(InputError, match=r"no version 9 of 'versions'. It has: 1, 2"):
        run(tmp_path, url, {"name": "versions", "version": 9})
    with pytest.raises(InputError, match=r"takes \[-1,16\].*not \[2,17\]"):
        run(tmp_path, url, "swaps", (2, 17))
    with pytest.raises(InputError, match="batch size is 17"):
        run(tmp_path, url, "swaps", (17, 16))
    with pytest.raises(RunError, match=f"use {server.url(other)}"):
        run(tmp_path, f"{protocol}://{server.address(other)}")
    assert not any(list(folder.iterdir()) for folder in tmp_path.iterdir())


def test_a_request_that_the_server_calls_invalid_is_bad_input(server, tmp_path):
    keys = {"requests": [{}], "transport": {"tensors": "json"}}
    with pytest.raises(InputError, match=r"refuses request.*FP16 data via JSON"):
        run(tmp_path, server.url("http"), "every_type", **keys)


def test_drawn_dimensions_and_values(server, witness, tmp_path):
    inputs = {"ids": {"shape": [2, "n"], "range": [5, 900]}, "attention_mask": [2, "n"]}
    request = {"dims": {"n": {"range": [16, 512], "distribution": "log_uniform"}}, "inputs": inputs}
    result = run(tmp_path, server.url("grpc"), "witness", requests=[request])
    assert_all_right(result)
    seen = [each[0] for each in witness.requests()]
    lengths = [each["ids"][0][1] for each in seen]
    assert lengths == [each["attention_mask"][0][1] for each in seen]
    assert 16 <= min(lengths) < 20 and 400 < max(lengths) <= 512 and 70 < np.median(lengths) < 115
    assert all(5 <= int(value) <= 900 for row in witness.values("ids") for value in row)
    assert {value for row in witness.values("attention_mask") for value in row} == {"1"}


def test_peoples_own_data(server, witness, tmp_path):
    (tmp_path / "lines.txt").write_text("één\r\ntwo words\r\n\r\nthree\r\n", "utf-16")
    (tmp_path / "images").mkdir()
    for index in range(3):
        (tmp_path / f"images/{index}.jpg").write_bytes(b"\xff\xd8\x00picture %d" % index)
    np.save(tmp_path / "x.npy", np.arange(12.0).reshape(3, 4))
    requests = [
        {"inputs": {"text": {"lines": str(tmp_path / "lines.txt")}, "x": str(tmp_path / "x.npy")}},
        {"inputs": {"text": {"files": str(tmp_path / "images")}, "x": "zeros"}},
        {"inputs": {"text": {"value": "fixed"}, "x": {"value": 2.5}}},
    ]
    assert_all_right(run(tmp_path, server.url("http"), "witness", requests=requests))
    pairs = {(seen["text"][1][0], seen["x"][1][0]) for seen, *_ in witness.requests()}
    lines = {
        (str(text.encode()), f"{4.0 * i}") for i, text in enumerate(["één", "two words", "three"])
    }
    files = {(str(b"\xff\xd8\x00picture %d" % index), "0.0") for index in range(3)}
    assert pairs == lines | files | {("b'fixed'", "2.5")}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_several_models_versions_outputs_and_parameters(server, witness, tmp_path, protocol):
    parameters = {"style": "terse", "beams": 4, "greedy": True}
    requests = [
        {
            "name": "old",
            "model": {"name": "versions", "version": 1},
            "expected": {"y": {"value": 1}},
        },
        {"name": "new", "model": "versions", "expected": {"y": {"value": 2}}},
        {"name": "own", "inputs": {"x": [1, 4]}, "outputs": ["z"], "parameters": parameters},
    ]
    result = run(tmp_path, server.url(protocol), "witness", requests=requests)
    assert_all_right(result)
    assert set(result.summary.stages[0].by_model) == {"versions", "witness"}
    assert all(
        json.loads(each[1]) == parameters and each[2] == ["z"] for each in witness.requests()
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_priorities_reach_the_scheduler(server, tmp_path, protocol):
    requests = [{"name": "urgent", "priority": 1}, {"name": "bulk", "weight": 4}]
    result = run(
        tmp_path,
        server.url(protocol),
        "queued",
        concurrency=12,
        requests=requests,
        pool={"size": 4},
    )
    latency = {n: f.latency_ms.p50 for n, f in result.summary.stages[0].by_request.items()}
    assert latency["urgent"] < latency["bulk"] / 2


def test_a_replay_follows_its_trace(server, witness, tmp_path):
    times_s = np.cumsum(np.random.default_rng(0).choice([0.02, 0.3], 12, p=[0.7, 0.3]))
    lines = [f"{100 + time_s:.3f},1x{8 + index}" for index, time_s in enumerate(times_s)]
    (tmp_path / "trace.csv").write_text("\n".join(["time,ids", *lines]))
    load = {"trace": {"file": str(tmp_path / "trace.csv"), "speed": 2}}
    result = run(
        tmp_path, server.url("grpc"), "witness", requests=[{"inputs": {"ids": {}}}], load=load
    )
    assert_all_right(result)
    table, wanted_s = harness.rows(result), (times_s - times_s[0]) / 2
    np.testing.assert_allclose(
        (table.intended_ns - table.intended_ns.min()) / 1e9, wanted_s, atol=1e-5
    )
    assert (table.sent_ns >= table.intended_ns).all()
    seen = sorted(witness.requests()[-12:], key=lambda each: each[0]["ids"][0])
    assert [each[0]["ids"][0] for each in seen] == [[1, 8 + index] for index in range(12)]
    assert np.corrcoef([each[3] for each in seen], wanted_s)[0, 1] > 0.9


@pytest.mark.parametrize(
    ("protocol", "model", "level"),
    [("http", "sums", {"concurrency": 4}), ("grpc", "sums", {"rate": 200})],
    ids=str,
)
def test_sequences_pass_and_are_all_ended(server, tmp_path, protocol, model, level):
    keys = {"requests": [{"sequence": {"length": [2, 5]}}], "pool": {"size": 8}}
    result = run(tmp_path, server.url(protocol), model, load=level | {"count": 81}, **keys)
    assert_all_right(result)
    assert_values_checked(result)
    assert result.summary.stages[0].counts.ok == 81
    assert server.witness.path.with_name("live").read_text() == "0"


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_swap_between_two_sequences_is_caught(server, tmp_path, protocol):
    keys = {"requests": [{"sequence": {"length": 4}}], "pool": {"size": 8}}
    result = run(tmp_path, server.url(protocol), "mixes_sums", count=200, **keys)
    assert "crosstalk" in errors(result)
    assert "step" in finding(result, "crosstalk").message


def test_a_decoupled_model_is_streamed_and_its_first_response_timed(server, tmp_path):
    result = run(tmp_path, server.url("grpc"), "decoupled", concurrency=1, count=20, requests=[{}])
    assert_all_right(result)
    assert_values_checked(result)
    stage = result.summary.stages[0]
    assert stage.responses_per_request == 3
    assert stage.first_response_ms.p50 < stage.latency_ms.p50
    with pytest.raises(InputError, match="decoupled"):
        run(tmp_path, server.url("http"), "decoupled", requests=[{}])


def test_sweeps_make_a_stage_each(server, tmp_path):
    load = {"batch_size": [1, 4], "concurrency": [1, 3], "count": 20}
    result = run(tmp_path, server.url("grpc"), load=load)
    assert_all_right(result)
    stages = result.summary.stages
    assert [(s.batch_size, s.concurrency) for s in stages] == [(1, 1), (1, 3), (4, 1), (4, 3)]
    assert [round(s.inferences_per_s / s.requests_per_s) for s in stages] == [1, 1, 4, 4]
    assert [s.server[0].inferences for s in stages] == [20, 20, 80, 80]
