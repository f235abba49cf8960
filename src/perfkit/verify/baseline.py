"""Learns each payload's answer by sending it alone, and which outputs can be checked by it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from perfkit.findings import Finding
from perfkit.scenario.checks import Checks
from perfkit.store.facts import OutputCoverage
from perfkit.tensors import Tensor
from perfkit.verify import coverage
from perfkit.verify.discrete import nature_of
from perfkit.verify.problems import CROSSTALK, VALUE_DRIFT, Problem
from perfkit.verify.rows import Row, flattened, outputs_of, rows_of
from perfkit.verify.structure import id_problem
from perfkit.verify.values import RightAnswer, ValueCheck
from perfkit.verify.verifier import OutputKey, Verifier, output_key
from perfkit.wire.calls import Failure, Reply
from perfkit.wire.codec import Decoder
from perfkit.workload.payloads import Payload
from perfkit.workload.pool import Pool

_MOST_SPOILT_SHARE = 0.15
_ORACLE_FLIP_SHARE = 0.25  # Noise flips a few labels; more than this is another model.
# Which of two payloads goes first in each trial. Irregular, so that no rotation can mimic it.
_HISTORY_TRIALS = (0, 1, 1, 0, 1, 0, 0, 0, 1, 1, 0, 1, 1, 1, 0, 0)


@dataclass(frozen=True)
class Answer:
    payload_id: int
    number: int
    latency_ns: int
    result: Reply | Failure


SendAlone = Callable[[int], list[Answer]]  # A payload's id in; an answer for each step out.
Oracle = Callable[[Payload], Mapping[str, Tensor]]


@dataclass(frozen=True)
class Baseline:
    pool: Pool  # Less the payloads that there was no time for.
    verifier: Verifier
    answers: dict[int, Answer]  # For each payload, the reply that others are compared with.
    coverage: list[OutputCoverage]
    findings: list[Finding]
    # Outputs whose answer depends on the request before, which is an error in itself.
    remembering: set[OutputKey] = field(default_factory=set)

    def check(self, payload: Payload, answer: Answer) -> Problem | None:
        """For an answer from the baseline itself, where one odd value proves nothing."""
        assert isinstance(answer.result, Reply)
        problem = self.verifier.check(payload, answer.result, answer.number)
        if problem is None or problem.variant not in ("baseline", "not-finite"):
            return problem
        check = self.verifier.value_checks[output_key(payload, problem.output)]
        is_given = check.answers[payload.id].source != "baseline"
        if (
            is_given
            or check.has_own_limits
            or output_key(payload, problem.output) in self.remembering
        ):
            return problem
        return replace(problem, kind=VALUE_DRIFT, variant="retaken")


def take_baseline(
    pool: Pool,
    send_alone: SendAlone,
    decode: Decoder,
    checks: Checks,
    budget_ns: int,
    oracle: Oracle | None = None,
) -> Baseline:
    taker = _Taker(pool, send_alone, decode)
    taker.send_everything_twice(budget_ns)
    value_checks, covered, findings, remembering = {}, [], [], set()
    for key in taker.output_keys():
        settings = checks.for_output(key[2])
        if not settings.values:
            covered.append(coverage.switched_off(key))
            continue
        check = taker.value_check(key, checks, oracle)
        unsteady = [] if check.has_own_limits else taker.unsteady_payloads(key, check)
        if unsteady and taker.retake(key, check, unsteady):
            check = taker.value_check(key, checks, oracle)
        elif unsteady and taker.remembers_previous_request(key, check, unsteady):
            remembering.add(key)
            findings.append(coverage.remembers(key))
        elif unsteady:
            findings.append(coverage.random_finding(key, len(unsteady), len(check.answers)))
            covered.append(coverage.random_output(key))
            continue
        value_checks[key] = check
        covered.append(coverage.of_check(key, check))
        findings += coverage.constant_findings(key, check)
    if 0 < (answered := len(taker.last_replies())) < len(taker.pool.payloads):
        findings.append(
            coverage.no_baseline(len(taker.pool.payloads) - answered, len(taker.pool.payloads))
        )
    verifier = Verifier(decode, value_checks, taker.echoes_id)
    return Baseline(taker.pool, verifier, taker.last_replies(), covered, findings, remembering)


class _Taker:
    def __init__(self, pool: Pool, send_alone: SendAlone, decode: Decoder) -> None:
        self.pool = pool
        self._send_alone = send_alone
        self._reader = Verifier(decode)
        self._first_id_of: dict[int, int] = {}
        self._replies: dict[int, Answer] = {}
        self._outputs: dict[int, list[dict[str, Tensor]]] = defaultdict(list)  # Well-formed only.
        self._oracle_answers: dict[int, Mapping[str, Tensor]] = {}
        self._ids_echoed: list[bool] = []

    @property
    def echoes_id(self) -> bool:
        return bool(self._ids_echoed) and all(self._ids_echoed)

    def last_replies(self) -> dict[int, Answer]:
        return self._replies

    def send_everything_twice(self, budget_ns: int) -> None:
        sent: list[int] = []
        spent_ns, rows = 0, 0
        for first_ids in self.pool.rounds():
            if 2 * spent_ns > budget_ns and rows > 1:
                break
            for first_id in first_ids:
                latency_ns = sum(answer.latency_ns for answer in self._send(first_id))
                spent_ns += latency_ns if sent else 0  # The very first may be a cold start.
                rows += self.pool.payloads[first_id].batch_size
                sent.append(first_id)
        self.pool = self.pool.keeping(set(sent))
        # Backwards, so that each follows another payload than before.
        for first_id in reversed(sent):
            self._send(first_id)
        # A burst of refusals can take both of a payload's turns.
        for first_id in sent * 2 if self._replies else ():
            last_step = self.pool.chain(first_id)[-1].id
            if last_step not in self._replies or len(self._outputs.get(last_step, ())) == 1:
                self._send(first_id)

    def output_keys(self) -> list[OutputKey]:
        keys = (
            output_key(self.pool.payloads[payload_id], name)
            for payload_id, answers in self._outputs.items()
            for name in answers[-1]
        )
        return list(dict.fromkeys(keys))

    def value_check(self, key: OutputKey, checks: Checks, oracle: Oracle | None) -> ValueCheck:
        answers = {}
        for payload, tensors in self._answers_for(key):
            if oracle and payload.id not in self._oracle_answers:
                self._oracle_answers[payload.id] = oracle(payload)
            answers[payload.id] = self._right_answer(payload, tensors[-1])
        by_oracle = [each for each, answer in answers.items() if answer.source == "oracle"]
        differing = sum(
            not row.equals(right)
            for each in by_oracle
            for row, right in zip(self._rows(each, key)[-1], answers[each].rows, strict=False)
        )
        rows = [row for answer in answers.values() for row in answer.rows]
        nature = nature_of(key[2], rows, self.pool.payloads[next(iter(answers))])
        if differing > _ORACLE_FLIP_SHARE * len(rows):
            answers |= {each: replace(answers[each], is_strict=True) for each in by_oracle}
        return ValueCheck(key[2], answers, checks.for_output(key[2]), nature)

    def unsteady_payloads(self, key: OutputKey, check: ValueCheck) -> list[int]:
        """Those whose answers alone disagree, and that have no given answer to go by."""
        return [
            payload_id
            for payload_id, right in check.answers.items()
            if right.source == "baseline"
            and not all(check.agree(rows, right.rows) for rows in self._rows(payload_id, key)[-2:])
        ]

    def retake(self, key: OutputKey, check: ValueCheck, unsteady: list[int]) -> bool:
        """Whether a few answers were merely spoilt, as by other traffic, and are now mended."""
        if len(unsteady) > max(1, _MOST_SPOILT_SHARE * len(check.answers)):
            return False
        for payload_id in unsteady:
            before = self._rows(payload_id, key)
            for _ in range(2):
                self._send(self._first_id_of[payload_id])
            *_, third, fourth = self._rows(payload_id, key)
            if not (check.agree(third, fourth) and any(check.agree(r, fourth) for r in before)):
                return False
        return True

    def remembers_previous_request(
        self, key: OutputKey, check: ValueCheck, unsteady: list[int]
    ) -> bool:
        """Tells left-over state from randomness: with state, the same history repeats exactly."""
        subject = self.pool.payloads[unsteady[len(unsteady) // 2]]
        # Its own neighbours are the two whose company is already known to matter.
        order = [each for each in check.answers if not self.pool.payloads[each].in_sequence]
        if subject.in_sequence or len(order) < 2:
            return False
        place = order.index(subject.id)
        leaders = (order[place - 1] if place else subject.id, order[min(place + 1, len(order) - 1)])
        after: dict[int, list[Row]] = {}
        for which in _HISTORY_TRIALS:
            self._send(leaders[which], keep=False)
            answered_before = len(self._outputs[subject.id])
            self._send(subject.id)
            rows = self._rows(subject.id, key)[-1]
            is_new = len(self._outputs[subject.id]) > answered_before
            if not is_new or not check.agree(rows, after.setdefault(which, rows)):
                return False
        return not check.agree(after[0], after[1])

    def _send(self, first_id: int, keep: bool = True) -> list[Answer]:
        answers = self._send_alone(first_id)
        for answer in answers if keep else ():
            if isinstance(answer.result, Failure):
                break  # The later steps of a sequence are no longer what they should be.
            self._first_id_of[answer.payload_id] = first_id
            self._keep(answer, answer.result)
        return answers

    def _keep(self, answer: Answer, reply: Reply) -> None:
        payload = self.pool.payloads[answer.payload_id]
        responses, problem = self._reader.read(payload, reply)
        id_fault = id_problem(responses, answer.number, echoes_id=True)
        is_sound = not problem and not (id_fault and id_fault.kind == CROSSTALK)
        if is_sound:
            self._ids_echoed.append(bool(responses) and not id_fault)
            self._outputs[payload.id].append(outputs_of(payload, responses))
        if is_sound or payload.id not in self._outputs:
            self._replies[payload.id] = answer

    def _answers_for(self, key: OutputKey) -> Iterable[tuple[Payload, list[Tensor]]]:
        for payload_id, answers in self._outputs.items():
            payload = self.pool.payloads[payload_id]
            if output_key(payload, key[2]) == key and key[2] in answers[-1]:
                yield payload, [each[key[2]] for each in answers if key[2] in each]

    def _rows(self, payload_id: int, key: OutputKey) -> list[list[Row]]:
        payload, answers = self.pool.payloads[payload_id], self._outputs[payload_id]
        return [rows_of(payload, each[key[2]]) for each in answers if key[2] in each]

    def _right_answer(self, payload: Payload, answered: Tensor) -> RightAnswer:
        if given := payload.expected.get(answered.name):
            if given.shape == ():  # A constant stands for every element.
                given = replace(answered, data=given.data * math.prod(answered.shape))
            given = flattened([given]) if payload.model.decoupled else given
            return RightAnswer(rows_of(payload, given), "expected", is_strict=True)
        if given := self._oracle_answers.get(payload.id, {}).get(answered.name):
            with np.errstate(over="ignore"):
                given = Tensor.of(given.name, answered.datatype, given.to_array())
            if math.prod(given.shape) == math.prod(answered.shape):  # The config may reshape it.
                given = replace(given, shape=answered.shape)
            return RightAnswer(rows_of(payload, given), "oracle")
        return RightAnswer(rows_of(payload, answered))
