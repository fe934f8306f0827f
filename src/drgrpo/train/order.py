"""Which problems each step trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np


@dataclass
class Order:
    """Deals from a deck that is shuffled for each pass, and can bring back mixed problems.

    A group whose rewards all tie gives no gradient. A problem that was mixed at its last try is
    likelier than a fresh one to be mixed again, so up to `revisits` of them join each step.
    """

    problems: int
    seed: int
    revisits: int
    dealt: int = 0
    mixed: list[int] = field(default_factory=list)  # longest waiting first
    shuffles_first: bool = True  # False deals the first pass in order, while `problems` may grow

    def take(self, count: int) -> list[int]:
        chosen, self.mixed = self.mixed[: self.revisits], self.mixed[self.revisits :]
        while len(chosen) < count:
            lap, place = divmod(self.dealt, self.problems)
            shuffles = lap or self.shuffles_first
            chosen.append(_shuffled(self.problems, self.seed, lap)[place] if shuffles else place)
            self.dealt += 1
        return chosen

    def note(self, chosen: Sequence[int], mixed: Sequence[bool]) -> None:
        if self.revisits:
            latest = dict(zip(chosen, mixed, strict=True))
            waiting = [problem for problem in self.mixed if problem not in latest]
            self.mixed = waiting + [problem for problem in latest if latest[problem]]


@lru_cache(maxsize=1)
def _shuffled(problems: int, seed: int, lap: int) -> list[int]:
    # RandomState's stream is frozen across NumPy versions, unlike Generator's.
    return np.random.RandomState(np.random.MT19937([seed, lap])).permutation(problems).tolist()
