import numpy as np
import pytest

from perfkit.store.facts import WorkerWatch
from perfkit.store.schema import Outcome
from testbed.runs import MS, Rows, S, Stage, finding, in_turn, kinds, schedule


def watched(*cores, **more):
    quiet = {"wall_ns": 6 * S, "loop_lag_p99_ns": MS, "loop_lag_max_ns": MS, "gc_pause_ns": 0}
    watches = [
        WorkerWatch(worker=n, cpu_ns=int(c * 6 * S), **quiet | more) for n, c in enumerate(cores)
    ]
    return {"workers": watches, "arrivals": "constant"}


def late(rate, send, wire_ms=2, cores=(0.1,), **columns):
    due = schedule(rate, 5.6)
    sent = send(due).astype(np.int64)
    rows = Rows.of(due, sent + wire_ms * MS, sent, **columns)
    return Stage(rate=rate, rows=rows, facts=watched(*cores))


def frozen(start_s, length_s):
    start, end = start_s * S, (start_s + length_s) * S
    return lambda due: np.where((due >= start) & (due < end), end, due)


def test_falling_ever_further_behind_is_invalid_and_recommends_processes(summary_of):
    summary = summary_of(late(5000, lambda due: due * 1.5, cores=[1]))
    assert (summary.verdict, summary.exit_code, kinds(summary)) == ("invalid", 3, ["client-bound"])
    assert "`--processes 3`" in summary.findings[0].fix


@pytest.mark.parametrize(("rate", "hiccup_s"), [(50, 0.05), (100, 0.15), (1000, 0.1), (5000, 0.2)])
def test_one_hiccup_of_the_scheduler_does_not_spoil_a_run(summary_of, rate, hiccup_s):
    summary = summary_of(late(rate, frozen(2, hiccup_s)))
    assert summary.verdict == "pass" and set(kinds(summary)) <= {"client-strained"}


def test_a_long_freeze_does(summary_of):
    summary = summary_of(late(100, frozen(2, 1)))
    assert kinds(summary) == ["client-bound"] and "under half of a core" in summary.findings[0].fix


def test_constant_lateness_matters_only_beside_a_short_latency(summary_of):
    def jitter(due):
        return due + np.random.default_rng(0).exponential(3 * MS, len(due))

    assert summary_of(late(1000, jitter)).verdict == "invalid"
    assert kinds(summary_of(late(1000, jitter, wire_ms=500))) == []


def test_lateness_now_and_then_spoils_a_run_only_if_perfkit_was_busy(summary_of):
    def time_slices(due):
        return due + (np.random.default_rng(0).random(len(due)) < 0.15) * 4 * MS

    assert kinds(summary_of(late(1000, time_slices))) == ["client-strained"]
    assert kinds(summary_of(late(1000, time_slices, cores=[0.7]))) == ["client-bound"]


def test_each_worker_is_judged_alone(summary_of):
    worker = np.arange(5600) % 4
    stage = late(1000, lambda due: due + (worker == 2) * 9 * MS, cores=[0.2] * 4, worker=worker)
    summary = summary_of(stage, workers=4)
    assert "its worker 2" in finding(summary, "client-bound").message
    assert [w.client_bound for w in summary.stages[0].by_worker.values()] == [0, 0, 1, 0]


def test_a_schedule_that_did_not_all_go_out(summary_of):
    stage = late(1000, lambda due: due)
    stage.rows = stage.rows.take(np.arange(5600) % 10 > 0)
    assert "only 90% of the schedule" in finding(summary_of(stage), "client-bound").message


def test_giving_up_during_the_warm_up(summary_of):
    due = schedule(100_000, 0.2)
    rows, facts = Rows.of(due, due * 26 + MS, due * 26), watched(1) | {"ended": "cut-short"}
    summary = summary_of(Stage(rate=100_000, rows=rows, facts=facts))
    assert (summary.verdict, kinds(summary)) == ("invalid", ["client-bound"])
    assert "`--workers`" in summary.findings[0].fix


def test_a_closed_loop_is_judged_by_cpu_and_by_waiting_for_the_checks(summary_of):
    assert kinds(summary_of(Stage(facts=watched(0.8)))) == []
    assert "`--processes 2`" in finding(summary_of(Stage(facts=watched(0.97))), "client-bound").fix
    paused = summary_of(Stage(facts=watched(0.3, backlog_wait_ns=2 * S)))
    assert "checks caught up" in finding(paused, "client-bound").message


def test_a_busy_worker_that_kept_its_schedule_only_warns(summary_of):
    summary = summary_of(late(1000, lambda due: due, cores=[0.95]))
    assert (summary.verdict, kinds(summary)) == ("pass", ["client-strained"])


def test_a_wrong_answer_fails_even_an_invalid_run(summary_of):
    summary = summary_of(Stage(failing={Outcome.WRONG: 0.01}, facts=watched(1)))
    assert (summary.verdict, summary.exit_code) == ("fail", 1) and "client-bound" in kinds(summary)


def test_littles_law(summary_of):
    rows = in_turn([10 * MS] * 560)
    rows.done -= 3 * MS
    assert (
        "account for 0.7 requests"
        in finding(summary_of(Stage(1, rows=rows)), "littles-law").message
    )

    def counted(mean):
        facts = watched(0.1, in_flight_mean=mean, in_flight_samples=500)
        return kinds(summary_of(Stage(rate=2000, facts=facts | {"arrivals": "poisson"})))

    assert counted(22) == [] and counted(40) == ["littles-law"]
