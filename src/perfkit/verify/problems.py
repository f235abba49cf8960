"""What a check found in one response."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

BYTE_SIZE = "byte-size"
OUTPUT_MISMATCH = "output-mismatch"
CROSSTALK = "crosstalk"
WRONG_VALUES = "wrong-values"
VALUE_DRIFT = "value-drift"
VALUES_UNCHECKED = "values-unchecked"

_GRAVEST_FIRST = (BYTE_SIZE, OUTPUT_MISMATCH, CROSSTALK, WRONG_VALUES, VALUE_DRIFT)


class Owner(NamedTuple):
    payload_id: int
    row: int | None  # None for an output that is not made of rows.


@dataclass(frozen=True)
class Problem:
    kind: str
    variant: str  # Problems of one kind and variant are taken to have one cause.
    text: str  # Completes "output 'y' of request 7 ...".
    output: str = ""
    row: int | None = None
    owner: Owner | None = None  # Crosstalk: whose answer this is,
    owner_number: int | None = None  # or whose id it carries.
    share: float = 0  # The size of a numeric difference, against the row's norm.

    @property
    def is_error(self) -> bool:
        return self.kind != VALUE_DRIFT


def gravest(problems: Iterable[Problem | None]) -> Problem | None:
    found = [each for each in problems if each]
    return min(found, key=lambda p: (_GRAVEST_FIRST.index(p.kind), -p.share), default=None)
