"""A real GPU's FP16 noise against the value check, with PyTorch as the only GPU library."""

import json
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

MODEL = Path(__file__).parents[2] / "testbed/torch_resnet.py"
CONFIG = """
    max_batch_size: 32
    input { name: "images" data_type: TYPE_FP32 dims: [3, 224, 224] }
    output { name: "logits" data_type: TYPE_FP32 dims: 1000 }
    dynamic_batching { max_queue_delay_microseconds: 1000 }
    instance_group { kind: KIND_GPU gpus: 0 }
    parameters { key: "precision" value { string_value: "FP16" } }
    parameters { key: "accelerator" value { string_value: "PyTorch" } }
"""
MIXED = {
    "requests": [{"inputs": {"images": [rows, 3, 224, 224]}} for rows in (1, 2, 5, 8)],
    "load": {"concurrency": 6, "duration": "10s", "timeout": "2m"},
}


@pytest.fixture
def scenario(needs, tmp_path):
    needs("harness", "torch")
    import torch

    from testbed.triton import write_model

    if not torch.cuda.is_available():
        pytest.skip("PyTorch ResNet-50: this PyTorch cannot use the GPU")
    write_model(tmp_path / "models", "resnet", CONFIG, MODEL.read_text())

    def write(keys):
        target = {"url": "reference", "repository": "models"}
        path = tmp_path / "scenario.yaml"
        path.write_text(json.dumps({"target": target, "model": "resnet", **keys}))
        return path

    return write


def kinds(run):
    return {finding["kind"] for finding in run.summary["findings"]}


def test_mixed_batch_sizes_in_fp16_raise_no_false_alarm(scenario, perfkit_run):
    _, run = perfkit_run(scenario(MIXED))
    (stage,) = run.summary["stages"]
    assert (run.verdict, stage["counts"]["wrong"]) == ("pass", 0)
    assert stage["counts"]["ok"] > 0
    assert not kinds(run) & {"values-unchecked", "batching-unused"}


def test_swapped_rows_are_caught_through_the_same_noise(scenario, perfkit_run):
    _, run = perfkit_run(scenario(MIXED), "--fault", "swap-rows=0.5")
    assert run.verdict == "fail"
    assert "crosstalk" in kinds(run)


def test_a_batch_sweep_gives_the_table_with_the_gpus_name_and_readings(scenario, perfkit_run):
    from perfkit_server import cuda

    sizes = [1, 2, 4, 8, 16, 32]
    ended, run = perfkit_run(scenario({"load": {"batch_size": sizes, "duration": "2s"}}))
    assert run.verdict == "pass"
    assert [stage["batch_size"] for stage in run.summary["stages"]] == sizes
    table = (run.path / "summary.md").read_text()
    assert "Sequences/second" in table and "| FP16 | PyTorch |" in " ".join(table.split())
    assert cuda.device_name(0) in ended.stdout
    readings = run.telemetry.query("source == 'nvml' and metric == 'gpu_memory_used_bytes'")
    assert readings["value"].max() > 50e6  # The weights alone.
