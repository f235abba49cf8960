"""Picks out a target that is clearly slower than the others, or fails more."""

import math
import statistics
from collections.abc import Iterator

from perfkit.analysis import wording
from perfkit.analysis.summary import Figures, StageSummary
from perfkit.findings import Finding

_TIMES_SLOWER = 1.5
_SMALLEST_GAP_MS = 1
_TIMES_MORE_FAILURES = 3


def replica_findings(summary: StageSummary) -> Iterator[Finding]:
    for url, own in summary.by_target.items():
        others = [figures for other, figures in summary.by_target.items() if other != url]
        if symptoms := [*filter(None, (_slower(own, others), _fails_more(own, others)))]:
            yield Finding(
                kind="odd-replica",
                severity="warning",
                message=f"{url} stands out: {wording.listed(symptoms)}.",
                fix="Compare its model version, configuration, hardware and load with theirs.",
                evidence={"target": url, "p50_ms": own.wire_ms.p50, "error_rate": own.error_rate},
            )


def _slower(own: Figures, others: list[Figures]) -> str | None:
    bounded = [
        (each.wire_ms.p50, interval.high)
        for each in others
        if each.wire_ms.p50 and (interval := each.wire_ms.intervals["p50"]).high
    ]
    if not (bounded and own.wire_ms.p50 and (low := own.wire_ms.intervals["p50"].low)):
        return None
    usual, high = (statistics.median(column) for column in zip(*bounded, strict=True))
    if low < max(_TIMES_SLOWER * high, high + _SMALLEST_GAP_MS):
        return None
    return (
        f"its median wire time is {wording.milliseconds(own.wire_ms.p50)} against "
        f"{wording.milliseconds(usual)} elsewhere"
    )


def _fails_more(own: Figures, others: list[Figures]) -> str | None:
    ended = sum(each.counts.ok + each.counts.failed for each in others)
    if not (ended and own.error_rate):
        return None
    rate = sum(each.counts.failed for each in others) / ended
    expected = rate * (own.counts.ok + own.counts.failed)
    # Failures come in bunches, so this asks for far more than chance would give.
    if own.counts.failed < max(
        _TIMES_MORE_FAILURES * expected, expected + 5 * math.sqrt(expected + 4)
    ):
        return None
    return (
        f"{wording.share(own.error_rate)} of its requests failed against "
        f"{wording.share(rate)} elsewhere"
    )
