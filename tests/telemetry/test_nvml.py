"""The real binding over a fake driver. Each fake needs a process of its own."""

import json
import subprocess
import sys

import pytest

from testbed import fake_nvml
from testbed.fake_nvml import FakeGpu

READ = """
import json
from perfkit.telemetry.hardware import describe_hardware
from perfkit.telemetry.nvml import NoGpuError, Nvml
try:
    nvml = Nvml()
    rounds = [list(nvml.read()) for _ in range(3)]
    print(json.dumps({"rounds": rounds, "notes": nvml.notes, "hardware": describe_hardware()}))
except NoGpuError as error:
    print(json.dumps({"error": str(error), "hardware": describe_hardware()}))
"""


def read(folder, *gpus, **options):
    environment = fake_nvml.build(folder, list(gpus), **options)
    return json.loads(subprocess.check_output([sys.executable, "-c", READ], env=environment))


def values(result, device, round_=0):
    return {metric: value for name, metric, value in result["rounds"][round_] if name == device}


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return read(
        tmp_path_factory.mktemp("nvml"),
        FakeGpu(clock_events=0x44),
        FakeGpu(name="Old", unsupported=["PowerUsage", "TotalEnergyConsumption"]),
        FakeGpu(name="Split", mig_instances=2),
        FakeGpu(name="Loose", lost_after=2),
    )


def test_every_field_is_read_in_its_unit(machine):
    read = values(machine, "GPU 0 (Fake L4)")
    assert read.pop("gpu_energy_j") > 0
    assert read == {
        "gpu_utilization": 0.8,
        "gpu_memory_used_bytes": 6 * 2**30,
        "gpu_memory_total_bytes": 24 * 2**30,
        "gpu_power_w": 60,
        "gpu_power_limit_w": 72,
        "gpu_sm_clock_mhz": 1800,
        "gpu_sm_clock_max_mhz": 2040,
        "gpu_memory_clock_mhz": 6250,
        "gpu_temperature_c": 61,
        "gpu_clock_event_reasons": 0x44,
    }


def test_unsupported_fields_are_missing_and_not_zero(machine):
    missing = set(values(machine, "GPU 0 (Fake L4)")) - set(values(machine, "GPU 1 (Old)", 2))
    assert missing == {"gpu_power_w", "gpu_energy_j"}


def test_mig_gives_memory_for_each_instance_and_no_utilisation(machine):
    assert "gpu_utilization" not in values(machine, "GPU 2 (Split)")
    for slot in (0, 1):
        assert values(machine, f"GPU 2 MIG {slot} (Split)")["gpu_memory_used_bytes"] == 2**30
    assert not values(machine, "GPU 2 MIG 2 (Split)")
    assert any("MIG" in note for note in machine["notes"])


def test_a_lost_gpu_is_noted_once_and_the_others_go_on(machine):
    assert values(machine, "GPU 3 (Loose)", 0) and not values(machine, "GPU 3 (Loose)", 2)
    assert values(machine, "GPU 0 (Fake L4)", 2)
    assert sum("GPU 3 (Loose) was lost" in note for note in machine["notes"]) == 1


def test_hardware_names_the_gpus_and_the_driver(machine):
    hardware = machine["hardware"]
    assert hardware["driver"] == "550.54.15"
    assert hardware["gpus"][0] == {"name": "Fake L4", "memory_bytes": 24 * 2**30, "mig": False}
    assert [gpu["mig"] for gpu in hardware["gpus"]] == [False, False, True, False]
    assert hardware["cpu"] and hardware["cores"] >= 1 and hardware["memory_bytes"] > 2**28


def test_an_old_driver_is_read_through_the_old_calls(tmp_path):
    newer = ["MemoryInfo_v2", "TemperatureV", "CurrentClocksEventReasons", "MigMode"]
    result = read(tmp_path, FakeGpu(clock_events=4), without=[f"nvmlDeviceGet{c}" for c in newer])
    gpu = values(result, "GPU 0 (Fake L4)")
    assert gpu["gpu_memory_used_bytes"] == 6 * 2**30 + fake_nvml.RESERVED_BYTES
    assert (gpu["gpu_temperature_c"], gpu["gpu_clock_event_reasons"]) == (61, 4)


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (0, "shows none"),
        (fake_nvml.VERSION_MISMATCH, "Reboot"),
        (fake_nvml.DRIVER_NOT_LOADED, "Not Loaded"),
    ],
)
def test_no_gpu_says_why(tmp_path, code, said):
    result = read(tmp_path, init_error=code)
    assert result["error"].startswith("No GPU: ") and said in result["error"]
    assert result["hardware"]["gpus"] == []
