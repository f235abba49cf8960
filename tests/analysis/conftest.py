import itertools
import json

import pytest

from perfkit.analysis.summarize import summarize
from perfkit.analysis.summary import Summary
from testbed.runs import write_run


@pytest.fixture
def summary_of(tmp_path):
    """Writes a run of these stages, and summarizes it. Every summary must survive strict JSON."""
    numbers = itertools.count()

    def summary_of(*stages, **options):
        summary = summarize(write_run(tmp_path / str(next(numbers)), stages, **options))
        text = json.dumps(summary.model_dump(), allow_nan=False)
        assert Summary.model_validate_json(text) == summary
        return summary

    return summary_of
