"""Which pages of the cache hold whose tokens. A slot is one row's or one prompt's list of them."""

from typing import TypeVar

import numpy as np

PAGE = 32  # tokens
NO_SLOT = 0  # it has only page 0, which takes what idle lanes and padding write
Count = TypeVar("Count", int, np.ndarray)


def pages_for(tokens: Count) -> Count:
    return -(-tokens // PAGE)


class Pages:
    def __init__(self, pages: int, slots: int, columns: int) -> None:
        """Page 0 and slot 0 come on top."""
        self.table = np.zeros((slots + 1, columns), np.int32)
        self.free, self._stack = pages, np.arange(pages, 0, -1)
        self._held = np.zeros(slots + 1, np.int64)
        self._free_slots = list(range(slots, NO_SLOT, -1))
        self._changed = [np.zeros(1, np.int64)]

    def open(self) -> int:
        return self._free_slots.pop()

    def close(self, slot: int) -> None:
        held, self._held[slot] = int(self._held[slot]), 0
        self._stack[self.free : self.free + held] = self.table[slot, :held]
        self.free += held
        self._free_slots.append(slot)

    def held(self, slot: int) -> int:
        return int(self._held[slot])

    def missing(self, slots: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """How many more pages each slot needs, to hold that many tokens."""
        return (pages_for(tokens) - self._held[slots]).clip(min=0)

    def grow(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        missing = self.missing(slots, tokens)
        total, ends = int(missing.sum()), slots * self.table.shape[1] + self._held[slots]
        assert total <= self.free
        entries = np.repeat(ends - (missing.cumsum() - missing), missing) + np.arange(total)
        self.table.put(entries, self._stack[self.free - total : self.free])
        self.free -= total
        self._held[slots] += missing
        self._changed.append(entries)

    def places(self, slots: np.ndarray | int, tokens: np.ndarray) -> np.ndarray:
        """Where these tokens of these slots lie, if the pages are laid end to end."""
        return self.table[slots, tokens // PAGE] * PAGE + tokens % PAGE

    def changes(self) -> tuple[np.ndarray, np.ndarray]:
        """The entries of the flattened table that were set since the last call, and their pages."""
        entries, self._changed = np.concatenate(self._changed), [np.zeros(0, np.int64)]
        return entries, self.table.take(entries)
