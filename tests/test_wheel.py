import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.extras
def test_the_wheel_holds_everything_and_runs_the_main_job_anywhere(tmp_path):
    site, elsewhere = tmp_path / "site", tmp_path / "a folder é"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, ROOT], check=True)
    for source, installed in (
        ("src/perfkit", "perfkit"),
        ("reference_server/perfkit_server", "perfkit_server"),
        ("scenarios", "perfkit/shipped_scenarios"),
    ):
        files = (p for p in (ROOT / source).rglob("*") if p.is_file() and p.suffix != ".pyc")
        names = [path.relative_to(ROOT / source) for path in files]
        assert [name for name in names if not (site / installed / name).exists()] == []
    elsewhere.mkdir()
    options = {"cwd": elsewhere, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    where = "import perfkit.scenario.shipped as s; print(s.shipped_scenarios()['mixed_shapes'])"
    assert str(site) in subprocess.check_output([sys.executable, "-c", where], **options)
    run = [site / "bin/perfkit", "run", "mixed_shapes", "--duration", "1s"]
    assert "PASS" in subprocess.check_output(run, **options)
    assert list(elsewhere.glob("reports/*/report.html"))
