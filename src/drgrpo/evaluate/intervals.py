"""95% intervals for a mean, and for an accuracy and its paired difference as shares of 1."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

Z = NormalDist().inv_cdf(0.975)


def wilson(right: int, total: int) -> tuple[float, float]:
    from scipy.stats import binomtest  # here, as every command imports this module

    low, high = binomtest(right, total).proportion_ci(method="wilson")
    return float(low), float(high)


def paired(gained: int, lost: int, total: int) -> tuple[float, float]:
    """The Bonett–Price interval for after − before, from the problems whose grade changed.

    It is Wald's interval with one gain and one loss added, which keeps its coverage, and a width
    above zero, when few problems change.
    """
    total += 2
    up, down = (gained + 1) / total, (lost + 1) / total
    spread = Z * math.sqrt((up + down - (up - down) ** 2) / total)
    return max(-1.0, up - down - spread), min(1.0, up - down + spread)


def student(values: Sequence[float]) -> tuple[float, float]:
    """Student's t interval for the mean of two or more values."""
    from scipy.stats import t

    spread = float(t.ppf(0.975, len(values) - 1)) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - spread, fmean(values) + spread


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)
