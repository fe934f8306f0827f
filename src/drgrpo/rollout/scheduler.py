"""Decides which rows have pages and decode. It runs on the host alone.

Rows are served in the order of their ids. When pages run out the newest gives its own back, and is
filled in again later. Nothing here depends on the clock, so a rollout repeats bit for bit.
"""

import heapq
from typing import NamedTuple

import numpy as np

from drgrpo.rollout.episode import Episode
from drgrpo.rollout.pages import NO_SLOT, PAGE, Pages, pages_for

HEADROOM = 2 * PAGE  # tokens that each row must be able to grow by, before another is admitted
NO_TURN = -1


class Segment(NamedTuple):
    """Tokens to compute into a slot from `start` on. They also attend to a prompt's slot."""

    tokens: np.ndarray
    slot: int
    start: int = 0
    prompt_slot: int = NO_SLOT
    prompt_length: int = 0


class Scheduler:
    """The device runs ahead of what the host has read, so a row may have stopped unseen.

    `running` rows have a lane. The others with pages have paused, or wait to go on.
    """

    def __init__(self, pages: Pages, lanes: int, cap: int) -> None:
        self.pages, self._lanes, self._cap = pages, lanes, cap
        self.running = np.zeros(0, np.int64)  # slots, in the order of their rows' ids
        self.waiting: list[tuple[int, Episode]] = []  # a heap
        self.resident: dict[int, Episode] = {}  # by slot
        # By slot: its tokens that were read, and those it has after all queued steps if it lives.
        self.ids, self.prompt_lengths, self.read, self.ahead = np.zeros((4, len(pages.table)), int)
        self.turns = np.full(len(pages.table), NO_TURN)  # tells a slot's use from its earlier ones
        self._admitted = 0
        # What was read of running rows, where their keys are.
        self.tokens = np.empty((pages.free + 1) * PAGE, np.int64)
        self.logprobs = np.empty(len(self.tokens), np.float32)

    def queue(self, row: Episode) -> None:
        heapq.heappush(self.waiting, (row.id, row))

    def admit(self, may_evict: bool) -> tuple[list[Episode], list[Segment]]:
        """Gives waiting rows pages and a lane. The segments must be computed before they decode."""
        wanted = np.minimum(self.ahead[self.running] + HEADROOM, self._cap)
        claimed = int(self.pages.missing(self.running, wanted).sum())
        rows: list[Episode] = []
        segments: list[Segment] = []
        while self.waiting and len(self.running) + len(rows) < self._lanes:
            row = self.waiting[0][1]
            needed = self._needs(row)
            if claimed + needed <= self.pages.free and (
                row.slot or len(self.resident) < self._lanes
            ):
                claimed += needed
                rows.append(heapq.heappop(self.waiting)[1])
                segments += self._house(row)
            elif may_evict and not (rows or len(self.running)):
                self._evict_newest()
            else:
                break
        if rows:
            self._start(rows, segments)
        return rows, segments

    def make_room(self, steps: int, may_evict: bool) -> bool:
        """Takes the pages for this many more steps of the running rows, if it can."""
        while True:
            wanted = np.minimum(self.ahead[self.running] + steps, self._cap)
            if self.pages.missing(self.running, wanted).sum() <= self.pages.free:
                self.pages.grow(self.running, wanted)
                self.ahead[self.running] = wanted
                return True
            if not may_evict:
                return False
            self._evict_newest()

    def drop_spent(self) -> None:
        """Takes the lanes of rows that have paused, or will have once the queued steps are done."""
        slots = self.running
        self.running = slots[(self.turns[slots] != NO_TURN) & (self.ahead[slots] < self._cap)]

    def turn(self, slot: int, end: int) -> np.ndarray:
        """What a running row has drawn since it was last extended, up to its token `end`."""
        row = self.resident[slot]
        given = np.flatnonzero(~row.sampled)
        drawn = self.tokens[self.pages.places(slot, np.arange(len(row.tokens), end))]
        return np.concatenate([row.tokens[given[-1] + 1 if len(given) else 0 :], drawn])

    def pause(self, slots: np.ndarray) -> list[Episode]:
        """Hands running rows what was read of them. Their pages stay."""
        rows = [*map(self.resident.__getitem__, slots.tolist())]
        counts = self.read[slots] - np.array([len(row.tokens) for row in rows], int)
        ends = counts.cumsum()
        drawn = np.arange(counts.sum()) + np.repeat(self.read[slots] - ends, counts)
        places = self.pages.places(np.repeat(slots, counts), drawn)
        tokens, logprobs = self.tokens[places], self.logprobs[places]
        sampled = np.ones(len(places), bool)
        for row, own in zip(rows, map(slice, (ends - counts).tolist(), ends.tolist()), strict=True):
            row.append(tokens[own], logprobs[own], sampled[own])
            # A stopped lane goes on writing over its last input.
            row.cached = max(len(row.tokens) - 1, 0)
        self.turns[slots] = NO_TURN
        return rows

    def release(self, row: Episode) -> None:
        """Frees the pages of a row that is not running."""
        if row.slot:
            self.pages.close(self.resident.pop(row.slot).slot)
            row.slot, row.cached, group = NO_SLOT, 0, row.group
            group.members -= 1
            if not group.members:
                self.pages.close(group.slot)
                group.slot = NO_SLOT

    def _needs(self, row: Episode) -> int:
        own = pages_for(min(len(row.tokens) + HEADROOM, self._cap))
        own = max(own - self.pages.held(row.slot), 0) if row.slot else own
        return own if row.group.slot else own + pages_for(len(row.group.prompt) - 1)

    def _house(self, row: Episode) -> list[Segment]:
        group, segments = row.group, []
        if not group.slot:
            group.slot = self.pages.open()
            segments.append(Segment(np.array(group.prompt[:-1], np.int64), group.slot))
        if not row.slot:
            row.slot = self.pages.open()
            self.resident[row.slot] = row
            group.members += 1
        if row.cached < len(row.tokens):
            inputs = np.concatenate([group.prompt[-1:], row.tokens[:-1]])[row.cached :]
            segments.append(
                Segment(inputs, row.slot, row.cached, group.slot, len(group.prompt) - 1)
            )
        return segments

    def _start(self, rows: list[Episode], segments: list[Segment]) -> None:
        ends = [(each.slot, each.start + len(each.tokens)) for each in segments]
        self.pages.grow(*np.array(ends, np.int64).reshape(-1, 2).T)
        facts = [(row.slot, row.id, len(row.group.prompt) - 1, len(row.tokens)) for row in rows]
        slots, ids, prompts, lengths = np.array(facts).T
        self.ids[slots], self.prompt_lengths[slots] = ids, prompts
        self.read[slots] = self.ahead[slots] = lengths
        self.turns[slots] = self._admitted + np.arange(len(rows))
        self._admitted += len(rows)
        # A group's rows are then neighbours, and share the reads of their prompt.
        slots = np.concatenate([self.running, slots])
        self.running = slots[self.ids[slots].argsort()]

    def _evict_newest(self) -> None:
        """A row without a lane goes first. All that the device has drawn must have been read."""
        if len(self.resident) > len(self.running):
            idle = (row for slot, row in self.resident.items() if self.turns[slot] == NO_TURN)
            self.release(max(idle, key=lambda row: row.id))
        else:
            (row,), self.running = self.pause(self.running[-1:]), self.running[:-1]
            self.release(row)
            self.queue(row)
