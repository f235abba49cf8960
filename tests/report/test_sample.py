import shutil
from pathlib import Path

import perfkit
from perfkit.report.files import write_reports
from perfkit.store.folder import RunFolder

SAMPLE = Path(__file__).parents[2] / "reports/sample"


def test_the_sample_run_opens_and_its_records_give_its_figures(tmp_path):
    stored = perfkit.load_run(SAMPLE).summary
    again = write_reports(RunFolder.open(shutil.copytree(SAMPLE, tmp_path / "sample")))
    assert again.verdict == stored["verdict"] == "fail"
    assert again.findings[0].kind == "batcher-merged-shapes"
    assert again.stages[0].counts.model_dump() == stored["stages"][0]["counts"]
    assert again.stages[0].latency_ms.p99 == stored["stages"][0]["latency_ms"]["p99"]
