"""Says how much the value check can see of each output, and why not more."""

import statistics

import numpy as np

from perfkit.findings import Finding
from perfkit.store.facts import OutputCoverage
from perfkit.verify.problems import VALUES_UNCHECKED, WRONG_VALUES
from perfkit.verify.values import ValueCheck
from perfkit.verify.verifier import OutputKey

_OTHER_CHECKS = "Its size, type and shape were still checked."


def of_check(key: OutputKey, check: ValueCheck) -> OutputCoverage:
    seen = [answer for each, answer in check.answers.items() if not check.is_blind(each)]
    if not seen:
        return _unchecked(key, "Every input got the same answer. Only a new NaN would be seen.")
    covered = OutputCoverage(model=key[0], output=key[2], checked=True, against=seen[0].source)
    settings = check.settings
    if settings.has_tolerance:
        covered.note = (
            f"Each element within rtol {settings.rtol or 0:g}, atol {settings.atol or 0:g}."
        )
    elif settings.exact or (check.discrete and seen[0].is_strict):
        covered.smallest_error = 0
    elif check.discrete:
        covered.note = (
            "Labels, boxes and text flip under noise, so a change is only a warning "
            "unless it is plainly another request's answer."
        )
    else:
        covered.smallest_error = statistics.median(
            check.wrong_beyond(row, answer.source) / check.norm_of(row)
            for answer in seen
            for row in answer.rows
        )
    return covered


def switched_off(key: OutputKey) -> OutputCoverage:
    return _unchecked(key, "The scenario turns the value check off.")


def random_output(key: OutputKey) -> OutputCoverage:
    return _unchecked(key, "The same input gets different answers.")


def random_finding(key: OutputKey, unsteady: int, payloads: int) -> Finding:
    return _unchecked_finding(
        key,
        f"{unsteady} of {payloads} payloads got different answers when sent alone twice",
        "If the model samples, fix its seed for the test, or set "
        f"`checks.outputs.{key[2]}.values: false`. If it should be deterministic, look for "
        "dropout left on, state kept between requests, or other traffic on the server.",
    )


def constant_findings(key: OutputKey, check: ValueCheck) -> list[Finding]:
    if not all(map(check.is_blind, check.answers)):
        return []
    reason = "different inputs got the same answer" if check.inputs > 1 else "all inputs are equal"
    if np.isnan(next(iter(check.answers.values())).rows[0].numbers()).any():
        reason += " and it has NaN in it"
    fix = "Send inputs that the model tells apart (real data), or give `expected` outputs."
    return [_unchecked_finding(key, f"{reason}, so a mix-up would not show", fix)]


def no_baseline(refused: int, payloads: int) -> Finding:
    return Finding(
        kind=VALUES_UNCHECKED,
        severity="warning",
        message=(
            f"{refused} of {payloads} payloads were refused every time that they were sent alone, "
            "so the values of their answers under load could not be checked."
        ),
        fix="See `request-errors` for the reason.",
    )


def remembers(key: OutputKey) -> Finding:
    return Finding(
        kind=WRONG_VALUES,
        severity="error",
        message=(
            f"Output {key[2]!r} of model {key[0]!r} depends on the request before it. One payload, "
            "sent alone after each of two others in turn, got one answer every time that it "
            "followed the first, and another every time that it followed the second."
        ),
        fix=(
            "State is left over between executions: look for a buffer, cache or running "
            "statistic that is not reset. If the model is meant to remember, configure "
            "sequence_batching."
        ),
        evidence={"model": key[0], "outputs": [key[2]], "needs_concurrency": False},
    )


def _unchecked(key: OutputKey, note: str) -> OutputCoverage:
    return OutputCoverage(model=key[0], output=key[2], checked=False, note=note)


def _unchecked_finding(key: OutputKey, reason: str, fix: str) -> Finding:
    return Finding(
        kind=VALUES_UNCHECKED,
        severity="warning",
        message=(
            f"The values of output {key[2]!r} of model {key[0]!r} could not be checked: {reason}. "
            + _OTHER_CHECKS
        ),
        fix=fix,
        evidence={"model": key[0], "outputs": [key[2]]},
    )
