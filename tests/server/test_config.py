"""What loads, and what is refused by name. The backend is a stand-in, so that loads are quick."""

import asyncio

import pytest

from perfkit_server import backends
from perfkit_server.backends.base import Instance, LoadedModel
from perfkit_server.errors import LoadError
from perfkit_server.inference import InferResponse
from perfkit_server.loading import Loader
from perfkit_server.model import MemoryBudget
from perfkit_server.repository import Repository
from testbed.server_models import ensemble_config, step, tensor
from testbed.triton import write_model

IO = tensor("input", "x", "4") + tensor("output", "y", "4")
BASE = f'backend: "python" max_batch_size: 8 {IO}'


class Idle(LoadedModel, Instance):
    gpus = ()
    gpu_ids = property(lambda self: self.gpus)

    def create_instance(self, spec):
        return self

    def execute(self, requests, watch):
        return [InferResponse() for _ in requests]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(backends, "load", lambda source: Idle())

    async def run(path, names):
        repository = Repository(path, Loader(asyncio.get_running_loop(), MemoryBudget(1), None))
        try:
            await repository.load_at_start(names)
            return {(model.name, model.version): model for model in repository.models()}
        finally:
            await repository.close()

    def load(config=None, names=(), path=tmp_path):
        if config is not None:
            write_model(tmp_path, "m", config)
        return asyncio.run(run(path, names))

    return load


def warmup(data):
    entry = f'key: "x" value {{ data_type: TYPE_FP32 {data} }}'
    return f'model_warmup {{ name: "w" batch_size: 1 inputs {{ {entry} }} }}'


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ("response_cache { enable: true }", "response_cache.enable"),
        ('runtime: "x"', "runtime"),
        ('cc_model_filenames { key: "7.5" value: "x" }', "cc_model_filenames"),
        ('model_repository_agents { agents { name: "x" } }', "model_repository_agents"),
        ('model_operations { op_library_filename: "x" }', "model_operations"),
        ("instance_group { passive: true }", "instance_group.passive"),
        ("instance_group { rate_limiter { priority: 1 } }", "instance_group.rate_limiter"),
        ('instance_group { host_policy: "x" }', "instance_group.host_policy"),
        ("sequence_batching { iterative_sequence: true }", "sequence_batching.iterative_sequence"),
        (
            tensor("input", "z", more="is_non_linear_format_io: true"),
            "input.is_non_linear_format_io",
        ),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(load, setting, name):
    with pytest.raises(LoadError, match=f"^model 'm': {name} is not supported"):
        load(BASE + setting)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("dynamic_batching { preferred_batch_size: 9 }", "from 1 to max_batch_size"),
        ("dynamic_batching { priority_levels: 2 }", "default_priority_level must be"),
        ("instance_group { kind: KIND_GPU }", "no GPUs are available"),
        ("instance_group { count: 100000 }", "count must be"),
        ("version_policy { specific { versions: 2 } }", "version 2, which has no folder"),
        (tensor("input", "x"), "a name of its own"),
        (tensor("input", "z", "0"), "Each is -1 or above 0"),
        (tensor("input", "z", "4", more="reshape { shape: 3 }"), "same number of elements"),
        ('input { name: "z" dims: 1 }', "needs a data_type"),
        (tensor("output", "z", more='label_filename: "no"'), "cannot be read"),
        (tensor("output", "z", more='label_filename: "../../x"'), "outside the model repository"),
        (warmup('dims: 4 input_data_file: "/etc/hostname"'), "outside the model repository"),
        (warmup("dims: 5 zero_data: true"), "model_warmup 'w' failed: unexpected shape"),
        (warmup("dims: 1000000000000 zero_data: true"), "at most 1 GiB"),
        ('sequence_batching { control_input { name: "S" control {} } }', "needs two values"),
    ],
)
def test_an_unsound_config_is_explained(load, setting, message):
    with pytest.raises(LoadError, match=message):
        load(BASE + setting)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([step("nope", {"x": "x"}, {"y": "y"})], "step 'nope': not found"),
        ([step("m", {"x": "x"}, {"y": "y"})], "contains itself"),
        ([step("part", {}, {"y": "y"})], "no input_map for 'x'"),
        ([step("part", {"x": "x"}, {"q": "y"})], "maps 'q', which that model lacks"),
        ([step("part", {"x": "x"}, {"n": "y"})], "is FP32 in the ensemble, but INT8 in 'part'"),
        ([step("part", {"x": "x"}, {"y": "y"})] * 2, "more than one source"),
        ([step("part", {"x": "a"}, {"y": "y"}), step("part", {"x": "y"}, {"y": "a"})], "a cycle"),
    ],
)
def test_an_unsound_ensemble_is_explained(load, tmp_path, steps, message):
    write_model(tmp_path, "part", BASE + tensor("output", "n", "1", "INT8"))
    with pytest.raises(LoadError, match=message):
        load(ensemble_config(IO, *steps))


@pytest.mark.parametrize(
    ("policy", "served"),
    [("", [10]), ("latest { num_versions: 2 }", [2, 10]), ("all {}", [1, 2, 10])],
)
def test_version_policies(load, tmp_path, policy, served):
    for name in ("2", "10", "011", "old"):
        (tmp_path / "m" / name).mkdir(parents=True)
    assert [version for _, version in load(f"{BASE} version_policy {{ {policy} }}")] == served


def test_instances_go_on_every_gpu_when_there_are_some(load, monkeypatch):
    monkeypatch.setattr(Idle, "gpus", (0, 1))
    config = load(BASE + "instance_group [{ count: 2 }, { kind: KIND_CPU }]")["m", 1].config
    described = [(g.name, g.Kind.Name(g.kind), g.count, g.gpus) for g in config.instance_group]
    assert described == [("m_0", "KIND_GPU", 2, [0, 1]), ("m_1", "KIND_CPU", 1, [])]


def test_named_models_limit_what_loads_and_each_failure_has_a_line(load, tmp_path):
    for name in ("bad", "worse"):
        write_model(tmp_path, name, "nonsense")
    (tmp_path / ".git").mkdir()
    assert list(load(BASE, names=["m"])) == [("m", 1)]
    with pytest.raises(LoadError) as caught:
        load()
    assert [line.split(":")[0] for line in str(caught.value).split("\n")] == [
        "model 'bad'",
        "model 'worse'",
    ]
    with pytest.raises(LoadError, match=r"Did you mean 'bad'\?"):
        load(names=["bat"])


def test_mistakes_in_the_layout_are_named(load, tmp_path, tmp_path_factory):
    with pytest.raises(LoadError, match="holds no model"):
        load()
    folder = write_model(tmp_path, "m", BASE)
    with pytest.raises(LoadError, match="is one model's folder"):
        load(path=folder)
    folder = folder.rename(tmp_path / "other")
    with pytest.raises(LoadError, match="names it 'm', but its folder is 'other'"):
        load()
    (folder / "config.pbtxt").rename(folder / "config.pbtxt.txt")
    with pytest.raises(LoadError, match=r"Rename it to config\.pbtxt"):
        load()
    (tmp_path / "link").symlink_to(write_model(tmp_path_factory.mktemp("outside"), "link", BASE))
    with pytest.raises(LoadError, match="outside the model repository"):
        load(names=["link"])
