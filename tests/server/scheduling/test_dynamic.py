"""The batcher is pure, so these tests give it the time."""

import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from perfkit_server.errors import ServerError
from perfkit_server.inference import InferRequest
from perfkit_server.pbtxt import empty_config
from perfkit_server.scheduling.dynamic import DynamicBatcher
from perfkit_server.scheduling.job import Job
from perfkit_server.tensors import Tensor

DELAY = "max_queue_delay_microseconds: 1"
DELAY_NS = 1000


def batcher(batching, merges=False):
    config = f"max_batch_size: 16 dynamic_batching {{ {batching} }}"
    return DynamicBatcher(text_format.Parse(config, empty_config()), 1, lambda: merges)


def add(to, rows, width=1, now_ns=0, **options):
    inputs = {"x": Tensor("x", "UINT8", (rows, width), b"")}
    job = Job(InferRequest("m", inputs, rows=rows, **options), now_ns)
    to.add(job, now_ns)
    return job


def drain(source, now_ns=0):
    batches = []
    while jobs := source.take(0, now_ns)[0]:
        batches.append([job.request.rows for job in jobs])
    return batches


def test_the_delay_runs_from_the_oldest_request():
    queue = batcher(DELAY)
    add(queue, 1, now_ns=100)
    add(queue, 2, now_ns=900)
    assert queue.take(0, 1099) == ([], 1100)
    assert drain(queue, 1100) == [[1, 2]]


@pytest.mark.parametrize(
    ("rows", "at_once", "after_delay"),
    [
        ([1, 3, 1], [[1, 3]], [[1]]),  # The longest prefix with a preferred total.
        ([1, 3, 2, 1], [[1, 3, 2]], [[1]]),
        ([3, 5], [[3]], [[5]]),  # The total would jump past the largest.
        ([7], [[7]], []),
        ([2, 1], [], [[2, 1]]),
    ],
)
def test_preferred_sizes(rows, at_once, after_delay):
    queue = batcher(
        f"{DELAY} preferred_batch_size: [4, 6] priority_levels: 1 default_priority_level: 1"
    )
    for each in rows:
        add(queue, each)
    assert drain(queue) == at_once
    assert drain(queue, DELAY_NS) == after_delay


def test_after_the_delay_preferred_sizes_are_no_cap():
    queue = batcher(f"{DELAY} preferred_batch_size: 4 default_queue_policy {{ max_queue_size: 9 }}")
    for each in (4, 4, 5, 4):
        add(queue, each)
    assert drain(queue, DELAY_NS) == [[4, 4, 5], [4]]


def test_a_batch_formed_ahead_takes_more_until_it_starts():
    queue = batcher("")
    for each in (9, 4, 5, 6, 7):
        add(queue, each)
    assert drain(queue) == [[9, 4], [5, 6], [7]]


@pytest.mark.parametrize(
    ("width", "faulty", "now_ns", "expected"),
    [
        (1, False, DELAY_NS + 1, [[6, 8]]),
        (2, False, DELAY_NS + 1, [[6], [8]]),
        (2, True, DELAY_NS + 1, [[6, 8]]),
        (2, True, DELAY_NS - 1, [[6], [8]]),
    ],
)
def test_an_instance_merges_the_next_batch_once_that_is_older_than_the_delay(
    width, faulty, now_ns, expected
):
    queue = batcher(f"{DELAY} preferred_batch_size: 4", merges=faulty)
    add(queue, 6)
    add(queue, 8, width)
    assert drain(queue, now_ns) == expected


def test_even_the_fault_leaves_a_batch_that_another_shape_closed():
    queue = batcher(f"{DELAY} preferred_batch_size: 4", merges=True)
    add(queue, 2)
    add(queue, 8, width=2)
    assert drain(queue, DELAY_NS + 1) == [[2], [8]]


@pytest.mark.parametrize(
    ("policy", "asked_us", "expected_us"),
    [
        ("default_timeout_microseconds: 50 allow_timeout_override: true", 20, 20),
        ("default_timeout_microseconds: 50 allow_timeout_override: true", 90, 50),
        ("default_timeout_microseconds: 50", 20, 50),
        ("allow_timeout_override: true", 20, 0),
    ],
)
def test_a_request_can_only_shorten_a_timeout(policy, asked_us, expected_us):
    job = add(batcher(f"default_queue_policy {{ {policy} }}"), 1, timeout_us=asked_us)
    assert job.timeout_ns == expected_us * 1000


def test_a_level_has_its_own_policy():
    queue = batcher("""
        priority_levels: 2 default_priority_level: 2
        default_queue_policy { timeout_action: DELAY default_timeout_microseconds: 1 }
        priority_queue_policy { key: 1 value { max_queue_size: 1 default_timeout_microseconds: 1 } }
    """)
    late, _, urgent = add(queue, 1), add(queue, 2), add(queue, 3, priority=1)
    with pytest.raises(ServerError, match="Exceeds maximum queue size"):
        add(queue, 4, priority=1)
    assert queue.expire(urgent) and not queue.expire(late)
    add(queue, 5, priority=1)
    assert drain(queue) == [[5, 2, 1]]
    assert not queue.expire(late) and queue.waiting == 0


ACTIONS = st.lists(
    st.tuples(st.sampled_from("aaatr"), st.integers(1, 16), st.integers(1, 2), st.integers(0, 700))
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(["", DELAY, f"{DELAY} preferred_batch_size: [2, 4]"]), ACTIONS)
def test_every_request_runs_once_in_order_in_a_legal_batch(batching, actions):
    queue, now_ns, added, batches = batcher(batching), 0, [], []
    for action, rows, width, step_ns in actions:
        now_ns += step_ns
        if action == "a":
            added.append(add(queue, rows, width, now_ns))
        elif action == "t":
            batches.append(queue.take(0, now_ns)[0])
        elif added and queue.remove(added[rows % len(added)]):
            del added[rows % len(added)]
    while queue.waiting:
        batches.append(queue.take(0, now_ns + DELAY_NS)[0])
        assert batches[-1]
    assert [job for batch in batches for job in batch] == added
    for batch in batches:
        assert sum(job.request.rows for job in batch) <= 16
        assert len({job.request.inputs["x"].shape[1] for job in batch}) <= 1
