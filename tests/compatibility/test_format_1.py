"""What users stored with format 1 opens, whole, for good. Never change the files beside this."""

import json
import shutil
from pathlib import Path

import pytest

import perfkit
from perfkit.scenario.saving import saved_keys
from testbed import harness

STORED = Path(__file__).with_name("format_1")


def is_within(old, new):
    """Later releases may add keys."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(
            k in new and is_within(v, new[k]) for k, v in old.items()
        )
    if isinstance(old, list):
        return isinstance(new, list) and len(old) == len(new) and all(map(is_within, old, new))
    return old == new


@pytest.mark.parametrize("name", ["open_loop", "closed_loop", "replay"])
def test_a_scenario_means_what_it_meant(name, monkeypatch):
    monkeypatch.setenv("PERFKIT_TEST_TOKEN", "token")
    read = json.dumps(saved_keys(perfkit.Scenario.from_file(STORED / f"scenarios/{name}.yaml")))
    meant = json.loads((STORED / "scenarios/meanings.json").read_text())[name]
    assert is_within(meant, json.loads(read.replace(f"{STORED}/scenarios/", "")))


def test_a_run_opens_and_renders_with_the_same_figures(tmp_path):
    stored = json.loads((STORED / "run/summary.json").read_text())
    folder = shutil.copytree(STORED / "run", tmp_path / "run")
    (folder / "summary.json").unlink()
    assert harness.cli("report", folder).returncode == 0
    run = perfkit.load_run(folder)
    assert run.verdict == stored["verdict"] == "fail"
    assert len(run.requests) == 295 and len(run.telemetry) > 0
    assert "crosstalk" in set(run.findings.kind)
    for old, new in zip(stored["stages"], run.summary["stages"], strict=True):
        assert old["counts"] == new["counts"]
        assert old["requests_per_s"] == pytest.approx(new["requests_per_s"])
        assert old["latency_ms"]["p99"] == pytest.approx(new["latency_ms"]["p99"])
        assert set(old) <= set(new)
    assert perfkit.Scenario.from_file(folder / "scenario.yaml").load.batch_size == (1, 2)


def test_a_killed_runs_journals_open():
    run = perfkit.load_run(STORED / "killed_run")
    assert run.verdict == "interrupted" and run.summary["stages"][0]["counts"]["ok"] == 52
