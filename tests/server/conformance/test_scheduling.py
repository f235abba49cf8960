import time

import numpy as np
import pytest

from testbed.server_clients import floats, metric, refusal, wait_for
from testbed.server_models import held


def info(future):
    """The execution's number, rows and requests, and the request's place in it."""
    return future.result().as_numpy("info")[0, :4].tolist()


def batches(futures):
    """The requests' positions, grouped by execution, in the order that they ran."""
    order = sorted((info(each)[0], info(each)[3], n) for n, each in enumerate(futures))
    executions = dict.fromkeys(execution for execution, _, _ in order)
    return [[n for each, _, n in order if each == execution] for execution in executions]


def counts(server, model):
    stats = server.statistics(model)
    flat = {name: stats[name] for name in ("inference_count", "execution_count")}
    flat |= {name: each["count"] for name, each in stats["inference_stats"].items()}
    return flat | {
        each["batch_size"]: each["compute_infer"]["count"] for each in stats["batch_stats"]
    }


def expect_counts(server, model, before, expected):
    """Triton may count a request just after it has answered it."""

    def change():
        now = counts(server, model)
        return {k: now[k] - before.get(k, 0) for k in now if now[k] != before.get(k, 0)}

    wait_for(
        lambda: (
            change().keys() >= expected.keys() and sum(change().values()) >= sum(expected.values())
        )
    )
    assert change() == expected


def successes(count):
    stages = ("success", "queue", "compute_input", "compute_infer", "compute_output")
    return dict.fromkeys(stages, count)


def test_waiting_requests_run_as_one_batch_and_are_counted_so(server, client):
    before = counts(server, "batcher")
    metric_before = metric(server, "nv_inference_count", model="batcher", version="1")
    with held(client, "batcher") as enqueue:
        futures = [enqueue({"x": floats(rows, 2, start=rows)}) for rows in (1, 2, 3)]
    assert batches(futures) == [[0, 1, 2]]
    for rows, future in enumerate(futures, 1):
        assert np.array_equal(future.result().as_numpy("y"), floats(rows, 2, start=rows))
    expected = {"inference_count": 14, "execution_count": 2, 8: 1, 6: 1}
    expect_counts(server, "batcher", before, expected | successes(4))
    assert metric(server, "nv_inference_count", model="batcher") == metric_before + 14


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([(1, 2), (1, 3), (1, 2)], [[0], [1], [2]]),
        ([(1, 2), (1, 2), (1, 3), (1, 3)], [[0, 1], [2, 3]]),
        ([(5, 2), (4, 2), (3, 2)], [[0], [1, 2]]),
    ],
)
def test_a_batch_is_a_prefix_of_equal_shapes_that_fits(grpc, shapes, expected):
    with held(grpc, "batcher") as enqueue:
        futures = [enqueue({"x": floats(*shape)}) for shape in shapes]
    assert batches(futures) == expected


def test_without_dynamic_batching_each_request_runs_alone(grpc):
    with held(grpc, "versioned") as enqueue:
        futures = [enqueue({"x": floats(1, 4)}) for _ in range(2)]
    assert batches(futures) == [[0], [1]]


def test_warm_up_runs_then_a_preferred_size_ends_the_delay(server, grpc):
    warm_up = {"inference_count": 6, "execution_count": 3, 2: 3}
    expect_counts(server, "patient", {}, warm_up | successes(6))
    first = grpc.start("patient", {"x": floats(1, 2)})
    wait_for(lambda: metric(server, "nv_inference_pending_request_count", model="patient"))
    second = grpc.start("patient", {"x": floats(3, 2)})
    assert [info(first), info(second)] == [[4, 4, 2, 0], [4, 4, 2, 1]]


def test_ragged_inputs_batch_but_optional_ones_must_match(grpc):
    with held(grpc, "ragged") as enqueue:
        futures = [enqueue({"x": floats(1, width)}) for width in (2, 5)]
        futures.append(enqueue({"x": floats(1, 3), "b": floats(1, 3)}))
    assert batches(futures) == [[0, 1], [2]]
    assert np.array_equal(futures[2].result().as_numpy("y"), 2 * floats(1, 3))


def test_priorities_go_first_and_each_level_has_its_own_limit(server, client):
    before = counts(server, "queued")
    with held(client, "queued") as enqueue:
        futures = [enqueue({"x": floats(1, 2)}, priority=p) for p in (3, 0, 99, 1)]
        assert refusal(client.infer, "queued", {"x": floats(1, 2)}, priority=2) == (
            "UNAVAILABLE",
            "[request id: <id_unknown>] Exceeds maximum queue size",
        )
    assert batches(futures) == [[3, 1, 2, 0]]
    expected = {"inference_count": 12, "execution_count": 2, 8: 1, 4: 1}
    expect_counts(server, "queued", before, expected | successes(5))


