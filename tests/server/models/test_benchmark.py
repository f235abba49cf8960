import sys

import numpy as np
import onnx
import pytest
import tritonclient.grpc as client

from perfkit_server import backends
from perfkit_server.backends.base import ModelSource
from perfkit_server.errors import LoadError
from perfkit_server.models import benchmark
from perfkit_server.models.benchmark.weights import published_weights, seeded_weights
from perfkit_server.pbtxt import read_config
from testbed import reference
from testbed.backends import running
from testbed.gpu_double import FakeGpu

RNG = np.random.default_rng(0)
IMAGES = {"images": RNG.random((3, 3, 224, 224), np.float32) * RNG.random((3, 3, 1, 1), np.float32)}
IDS = RNG.integers(1, 30522, (3, 128)) * np.array([[1], [1], [0]])  # The last row is all padding.
TOKENS = {"input_ids": IDS, "token_type_ids": RNG.integers(0, 2, (3, 128))}


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        yield folder / "perfkit"
    for large in [*folder.rglob("*.onnx"), *folder.rglob("*.plan")]:
        large.unlink()


@pytest.fixture
def written(tmp_path):
    def write(name, **options):
        getattr(benchmark, f"write_{name}")(tmp_path, options)
        return ModelSource(read_config(tmp_path / name / "config.pbtxt"), tmp_path, 1, None)

    yield write
    for large in tmp_path.rglob("*.onnx"):
        large.unlink()


def answer(source, inputs, kind="CPU"):
    with running(source, kind) as model:
        (rows,) = model.infer(**inputs).values()
        return rows, model.labels


def gaps(rows):
    """The distance between each pair of rows, as a share of a row's length."""
    distances = np.linalg.norm(rows[:, None] - rows, axis=2)[np.triu_indices(len(rows), 1)]
    return distances / np.linalg.norm(rows, axis=1).mean()


@pytest.mark.extras
@pytest.mark.parametrize(
    ("name", "inputs", "width", "millions"),
    [("resnet50", IMAGES, 1000, 25.5), ("ernie_base", TOKENS, 768, 109.2)],
    ids=["resnet50", "ernie_base"],
)
def test_seeded_answers_are_finite_far_apart_and_close_in_fp16(
    written, name, inputs, width, millions
):
    full, labels = answer(written(name, accelerator="cpu"), inputs)
    assert (full.shape, full.dtype, labels["precision"]) == ((3, width), np.float32, "FP32")
    assert np.isfinite(full).all() and gaps(full).min() > 0.05
    source = written(name, accelerator="cpu", precision="FP16")
    half, _ = answer(source, inputs)
    np.testing.assert_allclose(half[:2], full[:2], atol=0.02)
    assert np.isfinite(half).all()
    model = onnx.load(source.model_file("model.onnx"))
    onnx.checker.check_model(model)
    count = sum(np.prod(each.dims) for each in model.graph.initializer)
    assert round(count / 1e6, 1) == millions


@pytest.mark.extras
def test_the_server_serves_resnet50_from_the_cache_with_its_labels(written, cache):
    written("resnet50")
    built = {path: path.stat().st_mtime_ns for path in cache.rglob("*.onnx")}
    with reference.serve("--model", "resnet50", "--model-option", "accelerator=cpu") as server:
        config = server.get("/v2/models/resnet50/config")
        images = client.InferInput("images", [1, 3, 224, 224], "FP32")
        images.set_data_from_numpy(IMAGES["images"][:1])
        with client.InferenceServerClient(server.address("grpc")) as connection:
            assert connection.infer("resnet50", [images]).as_numpy("logits").shape == (1, 1000)
    assert config["max_batch_size"] == 128
    assert {key: value["string_value"] for key, value in config["parameters"].items()} == {
        "display_name": "ResNet50 v1.5",
        "precision": "FP32",
        "accelerator": "ONNX Runtime CPU",
        "device": "CPU",
    }
    assert {path: path.stat().st_mtime_ns for path in cache.rglob("*.onnx")} == built


@pytest.mark.extras
@pytest.mark.parametrize(
    ("name", "inputs", "sizes"),
    [("resnet50", IMAGES, [1, 8, 128]), ("ernie_base", TOKENS, [1, 8, 32])],
    ids=["resnet50", "ernie_base"],
)
def test_the_fp16_tensorrt_option_builds_on_the_double(written, monkeypatch, name, inputs, sizes):
    gpu = FakeGpu("11.4.0.106").install(monkeypatch)
    rows, labels = answer(written(name, precision="fp16", accelerator="tensorrt"), inputs, "GPU")
    assert (len(rows), labels["precision"], labels["accelerator"]) == (3, "FP16", "TensorRT")
    first = next(iter(inputs))
    assert [profile[first][1][0] for profile in gpu.builds[0].profiles] == sizes
    assert gpu.runs[0][0] == 1


@pytest.mark.extras
def test_cuda_is_refused_where_there_is_none(written, monkeypatch):
    monkeypatch.setattr("perfkit_server.backends.onnxruntime.why_no_cuda", lambda: "there is none")
    with pytest.raises(LoadError, match="KIND_GPU needs a GPU"):
        backends.load(written("resnet50", accelerator="cuda"))


@pytest.mark.extras
def test_published_weights_are_read_by_name_and_shape(tmp_path, monkeypatch):
    from safetensors.numpy import save_file

    save_file({"w": np.ones(2, np.float16)}, tmp_path / "checkpoint")
    hub = type("hub", (), {"hf_hub_download": lambda name, file: tmp_path / "checkpoint"})
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    weights = published_weights("some/model")
    np.testing.assert_array_equal(weights("w", (2,), mean=5), np.float32([1, 1]), strict=True)
    with pytest.raises(LoadError, match=r"some/model has no tensor 'w' of shape \[3\]"):
        weights("w", (3,))


def test_seeded_weights_depend_only_on_their_name():
    first, again, other = (seeded_weights(name, (9999,), mean=1, spread=0.1) for name in "aab")
    assert (first == again).all() and (first != other).any()
    assert (first.mean(), first.std()) == pytest.approx((1, 0.1), abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precison": "fp16"}, "option 'precison' is not supported. Did you mean 'precision'"),
        ({"precision": "int8"}, "precision is 'int8'. Use one of: fp32, fp16"),
        ({"accelerator": "tpu"}, "Use one of: auto, cpu, cuda, tensorrt"),
        ({"weights": "published"}, r"huggingface_hub: run `pip install 'perfkit\[weights\]'`"),
    ],
)
def test_a_bad_option_is_refused_by_name(written, monkeypatch, options, message):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(LoadError, match=message):
        written("ernie_base", **options)
