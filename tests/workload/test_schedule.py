from itertools import islice, takewhile

import numpy as np
import pytest
from scipy import stats

from perfkit.workload.schedule import RateCurve, arrivals_ns, rotated, weighted_groups

S = 10**9


def times_s(corners, until_s, poisson=False, seed=0, worker=0, workers=1):
    due = arrivals_ns(corners, poisson, seed, worker, workers)
    return np.array(list(takewhile(lambda time_ns: time_ns < until_s * S, due))) / S


def test_a_constant_rate_does_not_drift():
    assert next(islice(arrivals_ns([(0, 3)], False, 0, 0, 1), 300_000, None)) == 100_000 * S


def test_poisson_gaps_are_exponential_and_seeded():
    times = times_s([(0, 500)], 20, poisson=True)
    assert stats.kstest(np.diff(times), "expon", (0, 1 / 500)).pvalue > 0.01
    assert (
        times[5]
        == times_s([(0, 500)], 1, poisson=True)[5]
        != times_s([(0, 500)], 1, True, seed=1)[5]
    )


@pytest.mark.parametrize(("first", "last", "halves"), [(0, 200, [250, 750]), (200, 0, [750, 250])])
def test_a_ramp_sends_the_area_under_it(first, last, halves):
    corners = [(0, first), (10 * S, last)]
    assert np.histogram(times_s(corners, 10), [0, 5, 10])[0] == pytest.approx(halves, abs=1)
    assert RateCurve(corners).mean_rate(0, 10 * S) == pytest.approx(100)


@pytest.mark.parametrize("base", [0, 10])
def test_a_spike(base):
    corners = [(0, base), (2 * S, base), (2 * S, 400), (3 * S, 400), (3 * S, base)]
    counts = np.histogram(times_s(corners, 5), [0, 2, 3, 5])[0]
    assert counts == pytest.approx([2 * base, 400, 2 * base], abs=1)


@pytest.mark.parametrize("poisson", [False, True])
def test_workers_share_one_schedule(poisson):
    shares = [times_s([(0, 700)], 5, poisson, worker=worker, workers=3) for worker in range(3)]
    np.testing.assert_allclose(
        np.sort(np.concatenate(shares)), times_s([(0, 700)], 5, poisson), atol=1e-8
    )


def test_the_mix_follows_its_weights_and_each_group_rotates():
    drawn = list(islice(rotated(weighted_groups([3, 1], 0, 0), [[0, 1, 2], [9]]), 8000))
    assert drawn.count(9) == pytest.approx(2000, rel=0.06)
    assert [each for each in drawn if each != 9][:7] == [0, 1, 2, 0, 1, 2, 0]
