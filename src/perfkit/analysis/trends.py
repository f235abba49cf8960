"""Whether the server kept up with the schedule, and whether its latency settled."""

import itertools
import math
import re

import numpy as np

from perfkit.analysis import wording
from perfkit.analysis.percentiles import blocks
from perfkit.analysis.records import NEVER, Rows
from perfkit.analysis.server import tally
from perfkit.analysis.stage import Stage
from perfkit.analysis.windows import Completions
from perfkit.findings import Finding
from perfkit.store.schema import Outcome, Phase
from perfkit.tensors import Array
from perfkit.units import NS_PER_MS, NS_PER_S, counted

_STEPS = 5  # A climb is this many blocks, each above the last. A pause makes only one step up.
_SMALLEST_BLOCK = 4
_LARGEST_SAMPLE = 200_000
_SMALLEST_RISE_NS = 100 * NS_PER_MS
_SMALLEST_SLOPE = 0.03  # Waiting grows by (offered / served - 1) seconds a second.
_SHED_SHARE = 0.05
_QUEUE_REFUSALS = re.compile("Exceeds maximum queue size|Request timeout expired")


def overload_findings(stage: Stage) -> list[Finding]:
    if not stage.open_loop or stage.window is None:
        return []
    rows = stage.rows.in_phases(Phase.WARMUP, Phase.MEASURED)
    findings = []
    for target, model, lane in stage.lanes(rows):
        measured = lane & (rows.phase == Phase.MEASURED.value) & ~rows.ended_as(Outcome.CANCELLED)
        symptom = (
            _climb(stage, rows, measured & ~rows.ended_as(Outcome.ERROR), to_the_end=stage.steady)
            or _climb_into_timeouts(stage, rows, lane, measured)
            or _answered_too_late(stage, rows, measured, (target, model))
            or _refusals(stage, rows, measured)
        )
        if symptom:
            findings.append(_overload(stage, target, model, measured, symptom))
    return findings


def _climb(stage: Stage, rows: Rows, which: Array, *, to_the_end: bool) -> str | None:
    """Describes a steady rise in the time that requests waited for the server, if there is one."""
    index = np.flatnonzero(which)
    stride = len(index) // _LARGEST_SAMPLE + 1
    index = index[::stride]
    due_ns, sent_ns = rows.intended_ns[index], rows.sent_ns[index]
    # perfkit's own lag is left out, but a wait behind `max_in_flight` is the server's doing.
    own = ~rows.held[index] & (sent_ns != NEVER)
    waited_ns = np.where(own, rows.done_ns[index] - sent_ns, rows.done_ns[index] - due_ns)
    waited_ns[~rows.held[index] & ~own] = 0
    for count in (_STEPS, 2 * _STEPS, 4 * _STEPS):
        if len(index) < count * _SMALLEST_BLOCK:
            break
        quartiles = np.array([np.percentile(b, [25, 50, 75]) for b in blocks(waited_ns, count)])
        times_ns = np.array([np.median(block) for block in blocks(due_ns, count)])
        # Random arrivals alone leave a backlog of about the root of their number.
        requests = len(index) * stride * _STEPS / count
        chance = math.sqrt(requests) * (3 if stage.facts.arrivals == "poisson" else 1.5)
        for first in [count - _STEPS] if to_the_end else range(count - _STEPS + 1):
            low, median, high = quartiles[first : first + _STEPS].T
            steps_ns = np.diff(times_ns[first : first + _STEPS])
            rise_ns = median[-1] - median[0]
            if (
                (np.diff(median) > np.maximum(_SMALLEST_SLOPE * steps_ns, rise_ns / 20)).all()
                and low[-1] > high[0]
                and rise_ns > _SMALLEST_RISE_NS
                and rise_ns * requests > max(chance, 5) * steps_ns.sum()
            ):
                before, after = wording.duration(median[0]), wording.duration(median[-1])
                return f"the median wait climbed steadily from {before} to {after}"
    return None


def _climb_into_timeouts(stage: Stage, rows: Rows, lane: Array, measured: Array) -> str | None:
    """A timeout caps the climb. A hang also ends in timeouts, but with no climb before them."""
    gave_up = lane & rows.ended_as(Outcome.TIMEOUT, Outcome.DROPPED)
    if not _sustained(gave_up[measured], _STEPS - 1 if stage.steady else 0, 1):
        return None
    before = lane & rows.answered
    before[int(gave_up.argmax()) :] = False
    climb = _climb(stage, rows, before, to_the_end=True)
    lost = counted(int((gave_up & measured).sum()), "measured request")
    return climb and f"{climb}, and then {lost} timed out or were dropped"


def _answered_too_late(
    stage: Stage, rows: Rows, measured: Array, lane: tuple[int, str]
) -> str | None:
    """When nearly all time out, only the server's statistics show that it went on working."""
    gave_up = rows.ended_as(Outcome.TIMEOUT, Outcome.DROPPED)[measured]
    counters = next((c.window for c in stage.facts.counters if (c.target, c.model) == lane), None)
    if not (counters and _sustained(gave_up, 0, _STEPS) and counters.execution_count >= 20):
        return None
    if tally(counters, "queue").ns < 2 * tally(counters, "compute_infer").ns:
        return None  # The timeout is shorter than the work.
    return f"{wording.share(float(gave_up.mean()))} timed out in its queue or were dropped"


