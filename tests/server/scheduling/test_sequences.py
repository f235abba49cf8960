import numpy as np
import pytest
from google.protobuf import text_format

from perfkit_server.backends.base import ModelSource
from perfkit_server.errors import ServerError
from perfkit_server.inference import InferRequest, InferResponse
from perfkit_server.pbtxt import empty_config
from perfkit_server.scheduling.job import Job
from perfkit_server.scheduling.sequences import SequenceBatcher
from perfkit_server.tensors import Tensor

IDLE_NS = 5000
READY = """control_input {
    name: "READY" control { kind: CONTROL_SEQUENCE_READY int32_false_true: [0, 1] } }"""


@pytest.fixture
def batcher(tmp_path):
    def make(settings="", slots=2, instances=1):
        text = f"""name: "m" max_batch_size: {slots}
            sequence_batching {{ max_sequence_idle_microseconds: 5 {settings} }}"""
        config = text_format.Parse(text, empty_config())
        return SequenceBatcher(ModelSource(config, tmp_path, 1, None), instances)

    return make


def add(to, sequence, now_ns=0, start=True, end=False):
    inputs = {"x": Tensor.from_numpy("x", np.ones((1, 1), np.int8))}
    request = InferRequest(
        "m", inputs, sequence_id=sequence, sequence_start=start, sequence_end=end
    )
    to.add(Job(request, now_ns), now_ns)


def run(source, instance=0, now_ns=0, outputs=()):
    jobs, _ = source.take(instance, now_ns)
    source.executed(jobs, [InferResponse(list(outputs)) for _ in jobs], now_ns)
    return [job.request for job in jobs]


def ids(requests):
    return [request.sequence_id for request in requests]


def test_sequences_spread_over_instances_and_stay(batcher):
    queue = batcher(instances=2)
    for sequence in ("a", "b", "c"):
        add(queue, sequence)
    assert (ids(run(queue, 0)), ids(run(queue, 1))) == (["a", "c"], ["b"])
    add(queue, "b", start=False)
    add(queue, "b", start=False)
    assert [ids(run(queue, each)) for each in (0, 1, 1)] == [[], ["b"], ["b"]]


def test_an_empty_slot_is_padded_with_a_request_that_is_not_ready(batcher):
    queue = batcher(READY)
    add(queue, 1)
    add(queue, 2)
    run(queue)
    add(queue, 2, start=False)
    seen = [[r.inputs[name].to_numpy().item() for name in ("x", "READY")] for r in run(queue)]
    assert seen == [[0, 0], [1, 1]]


def test_an_idle_sequence_gives_its_slot_to_the_backlog(batcher):
    queue = batcher(slots=1)
    add(queue, 1)
    run(queue, now_ns=100)
    add(queue, 2, now_ns=200)
    assert queue.take(0, 300) == ([], 100 + IDLE_NS)
    assert ids(run(queue, now_ns=100 + IDLE_NS)) == [2]
    with pytest.raises(ServerError, match="must specify the START flag"):
        add(queue, 1, now_ns=100 + IDLE_NS, start=False)


def test_direct_waits_for_enough_slots_until_the_delay_ends(batcher):
    queue = batcher("direct { max_queue_delay_microseconds: 2 minimum_slot_utilization: 1 }")
    add(queue, 1)
    assert queue.take(0, 0) == ([], 2000)
    add(queue, 2)
    assert ids(run(queue)) == [1, 2]


def test_state_starts_from_its_file_and_again_at_each_start(batcher, tmp_path):
    (tmp_path / "m/initial_state").mkdir(parents=True)
    (tmp_path / "m/initial_state/seven").write_bytes(b"\7")
    queue = batcher("""state {
        input_name: "before" output_name: "after" data_type: TYPE_INT8 dims: [-1]
        initial_state { data_type: TYPE_INT8 dims: [1] data_file: "seven" } }""")
    after = Tensor.from_numpy("after", np.array([[8, 9]], np.int8))
    for start, expected in ((True, [[7]]), (False, [[8, 9]]), (True, [[7]])):
        add(queue, 1, start=start)
        (request,) = run(queue, outputs=[after])
        assert request.inputs["before"].to_numpy().tolist() == expected
        assert "after" in request.outputs


@pytest.mark.parametrize("sequence", ["text", 2**31])
def test_an_id_must_fit_its_control(batcher, sequence):
    control = "control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT32 }"
    with pytest.raises(ServerError, match="cannot hold the correlation ID"):
        add(batcher(f'control_input {{ name: "ID" {control} }}'), sequence)
