"""The value check of one output: is this row its own answer, give or take honest noise?

No fixed tolerance works. FP16 moves a softmax by 3%, while the answers to two inputs can differ
by 1%. So a row is judged against how far the answers to other inputs lie. docs/checks.md gives
the rule in words.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from perfkit.scenario.checks import OutputCheck
from perfkit.tensors import FLOAT_TYPES, Array, spell_shape
from perfkit.verify.discrete import Collapse, Nature, cannot_flip_into
from perfkit.verify.geometry import Geometry
from perfkit.verify.problems import CROSSTALK, VALUE_DRIFT, WRONG_VALUES, Problem, gravest
from perfkit.verify.rows import Row, distance, finite

Source = Literal["baseline", "expected", "oracle"]

ROUNDING_SHARE = 0.004  # Of a row's norm: what rounding to BF16 can do.
_WRONG_SHARE_OF_SPREAD = 0.5
_WRONG_SHARE_OF_PEAK = 0.5
_NEIGHBOUR_SHARE_OF_SPREAD = 0.25
_NEIGHBOUR_LEAD = 3
_JUMPY_LEAD = 30
_NEIGHBOUR_FEWEST_ELEMENTS = 8
# Where outputs lie on a line, as a saturated softmax's do, small noise lands on a neighbour.
_NEIGHBOUR_LEAST_MOVE = 0.2
_STEADY_SHARE_OF_SPREAD = 0.15
FP16_NOISE_SHARE = 0.05  # Of the norm. The limit where the spread tells nothing, or need not.
_ALIKE_SHARE = 0.01
_CONSTANT_SHARE = 1e-6
_FEWEST_PEERS = 4
_FEWEST_TELLING_ELEMENTS = 4
_MANY_FLOATS = 8

SOURCE_NAMES = {
    "baseline": "its answer alone",
    "expected": "the expected answer",
    "oracle": "the oracle's answer",
}


@dataclass(frozen=True)
class RightAnswer:
    rows: list[Row]
    source: Source = "baseline"
    is_strict: bool = False  # Not even a label or a length may differ.


class ValueCheck:
    def __init__(
        self, name: str, answers: Mapping[int, RightAnswer], settings: OutputCheck, nature: Nature
    ) -> None:
        self.name = name
        self.answers = answers  # By payload id.
        self.settings = settings
        self.discrete = discrete = nature != Nature.SMOOTH
        self._nature = nature
        distinct = list({row.key: row for each in answers.values() for row in each.rows}.values())
        self._geometry = Geometry(distinct)
        self._owners: dict[bytes, list[Row]] = {}
        for row in distinct:
            self._owners.setdefault(row.data, []).append(row)
        self._distinct_share = Counter(map(len, self._owners.values()))[1] / len(distinct)
        around = self._geometry.around.values()
        peaks = [each.peak for each in around]
        # A row near zero is judged on the scale of the others, or any noise would be gross.
        self._typical_peak = max(float(np.median(peaks)), 0.1 * max(peaks))
        self._typical_norm = float(np.median([each.norm for each in around]))
        self._value_span = max(peaks)
        self.inputs = len(distinct)
        # A constant may still come in a few versions, one for each batch size's rounding.
        alike_share = _ALIKE_SHARE if self._distinct_share < 0.5 else _CONSTANT_SHARE
        is_one_number = len({row.shape for row in distinct}) == 1 and (
            len(self._owners) <= len(distinct) // 10
            or all(each.mean_spread <= alike_share * each.norm for each in around)
        )
        self.is_constant = len(self._owners) == 1 or (is_one_number and not discrete)
        self._collapse = Collapse(distinct)

    @property
    def has_own_limits(self) -> bool:
        return bool(self.settings.exact) or self.settings.has_tolerance

    def is_blind(self, payload_id: int) -> bool:
        """Whether all that can be seen is a number turning into NaN or infinity."""
        is_given = self.answers[payload_id].source != "baseline"
        return self.is_constant and not (is_given or self.has_own_limits)

    def judge(self, payload_id: int, rows: Sequence[Row]) -> Problem | None:
        right = self.answers.get(payload_id)
        if right is None:
            return None
        if len(rows) != len(right.rows):
            return self._unlike(rows[0], right.rows[0], right)
        return gravest(
            self._unless_collapsed(self._judge_row(row, right_row, right), row, right_row)
            for row, right_row in zip(rows, right.rows, strict=True)
            if not row.equals(right_row)
        )

    def agree(self, rows: Sequence[Row], others: Sequence[Row]) -> bool:
        """Whether two answers to one payload are so close that the check can work between them."""
        return len(rows) == len(others) and all(map(self._rows_agree, rows, others))

    def wrong_beyond(self, right_row: Row, source: Source) -> float:
        """The distance past which a row of floats is wrong."""
        around = self._geometry.around[right_row.key]
        limit = max(_WRONG_SHARE_OF_SPREAD * around.spread, 0.05 * around.mean_spread)
        noise = FP16_NOISE_SHARE * max(around.norm, self._typical_norm)
        if around.spread < _ALIKE_SHARE * around.norm or around.peers < _FEWEST_PEERS:
            limit = max(limit, noise)
        if not around.norm:  # A row of zeros has no scale of its own.
            limit = max(limit, _WRONG_SHARE_OF_PEAK * self._value_span)
        if source != "baseline":
            limit = min(limit, noise)
        return max(limit, ROUNDING_SHARE * around.norm)

    def surely_drift_within(self, right_row: Row, source: Source) -> float:
        """A distance within which `judge` can only say drift, for the bulk comparison."""
        around = self._geometry.around[right_row.key]
        limit = min(self.wrong_beyond(right_row, source), self._gross_gap(right_row))
        limit = max(limit, ROUNDING_SHARE * around.norm)
        can_be_traced = math.prod(right_row.shape) >= _FEWEST_TELLING_ELEMENTS
        return min(limit, 0.4 * around.nearest) if can_be_traced else limit

    def is_close(self, numbers: Array, rights: Array) -> Array:
        """For each element, by the scenario's own tolerances."""
        rtol, atol = self.settings.rtol or 0, self.settings.atol or 0
        return np.asarray(np.isclose(numbers, rights, rtol, atol, equal_nan=True))

    def norm_of(self, right_row: Row) -> float:
        return max(self._geometry.around[right_row.key].norm, self._typical_norm / 10) or 1

    def _rows_agree(self, row: Row, other: Row) -> bool:
        if row.equals(other):
            return True
        if self.discrete or row.shape != other.shape or row.key not in self._geometry.around:
            return False
        numbers, others, around = row.numbers(), other.numbers(), self._geometry.around[row.key]
        limit = max(ROUNDING_SHARE * around.norm, _STEADY_SHARE_OF_SPREAD * around.spread)
        same_holes = (np.isfinite(numbers) == np.isfinite(others)).all()
        return bool(same_holes) and distance(numbers, others) <= limit

    def _unless_collapsed(
        self, problem: Problem | None, row: Row, right_row: Row
    ) -> Problem | None:
        is_excused = problem and problem.variant in ("flipped", "length")
        if not is_excused or not (inputs := self._collapse.inputs_sharing(row, right_row)):
            return problem
        text = f"is an answer that no input got alone, and that {inputs} different inputs now get"
        return self._problem(WRONG_VALUES, "collapsed", text, row)

    def _judge_row(self, row: Row, right_row: Row, right: RightAnswer) -> Problem | None:
        blind = self.is_blind(right_row.owner.payload_id)
        if row.shape != right_row.shape or row.datatype == "BYTES":
            if blind:
                return None
            twin = self._twin(row, right_row, is_wrong=False)
            return self._crosstalk(row, twin) if twin else self._unlike(row, right_row, right)
        numbers, rights = row.numbers(), right_row.numbers()
        if self.settings.has_tolerance and self.is_close(numbers, rights).all():
            return None
        broken = np.isfinite(rights) & ~np.isfinite(numbers)
        if broken.any() and not self._twin(row, right_row, is_wrong=False):
            text = f"has {numbers[broken][0]} in {broken.sum():,} of {len(numbers):,} elements"
            against = f", where {SOURCE_NAMES[right.source]} is finite"
            return self._problem(WRONG_VALUES, "not-finite", text + against, row)
        if blind:
            return None
        gap = distance(numbers, rights)
        is_wrong = self.has_own_limits or self._is_wrong(
            gap, numbers, rights, row, right_row, right
        )
        twin = self._twin(row, right_row, is_wrong)
        twin = twin or self._neighbour(gap, numbers, right_row, is_wrong)
        if twin:
            return self._crosstalk(row, twin)
        if self.discrete:
            kind, variant = (WRONG_VALUES, right.source) if is_wrong else (VALUE_DRIFT, "flipped")
            count = f"{max((numbers != rights).sum(), 1):,} of {len(numbers):,} elements"
            text = f"differs from {SOURCE_NAMES[right.source]} in {count}"
            return self._problem(kind, variant, text, row)
        share = gap / self.norm_of(right_row)
        worst = int(abs(finite(numbers) - finite(rights)).argmax())
        text = (
            f"is off {SOURCE_NAMES[right.source]} by {spell_percent(share)} of its norm "
            f"(element {worst} is {numbers[worst]:.9g} in place of {rights[worst]:.9g})"
        )
        kind, variant = (WRONG_VALUES, right.source) if is_wrong else (VALUE_DRIFT, "noise")
        return self._problem(kind, variant, text, row, share)

    def _is_wrong(
        self,
        gap: float,
        numbers: Array,
        rights: Array,
        row: Row,
        right_row: Row,
        right: RightAnswer,
    ) -> bool:
        if self.discrete:
            is_rounding = gap <= ROUNDING_SHARE * self.norm_of(right_row)
            return right.is_strict and not (is_rounding and row.datatype in FLOAT_TYPES)
        if right.source != "baseline" and (np.isfinite(numbers) > np.isfinite(rights)).any():
            return True
        if gap <= ROUNDING_SHARE * self._geometry.around[right_row.key].norm:
            return False
        largest_gap = abs(np.where(np.isfinite(rights), numbers - finite(rights), 0)).max(initial=0)
        is_far = gap > self.wrong_beyond(right_row, right.source)
        is_gross = largest_gap > self._gross_gap(right_row)
        return bool(is_far or is_gross)

    def _gross_gap(self, right_row: Row) -> float:
        peak = max(self._geometry.around[right_row.key].peak, self._typical_peak)
        return _WRONG_SHARE_OF_PEAK * peak

    def _twin(self, row: Row, right_row: Row, is_wrong: bool) -> Row | None:
        """The one other input whose answer has just these bytes, if chance cannot explain it."""
        owners = self._owners.get(row.data, [])
        if len(owners) != 1 or owners[0].key == row.key or not row.data:
            return None
        twin = owners[0]
        if self._nature == Nature.ECHO:
            return twin
        if self.discrete or row.shape != right_row.shape:
            is_telling = cannot_flip_into(right_row, twin, self._distinct_share, self._value_span)
            return twin if is_telling else None
        ours, theirs = right_row.numbers(), twin.numbers()
        differing, gap = (np.isfinite(theirs) & (ours != theirs)).sum(), distance(ours, theirs)
        if gap <= ROUNDING_SHARE * self.norm_of(right_row):
            # Two spellings of one input have baselines that differ only by rounding.
            is_usual_gap = gap >= _NEIGHBOUR_LEAST_MOVE * self._geometry.around[row.key].spread
            return twin if differing >= _MANY_FLOATS and is_usual_gap else None
        is_telling = differing >= _FEWEST_TELLING_ELEMENTS
        return twin if is_telling or (is_wrong and self._distinct_share > 0.9) else None

    def _neighbour(self, gap: float, numbers: Array, right_row: Row, is_wrong: bool) -> Row | None:
        """The other input whose answer this is, but for noise."""
        around = self._geometry.around[right_row.key]
        least_gap = max(ROUNDING_SHARE * around.norm, _NEIGHBOUR_LEAST_MOVE * around.spread)
        is_numeric = self._nature in (Nature.SMOOTH, Nature.JUMPY)
        if not is_numeric or len(numbers) < _NEIGHBOUR_FEWEST_ELEMENTS or gap <= least_gap:
            return None
        moved = _elements_that_matter(numbers - right_row.numbers())
        if not is_wrong and moved < (_MANY_FLOATS if self.discrete else _FEWEST_TELLING_ELEMENTS):
            return None
        (nearest_gap, nearest), *others = self._geometry.nearest_two(numbers)
        next_gap = min([gap, *(each for each, _ in others)])
        is_near = nearest_gap <= _NEIGHBOUR_SHARE_OF_SPREAD * around.spread
        is_clear = nearest_gap * (_JUMPY_LEAD if self.discrete else _NEIGHBOUR_LEAD) < next_gap
        return nearest if nearest.key != right_row.key and is_near and is_clear else None

    def _unlike(self, row: Row, right_row: Row, right: RightAnswer) -> Problem:
        """For rows that cannot be subtracted. Text may be private, so it stays in the evidence."""
        variant, text = "flipped", f"has other text than {SOURCE_NAMES[right.source]}"
        if row.shape != right_row.shape:
            right_shape = f"{SOURCE_NAMES[right.source]} has {spell_shape(right_row.shape)}"
            variant, text = "length", f"has shape {spell_shape(row.shape)}, where {right_shape}"
        if right.is_strict or self.settings.exact:
            return self._problem(WRONG_VALUES, right.source, text, row)
        return self._problem(VALUE_DRIFT, variant, text, row)

    def _crosstalk(self, row: Row, twin: Row) -> Problem:
        return Problem(CROSSTALK, "rows", "is another's", self.name, row.owner.row, twin.owner)

    def _problem(self, kind: str, variant: str, text: str, row: Row, share: float = 0) -> Problem:
        return Problem(kind, variant, text, self.name, row.owner.row, share=share)


def _elements_that_matter(gaps: Array) -> float:
    """Over how many elements a difference is spread: 2 for a softmax that tips between two."""
    with np.errstate(all="ignore"):
        squares = (finite(gaps) / abs(finite(gaps)).max()) ** 2
    return float(squares.sum() ** 2 / (squares**2).sum())


def spell_percent(share: float) -> str:
    return f"{100 * share:,.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"
