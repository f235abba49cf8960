"""After a failure, sends the same payload alone again: does it need concurrency, and was the
baseline itself sound?"""

from collections.abc import Callable
from dataclasses import dataclass

from perfkit.findings import Finding
from perfkit.runner.judging.intake import Accusation, Intake
from perfkit.runner.judging.refusals import HANG
from perfkit.units import NS_PER_S, counted
from perfkit.verify.baseline import Answer, Baseline
from perfkit.verify.ledger import Cause
from perfkit.verify.problems import VALUES_UNCHECKED, WRONG_VALUES
from perfkit.verify.rows import outputs_of, rows_of
from perfkit.verify.verifier import output_key
from perfkit.wire.calls import Reply

_MOST_TRIES = 200
_TRIES_BUDGET_NS = 2 * NS_PER_S
_RETAKE_BUDGET_NS = 20 * NS_PER_S
_BY_CHANCE = 0.05  # That every try alone passes, though the fault strikes lone requests as often.

SendAgain = Callable[[int, int], Answer | None]  # From a payload's id and a target.


@dataclass(frozen=True)
class StageTotals:
    answered: int
    was_concurrent: bool


def recheck(intake: Intake, baseline: Baseline, send_again: SendAgain, totals: StageTotals) -> None:
    """Words each cause's `alone_remark`, once."""
    subjects: list[tuple[Cause, int]] = [
        (cause, cause.cases[0].request.payload_id)
        for cause in intake.ledger.causes.values()
        if cause.cases[0].problem.is_error
    ]
    refusals = [each for each in intake.refusals.causes.values() if each.kind != HANG]
    subjects += [(cause, cause.examples[0][0].payload_id) for cause in refusals]
    for cause, payload_id in subjects:
        if cause.alone_remark or payload_id not in baseline.pool.payloads:
            continue
        share = min(cause.count / max(totals.answered, 1), 0.5)
        tries = spent_ns = 0
        while not cause.seen_alone and tries < _MOST_TRIES and (1 - share) ** tries > _BY_CHANCE:
            answer = send_again(payload_id, cause.target)
            tries, spent_ns = tries + 1, spent_ns + (answer.latency_ns if answer else 0)
            if spent_ns > _TRIES_BUDGET_NS:
                break
        is_telling = (1 - share) ** tries <= _BY_CHANCE
        cause.needs_concurrency, cause.alone_remark = _conclusion(cause, totals, tries, is_telling)


def _conclusion(
    cause: Cause, totals: StageTotals, tries: int, is_telling: bool
) -> tuple[bool | None, str]:
    if cause.seen_alone:
        return False, "It also happens to a request sent alone, so it does not need concurrency."
    passed = f"Sent alone {counted(tries, 'more time')}, the same payload did not fail in this way"
    if not totals.was_concurrent:
        return False, f"{passed}, but it had been alone in flight too: the fault comes and goes."
    if not is_telling:
        return None, f"{passed}, so it needs concurrency or is just rare."
    return True, f"{passed}, so it appears to need concurrency."


def acquit(
    intake: Intake, baseline: Baseline, send_again: SendAgain
) -> tuple[set[int], Finding | None]:
    """Withdraws wrong values if it is the baseline that was off.

    That is so only if no accused payload ever matched its baseline under load, and each now gets,
    alone and twice, an answer of its own that it also got under load. Replicas are left out:
    there, a steady other answer is the finding.
    """
    causes = [key for key in intake.ledger.causes if key[:2] == (WRONG_VALUES, "baseline")]
    accused = intake.accusations
    if len(causes) != 1 or causes[0][3] != intake.baseline_target:
        return set(), None
    if not accused or baseline.remembering or intake.was_confirmed[list(accused)].any():
        return set(), None
    cause = intake.ledger.causes[causes[0]]
    if cause.count != sum(each.count for each in accused.values()) or _are_alike(baseline, accused):
        return set(), None
    spent_ns, count = 0, cause.count
    for payload_id, accusation in [*accused.items(), *reversed(accused.items())]:
        answer = send_again(payload_id, accusation.target) if spent_ns < _RETAKE_BUDGET_NS else None
        if answer is None or not _agree(baseline, answer, accusation.reply):
            return set(), None
        spent_ns += answer.latency_ns
    del intake.ledger.causes[causes[0]]
    return set(accused), Finding(
        kind=VALUES_UNCHECKED,
        severity="warning",
        message=(
            f"The baseline of {counted(len(accused), 'payload')} of model {cause.model!r} did not "
            f"hold: {counted(count, 'answer')} under load differed from it, but sent alone "
            "afterwards those payloads got the new answers too. They were not counted as wrong, "
            "since there is no telling which answer is right."
        ),
        fix=(
            "Run again with no other traffic or model reload on the server. If the answers change "
            "again, the load alters the model's state; `expected` outputs or an `oracle` settle it."
        ),
        count=count,
        evidence={"model": cause.model, "payloads": sorted(accused)[:20]},
    )


def _are_alike(baseline: Baseline, accused: dict[int, Accusation]) -> bool:
    """A model that the load has killed repeats itself too, but gives every input one answer."""
    answers = {
        tuple(
            tensor.data
            for each in baseline.verifier.decode(accusation.reply)
            for tensor in each.outputs
        )
        for accusation in accused.values()
    }
    return len(answers) <= len(accused) // 2


def _agree(baseline: Baseline, answer: Answer, under_load: Reply) -> bool:
    if not isinstance(answer.result, Reply):
        return False
    payload, verifier = baseline.pool.payloads[answer.payload_id], baseline.verifier
    responses, problem = verifier.read(payload, answer.result)
    now, then = outputs_of(payload, responses), outputs_of(payload, verifier.decode(under_load))
    checks = [verifier.value_checks.get(output_key(payload, name)) for name in now if name in then]
    if problem or any(check and check.has_own_limits for check in checks):
        return False
    return all(
        check.agree(rows_of(payload, now[check.name]), rows_of(payload, then[check.name]))
        for check in checks
        if check and not check.discrete
    )