def _refusals(stage: Stage, rows: Rows, measured: Array) -> str | None:
    said = any(_QUEUE_REFUSALS.search(f"{f.message} {f.evidence}") for f in stage.run.failures)
    refused = rows.ended_as(Outcome.ERROR)[measured]
    if said and _sustained(refused, 0, _STEPS - 1) and not refused.all():
        return f"its queue turned away {wording.share(float(refused.mean()))} of the requests"
    return None


def _sustained(failed: Array, first_block: int, blocks_needed: int) -> bool:
    if len(failed) < _STEPS * _SMALLEST_BLOCK:
        return False
    shares = [block.mean() for block in blocks(failed, _STEPS)[first_block:]]
    return sum(share > _SHED_SHARE for share in shares) >= blocks_needed


def _overload(stage: Stage, target: int, model: str, measured: Array, symptom: str) -> Finding:
    rows, window = stage.rows, stage.window
    assert window is not None
    lane = next(which for *key, which in stage.lanes(rows) if key == [target, model])
    due_ns = rows.intended_ns[: len(measured)][measured]
    # A stage of `count` requests has a window that runs on until the backlog has drained.
    offering_ns = window.duration_ns if stage.facts.window_end_ns else due_ns[-1] - due_ns[0]
    offered = len(due_ns) * NS_PER_S / max(int(offering_ns), 1)
    served, _ = Completions(rows, window).per_second(lane)
    message = f"{stage.server_name(target, model)} could not keep up"
    if stage.steady:
        message += (
            f": it was offered {wording.number(offered)} requests a second and answered "
            f"{wording.number(served)}, and {symptom}."
        )
    else:
        message += f" with the busiest part of the {stage.facts.rate_shape}: {symptom}."
    fix = (
        "Latency under overload depends on how long it lasts, so do not quote it. "
        "Lower the rate, or give the model more instances or batching; "
        "`perfkit capacity` finds the highest rate that holds."
    )
    if held := int(np.count_nonzero(rows.held[: len(measured)] & measured)):
        message += f" {counted(held, 'request')} waited behind `max_in_flight`."
        fix += " If the server had room to spare, raise `max_in_flight`."
    evidence = {
        "model": model,
        "target": stage.url(target),
        "offered_per_s": offered,
        "answered_per_s": served,
        "held": held,
    }
    return Finding(kind="overload", severity="warning", message=message, fix=fix, evidence=evidence)


def settling_findings(stage: Stage) -> list[Finding]:
    """Only for a large, one-way drift: MSER alone fires on any noisy machine."""
    rows = stage.rows.measured
    correct = rows.ended_as(Outcome.OK)
    window = stage.window
    fewest = 1000 if stage.open_loop else 200  # One busy period of a queue can look like a drift.
    if not (stage.steady and window and window.duration_s >= 3 and correct.sum() >= fewest):
        return []
    wire_ns = rows.wire_ns(correct)
    wire_ns = wire_ns[:: len(wire_ns) // _LARGEST_SAMPLE + 1]
    quartiles = np.array([np.percentile(b, [25, 50, 75]) for b in blocks(wire_ns, _STEPS)])
    rising = quartiles[-1, 1] > quartiles[0, 1]
    low, median, high = (quartiles if rising else quartiles[::-1]).T
    if not (
        all(later > 1.05 * earlier for earlier, later in itertools.pairwise(median))
        and median[-1] > 1.5 * median[0]
        and low[-1] > high[0]
        and mser_cut(wire_ns) > 0.5
    ):
        return []
    first, last = quartiles[0, 1], quartiles[-1, 1]
    return [
        Finding(
            kind="never-settled",
            severity="warning",
            message=f"Latency never settled: its median {'rose' if rising else 'fell'} throughout "
            f"the window, from {wording.duration(first)} to {wording.duration(last)}.",
            fix="Run for longer, and look for a leak, a GPU heating up or other work starting."
            if rising
            else "The server was still warming up. Lengthen `warmup`.",
            evidence={"block_medians_ms": list(map(float, quartiles[:, 1] / NS_PER_MS))},
        )
    ]


def mser_cut(values: Array) -> float:
    """MSER-5: the share of `values` to cut from the front to leave the steadiest mean."""
    means = values[: len(values) // 5 * 5].reshape(-1, 5).mean(axis=1)
    backwards = (means - means.mean())[::-1]
    left = np.arange(1, len(means) + 1)
    squares = np.cumsum(backwards**2) - np.cumsum(backwards) ** 2 / left
    fewest = max(len(means) // 10, 5)  # The last few points always look steady.
    kept = fewest + int(np.argmin((squares / left**2)[fewest - 1 :]))
    return 1 - kept / len(means)
