"""How far a worker's clock is from ours, from questions that it answered with its time. Pure."""

from collections.abc import Iterable
from typing import NamedTuple


class Reading(NamedTuple):
    asked_ns: int
    theirs_ns: int
    answered_ns: int

    @property
    def round_trip_ns(self) -> int:
        return self.answered_ns - self.asked_ns


def offset_and_error_ns(readings: Iterable[Reading]) -> tuple[int, int]:
    """It read its clock at some time within each round trip, so the shortest says the most."""
    best = min(readings, key=lambda reading: reading.round_trip_ns)
    error_ns = -(-best.round_trip_ns // 2)
    return best.theirs_ns - (best.asked_ns + error_ns), error_ns
