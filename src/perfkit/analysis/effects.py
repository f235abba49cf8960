"""Whether one set of runs is worse than another by more than a margin. The run is the sample."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

ALPHA = 0.05


@dataclass(frozen=True)
class Effect:
    """A difference of means, and its standard error."""

    mean: float
    error: float
    freedom: float

    @classmethod
    def between(cls, base: Sequence[float], new: Sequence[float], *, paired: bool) -> "Effect":
        """Student's test on pairs, or else Welch's. Each side needs two values."""
        mean = statistics.fmean(new) - statistics.fmean(base)
        if paired:
            differences = [after - before for before, after in zip(base, new, strict=True)]
            return cls(mean, statistics.stdev(differences) / math.sqrt(len(new)), len(new) - 1)
        parts = [(statistics.variance(side) / len(side), len(side) - 1) for side in (base, new)]
        variance = sum(part for part, _ in parts)
        spread = sum(part**2 / freedom for part, freedom in parts)
        return cls(mean, math.sqrt(variance), variance**2 / spread if spread else 1)

    @property
    def reach(self) -> float:
        """From the mean to each one-sided bound."""
        from scipy.special import stdtrit

        return self.error * float(stdtrit(self.freedom, 1 - ALPHA))

    def p_value_above(self, margin: float) -> float:
        from scipy.special import stdtr

        if not self.error:
            return 0 if self.mean > margin else 1
        return float(stdtr(self.freedom, (margin - self.mean) / self.error))


def holm(p_values: Sequence[float]) -> list[bool]:
    """Which are significant, such that the chance of any false one is at most ALPHA."""
    significant = [False] * len(p_values)
    for place, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        if p_values[index] > ALPHA / (len(p_values) - place):
            break
        significant[index] = True
    return significant
