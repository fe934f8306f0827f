"""95% intervals for a mean, and for an accuracy and its paired difference as shares of 1."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

Z = NormalDist().inv_cdf(0.975)


def wilson(right: int, total: int) -> tuple[float, float]:
    centre = right + Z**2 / 2
    spread = Z * math.sqrt(right * (total - right) / total + Z**2 / 4)
    low, high = (centre - spread) / (total + Z**2), (centre + spread) / (total + Z**2)
    return (0.0 if right == 0 else low), (1.0 if right == total else high)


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
    spread = _t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - spread, fmean(values) + spread


def _t_quantile(degrees: int) -> float:
    """By the Cornish–Fisher series, within 0.2%: one quantile is not worth needing SciPy."""
    if degrees <= 2:
        return math.tan(0.475 * math.pi) if degrees == 1 else 0.95 / math.sqrt(2 * 0.975 * 0.025)
    terms = (
        (Z**3 + Z) / 4,
        (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96,
        (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / 384,
        (79 * Z**9 + 776 * Z**7 + 1482 * Z**5 - 1920 * Z**3 - 945 * Z) / 92160,
    )
    return Z + sum(term / degrees**power for power, term in enumerate(terms, 1))


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)
