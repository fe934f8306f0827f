"""95% intervals for an accuracy and for a paired difference, as shares of 1."""

import math
from statistics import NormalDist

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


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)
