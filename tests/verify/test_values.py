"""The value rule and its bulk shortcut, on simulated networks with simulated rounding."""

import itertools
from collections import Counter

import numpy as np
import pytest

from perfkit.scenario.checks import Checks
from perfkit.tensors import DTYPES, InferResponse, Tensor
from perfkit.verify.baseline import Answer, take_baseline
from perfkit.verify.screen import Screen
from perfkit.wire.calls import ID_FORMAT, Reply
from perfkit.wire.codec import decoder
from perfkit.wire.grpc_codec import response_bytes
from perfkit.wire.options import WireOptions
from testbed.pools import model, pool

WEIGHTS = np.random.default_rng(0).standard_normal((32, 600)) / 4


def softmax(logits):
    scores = np.exp(logits - logits.max(1, keepdims=True))
    return scores / scores.sum(1, keepdims=True)


def boxes(logits):
    corners = np.abs(WEIGHTS[:20, :4]) * 500
    return corners[np.argsort(logits[:, :20])[:, :6]] + 20 * logits[:, None, 20:24]


# Each takes the logits, to which a batch's rounding has been applied.
HEADS = {
    "logits": lambda logits: logits[:, :100],
    "long": lambda logits: logits,
    "alike": lambda logits: 30 + logits[:, :64],
    "softmax": lambda logits: softmax(4 * logits[:, :100]),
    "saturated": lambda logits: softmax(20 * logits[:, :10]),
    "two_classes": lambda logits: softmax(3 * logits[:, :2]),
    "score_near_zero": lambda logits: logits[:, :1] - WEIGHTS[:, 0].sum() / 2,
    "mostly_zero": lambda logits: np.maximum(logits[:, :2] - WEIGHTS[:, :2].sum(0) / 2 - 0.3, 0),
    "float_labels": lambda logits: np.argsort(logits[:, :30])[:, :5].astype(float),
    "boxes": boxes,
    "cut_off_scores": lambda logits: -np.sort(-np.where(logits > 1.2, logits / 4, 0))[:, :200],
    "token_logits": lambda logits: logits[:, :60].reshape(-1, 12, 5),
    "fixed_boxes": lambda logits: 400 + 100 * logits[:, :80].reshape(-1, 20, 4),
}


class Served:
    def __init__(self, head, datatype="FP32", checks=None):
        self.head, self.datatype = head, datatype
        self.random, self.numbers = np.random.default_rng(1), itertools.count()
        spec = model({"x": ("FP32", (-1, 32))}, {"y": (datatype, None)}, max_batch_size=8)
        self.pool = pool(spec, {"inputs": {"x": [4, 32]}})
        decode = decoder(WireOptions(grpc=True))
        self.baseline = take_baseline(self.pool, self.alone, decode, checks or Checks(), 10**12)

    def answer(self, payload_id, rounding=None):
        x = self.pool.payloads[payload_id].request.inputs[0].to_array()
        logits = x @ WEIGHTS
        if rounding:
            step = {"FP16": 2**-10, "BF16": 2**-7}[rounding]
            logits = logits * (1 + step * self.random.uniform(-1, 1, logits.shape))
        return self.head(logits).astype(DTYPES[self.datatype])

    def reply(self, y, number):
        response = InferResponse((ID_FORMAT % number).decode(), (Tensor.of("y", self.datatype, y),))
        return Reply(response_bytes(response))

    def alone(self, payload_id):
        number = next(self.numbers)
        return [Answer(payload_id, number, 1, self.reply(self.answer(payload_id), number))]

    def judge(self, payload_id, y):
        return self.baseline.verifier.check(self.pool.payloads[payload_id], self.reply(y, 5), 5)

    def cleared(self, cases, numbers=None):
        replies = [self.reply(y, 5).body for _, y in cases]
        columns = [("payload", "i4"), ("number", "i8"), ("body_bytes", "i4"), ("detail", "i4")]
        numbers = numbers or [5] * len(cases)
        rows = np.array(
            [(p, n, len(b), -1) for (p, _), n, b in zip(cases, numbers, replies, strict=True)],
            columns,
        )
        offsets = np.cumsum(rows["body_bytes"]) - rows["body_bytes"]
        screen = Screen(self.baseline, list(self.pool.payloads))
        return screen.clear(rows, np.frombuffer(b"".join(replies), np.uint8), offsets).cleared


@pytest.mark.parametrize(
    ("rounding", "datatype"), [("FP16", "FP32"), ("FP16", "FP16"), ("BF16", "BF16")]
)
@pytest.mark.parametrize("head", HEADS)
def test_rounding_is_never_an_error(head, rounding, datatype):
    served = Served(HEADS[head], datatype)
    problems = [
        served.judge(each, served.answer(each, rounding)) for each in [*served.pool.payloads] * 8
    ]
    assert [each for each in problems if each and each.is_error] == []


