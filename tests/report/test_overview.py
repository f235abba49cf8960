from perfkit.analysis.summarize import summarize
from perfkit.report.overview import capacity_sentence, tiles, tiles_caption
from perfkit.store.facts import CapacityFacts
from perfkit.store.schema import Outcome
from testbed.runs import Stage, write_run


def test_the_quickest_stage_leads_but_does_not_hide_anothers_failures(tmp_path):
    stages = [Stage(concurrency=1, failing={Outcome.ERROR: 0.1}), Stage(concurrency=8)]
    summary = summarize(write_run(tmp_path, stages))
    throughput, *_, failed = tiles(summary)
    assert throughput.value == f"{summary.stages[1].requests_per_s:.0f}"
    assert "concurrency 8" in tiles_caption(summary)
    assert (
        failed.detail.startswith(f"{summary.stages[0].counts.error} of ") and failed.tone == "bad"
    )


def test_a_search_leads_with_the_rate_that_passed_not_the_highest(rendered):
    assert tiles_caption(rendered("capacity")[1]).startswith("At rate 300/s")


def test_a_batch_sweep_leads_with_inferences(rendered):
    assert tiles(rendered("batch")[1])[0].unit == "inferences/s"


def test_a_run_with_no_correct_answer_has_no_speed(rendered):
    assert [tile.value for tile in tiles(rendered("all-refused")[1])] == ["-", "-", "-", "100%"]


def test_an_open_bracket_is_not_given_as_a_capacity():
    assert "at least 40.0" in capacity_sentence(CapacityFacts(highest_pass=40))
    assert capacity_sentence(CapacityFacts(lowest_fail=5)).startswith("No rate met")
    assert "unknown" in capacity_sentence(CapacityFacts())