def test_a_request_times_out_in_the_queue(server, client):
    def rejected():
        return metric(server, "nv_inference_request_failure", model="queued", reason="REJECTED")

    before = rejected()
    with held(client, "queued"):
        refused = refusal(client.infer, "queued", {"x": floats(1, 2)}, timeout=1000)
    assert refused == ("UNAVAILABLE", "Request timeout expired")
    assert wait_for(lambda: rejected() - before) == 1


def test_a_request_whose_deadline_passes_in_the_queue_is_cancelled(server, grpc):
    def cancelled():
        return metric(server, "nv_inference_request_failure", model="queued", reason="CANCELED")

    before = cancelled()
    with held(grpc, "queued") as enqueue:
        future = enqueue({"x": floats(1, 2)}, client_timeout=1)
        assert refusal(future.result)[0] == "DEADLINE_EXCEEDED"
        # The client's timer can fire before the server's, which would run the request if let go.
        if server.kind == "reference":
            wait_for(lambda: cancelled() > before)
        else:
            time.sleep(0.5)  # Triton may count it only as it leaves the queue.
    assert wait_for(lambda: cancelled() - before) == 1


def test_failures_are_counted_only_once_a_model_has_the_request(server, grpc):
    x = floats(2, 4)
    before = counts(server, "two")
    refusal(grpc.infer, "two", {"x": x})
    refusal(grpc.infer, "two", {"x": x, "b": x}, parameters={"raise": True})
    expect_counts(server, "two", before, {"execution_count": 1, "fail": 1, 2: 1})


def step(client, model, sequence, value, start=False, end=False):
    x = np.array([[value]], np.float32)
    return client.start(
        model, {"x": x}, sequence_id=sequence, sequence_start=start, sequence_end=end
    )


def answer(future):
    return future.result().as_numpy("y")[0].tolist()


def test_a_direct_sequence_keeps_its_slot_and_gets_its_controls(client):
    # The model gives its sum, START, END, the correlation id and the position in the batch.
    assert answer(step(client, "direct", 11, 1, start=True)) == [1, 1, 0, 11, 0]
    assert answer(step(client, "direct", 12, 10, start=True)) == [10, 1, 0, 12, 1]
    waiting = step(client, "direct", 13, 100, start=True, end=True)
    assert answer(step(client, "direct", 12, 20)) == [30, 0, 0, 12, 1]
    assert not waiting.done()
    assert answer(step(client, "direct", 11, 2, end=True)) == [3, 0, 7, 11, 0]
    assert answer(waiting) == [100, 1, 7, 13, 0]
    assert answer(step(client, "direct", 12, 30, end=True)) == [60, 0, 7, 12, 1]


def test_the_oldest_strategy_keeps_each_sequence_in_order(client):
    assert answer(step(client, "oldest", 1, 1, start=True))[:2] == [1, 1]
    assert answer(step(client, "oldest", 2, 10, start=True))[:2] == [10, 1]
    waiting = step(client, "oldest", 3, 100, start=True, end=True)
    assert answer(step(client, "oldest", 1, 2))[:2] == [3, 0]
    assert not waiting.done()
    assert answer(step(client, "oldest", 2, 20, end=True))[:3] == [30, 0, 7]
    assert answer(waiting)[:4] == [100, 1, 7, 3]
    assert answer(step(client, "oldest", 1, 3, end=True))[0] == 6


def test_sequence_mistakes(client):
    x = {"x": floats(1, 1)}
    assert refusal(client.infer, "direct", x, sequence_id=5) == (
        "INVALID_ARGUMENT",
        "inference request for sequence 5 to model 'direct' must specify the START flag on the "
        "first request of the sequence",
    )
    assert refusal(client.infer, "direct", x)[1] == (
        "inference request to model 'direct' must specify a non-zero or non-empty correlation ID"
    )
    two_rows = {"x": floats(2, 1)}
    assert refusal(client.infer, "direct", two_rows, sequence_id=5, sequence_start=True)[1] == (
        "inference request to model 'direct' must specify batch-size 1 due to requirements of "
        "sequence batcher"
    )


def test_an_ensemble_runs_the_steps_that_its_outputs_need(server, client):
    x = floats(3, 4)
    before = {model: counts(server, model) for model in ("doubler", "two")}
    assert np.array_equal(client.infer("doubler", {"x": x}, ["copy"]).as_numpy("copy"), x)
    assert np.array_equal(client.infer("doubler", {"x": x}).as_numpy("sum"), 2 * x)
    for model, runs in (("doubler", 2), ("two", 1)):
        expected = {"inference_count": 3 * runs, "execution_count": runs, 3: runs}
        expect_counts(server, model, before[model], expected | successes(runs))


def test_an_ensemble_passes_on_labels_and_errors(client):
    output = client.api.InferRequestedOutput("sum", class_count=1)
    classes = client.infer("doubler", {"x": -floats(1, 4, start=1)}, [output]).as_numpy("sum")
    assert classes.tolist() == [[b"-2.000000:0:ant"]]
    failed = refusal(client.infer, "doubler", {"x": floats(1, 4)}, parameters={"fail": True})
    assert failed == ("INTERNAL", "in ensemble 'doubler', failed on request")