@pytest.mark.parametrize("rounding", [None, "FP16"])
@pytest.mark.parametrize("head", ["logits", "long", "alike", "token_logits", "fixed_boxes"])
def test_every_swap_of_vectors_is_traced_to_its_owner(head, rounding):
    served = Served(HEADS[head])
    for ours, theirs in itertools.permutations(range(8), 2):
        y = served.answer(ours, rounding)
        y[1] = served.answer(theirs, rounding)[3]
        problem = served.judge(ours, y)
        assert (problem.kind, problem.row, problem.owner) == ("crosstalk", 1, (theirs, 3))


def test_most_swaps_of_a_single_score_are_caught():
    served = Served(HEADS["score_near_zero"])
    found = Counter(
        served.judge(a, served.answer(b)).kind for a, b in itertools.permutations(range(16), 2)
    )
    assert found["crosstalk"] > 0.95 * found.total()


@pytest.mark.parametrize("value", [np.nan, np.inf, 50])
def test_one_ruined_element_of_a_long_row_is_wrong(value):
    served = Served(HEADS["long"])
    y = served.answer(0)
    y[2, 300] = value
    problem = served.judge(0, y)
    assert (problem.kind, problem.row) == ("wrong-values", 2)


def test_the_stated_smallest_error_is_where_drift_ends():
    served = Served(HEADS["logits"])
    smallest = served.baseline.coverage[0].smallest_error

    def kinds(share):
        return Counter(
            served.judge(p, served.answer(p) * (1 + share)).kind for p in served.pool.payloads
        )

    assert set(kinds(smallest / 2)) == {"value-drift"}
    assert set(kinds(smallest * 1.5)) == {"wrong-values"}


@pytest.mark.parametrize(
    ("datatype", "head", "is_traced"),
    [
        ("INT64", lambda logits: np.argsort(logits[:, :600])[:, :1], False),
        ("INT64", lambda logits: (logits[:, :64] * 100).round(), True),
        ("INT64", lambda logits: (logits[:, :1] * 1e12) % 2**31, True),
        (
            "BYTES",
            lambda logits: np.array([[b"class %d" % row.argmax()] for row in logits], object),
            False,
        ),
        (
            "BYTES",
            lambda logits: np.array([[row[:8].tobytes().hex()] for row in logits], object),
            True,
        ),
    ],
    ids=["label", "many integers", "hash", "short text", "long text"],
)
def test_a_swapped_discrete_answer_is_an_error_only_if_no_flip_explains_it(
    datatype, head, is_traced
):
    served = Served(head, datatype)
    problems = [served.judge(each, served.answer(each + 1)) for each in range(15)]
    assert {each.kind for each in problems if each} == {"crosstalk" if is_traced else "value-drift"}


@pytest.mark.parametrize(
    "checks", [Checks(), Checks(rtol=0.01, atol=0.001)], ids=["rule", "tolerance"]
)
@pytest.mark.parametrize(
    "head", ["logits", "long", "alike", "softmax", "two_classes", "score_near_zero"]
)
def test_the_bulk_comparison_clears_noise_and_nothing_that_the_full_check_would_fail(head, checks):
    served, random = Served(HEADS[head], checks=checks), np.random.default_rng(2)
    noisy = [(each, served.answer(each, "FP16")) for each in served.pool.payloads]
    assert served.cleared(noisy).mean() > 0.6
    assert not served.cleared(noisy, numbers=[6] * len(noisy)).any()  # Another's id.
    spoilt = []
    for payload_id, y in noisy * 12:
        y, other = y.copy(), served.answer(random.integers(16))[random.integers(4)]
        y[0] += random.choice([0.01, 0.1, 0.3, 0.6, 1, np.nan]) * (other - y[0])
        spoilt.append((payload_id, y))
    is_error = np.array([bool((p := served.judge(*case)) and p.is_error) for case in spoilt])
    assert is_error.any() and not (is_error & served.cleared(spoilt)).any()


def test_two_spellings_of_one_input_are_no_crosstalk():
    twins = {}

    def head(logits):  # The second payload gets the first one's answers, but for rounding.
        key = logits.tobytes()
        if key not in twins:
            twins[key] = next(iter(twins.values())) * (1 + 1e-4) if len(twins) == 1 else logits
        return twins[key][:, :100]

    served = Served(head)
    assert served.judge(0, served.answer(1)).kind == "value-drift"
    assert served.judge(0, served.answer(2)).kind == "crosstalk"


def test_padding_that_happens_to_equal_a_longer_answer_is_no_crosstalk():
    lengths = {}

    def head(logits):
        place = lengths.setdefault(logits.tobytes(), len(lengths))
        tags = (logits[:, : 64 if place else 16] > 0).astype(int)
        tags[0] *= place > 1
        return tags

    served = Served(head, "INT32")
    assert served.judge(0, np.pad(served.answer(0), ((0, 0), (0, 48)))).kind == "value-drift"


def test_labels_that_collapse_into_one_new_answer_are_wrong_whatever_their_lengths():
    served = Served(
        lambda logits: np.where(logits[:, :1] > logits[:, :1].mean(), "yes", "no"), "BYTES"
    )
    assert served.baseline.findings == []
    kinds = [
        served.judge(each, np.full((4, 1), "ERROR", object)).kind for each in served.pool.payloads
    ]
    assert kinds == ["value-drift"] * 7 + ["wrong-values"] * 9
