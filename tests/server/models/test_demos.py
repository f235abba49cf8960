import json
import subprocess

import ml_dtypes
import numpy as np
import pytest

from perfkit_server.tensors import NUMPY_TYPES
from testbed import reference
from testbed.peers import perf_analyzer_command
from testbed.server_clients import floats

IMAGES = np.random.default_rng(0).integers(10, 200, (4, 256, 384, 3), np.uint8)


@pytest.fixture(scope="module")
def server():
    with reference.serve() as running:
        yield running


def scores(client, images, model="image_classifier"):
    return client.infer(model, {"images": images}).as_numpy("scores")


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(a)


def test_the_classifier_depends_on_content_and_layout_but_not_on_the_batch(client):
    together = scores(client, IMAGES)
    assert distance(together[0], together[1]) > 0.3
    assert distance(together[0], scores(client, IMAGES.reshape(4, 384, 256, 3))[0]) > 0.3
    assert distance(together[2], scores(client, IMAGES[2:3])[0]) < 0.01
    assert np.isfinite(scores(client, np.zeros((1, 1, 1, 3), np.uint8))).all()


def test_the_embedder_depends_on_order_and_ignores_masked_tokens(client):
    ids = np.array([[0, 1, 29999], [1, 0, 29999], [0, 1, 5]])
    mask = np.array([[1, 1, 0]] * 3)
    result = client.infer("text_embedder", {"input_ids": ids, "attention_mask": mask})
    first, reordered, masked = result.as_numpy("embedding")
    assert distance(first, reordered) > 0.3 and distance(first, masked) < 0.01


def test_every_type_comes_back(client):
    arrays = {name: floats(2, 8).astype(dtype) for name, dtype in NUMPY_TYPES.items()}
    arrays["BYTES"] = np.array([[b"\xff" * size for size in range(8)]] * 2, object)
    assert arrays["BF16"].dtype == ml_dtypes.bfloat16
    result = client.infer("every_type", {f"in_{k.lower()}": v for k, v in arrays.items()})
    for name, array in arrays.items():
        assert result.as_numpy(f"out_{name.lower()}").tolist() == array.tolist()


def test_running_sum_keeps_sequences_apart(client):
    def add(sequence, value, **flags):
        x = np.full((1, 8), value, np.float32)
        return client.infer("running_sum", {"x": x}, sequence_id=sequence, **flags).as_numpy("sum")[
            0, 0
        ]

    assert [add(1, 1, sequence_start=True), add("b", 10, sequence_start=True)] == [1, 10]
    assert [add(1, 2, sequence_end=True), add("b", 20, sequence_end=True)] == [3, 30]


def test_token_stream_gives_a_token_for_each_element(grpc):
    with grpc.stream() as (send, receive):
        for prompt in ([1, 2, 3], [1, 2, 3], [3, 2, 1]):
            send("token_stream", {"prompt": np.array(prompt, np.int32)})
        tokens = np.array([receive()[0].as_numpy("token") for _ in range(9)]).reshape(3, 3)
    assert (tokens[0] == tokens[1]).all() and (tokens[0] != tokens[2]).all()


def test_the_script_and_the_ensemble_agree_with_their_steps(client):
    normalized = client.infer("normalize", {"images": IMAGES}).as_numpy("normalized")
    assert (normalized.min(), normalized.max()) == (0, 255)
    for model in ("normalize_and_classify", "image_pipeline"):
        assert distance(scores(client, normalized), scores(client, IMAGES, model)) < 0.01


def test_the_config_that_a_model_reports_loads_again(server, client):
    config = server.get("/v2/models/text_embedder/config")
    client.stock.load_model("text_embedder", config=json.dumps(config))
    assert server.get("/v2/models/text_embedder/config") == config


@pytest.mark.interop
@pytest.mark.parametrize(
    "flags",
    [
        "-i http -m echo --shape x:16 -b 2",
        "-i http -m echo --shape x:16 --input-tensor-format json --output-tensor-format json",
        "-i grpc -m image_pipeline --shape images:32,32,3",
        "-i grpc -m echo --shape x:16 --shared-memory system --grpc-compression-algorithm gzip",
        "-i grpc -m running_sum --streaming",
        "-i grpc -m token_stream --shape prompt:2 --streaming --async",
    ],
)
def test_perf_analyzer_runs_unchanged(server, flags):
    _, protocol, _, model = flags.split()[:4]
    before = server.statistics(model)["inference_stats"]
    arguments = [*flags.split(), "-u", server.address(protocol)]
    arguments += ["--concurrency-range", "2", "--request-count", "40"]
    result = subprocess.run([*perf_analyzer_command(), *arguments], capture_output=True, text=True)
    assert result.returncode == 0 and "infer/sec" in result.stdout, result.stdout + result.stderr
    after = server.statistics(model)["inference_stats"]
    assert after["success"]["count"] >= before["success"]["count"] + 40
    assert after["fail"] == before["fail"]
