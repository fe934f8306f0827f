"""A rollout in progress: rows are added, run until they pause, and are extended or released.

The device decodes a burst of a few steps at a time. Each is queued before the one before it is
read, so the device never waits for the host, and a stopped row keeps its lane for one burst more.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from drgrpo.errors import UserError
from drgrpo.model.packing import upload
from drgrpo.rollout.cache import MOST_STEPS, Capacity
from drgrpo.rollout.episode import Episode, Group
from drgrpo.rollout.pages import Pages
from drgrpo.rollout.sampling import Sampling
from drgrpo.rollout.scheduler import Scheduler
from drgrpo.rollout.step import Step
from drgrpo.rollout.stops import StopStrings
from drgrpo_kernels.attention import LAST
from drgrpo_kernels.sampling import LIVE, row_streams

STEPS_BETWEEN_ADMISSIONS = 16  # so that a prefill has enough to do


def burst_size(rows: int, device: torch.device) -> tuple[int, int]:
    """The lanes that serve this many rows, which name a CUDA graph, and a burst's steps."""
    if device.type != "cuda":
        return rows, 1
    unit, steps = (16, 12) if rows <= 32 else (64, 8) if rows <= 512 else (128, 4)
    return -(-rows // unit) * unit, steps


class Burst(NamedTuple):
    steps: int
    slots: np.ndarray  # of its live lanes
    turns: np.ndarray
    results: list[Tensor]  # the cache's rows, lanes, tokens and log-probs after it, on the host
    done: torch.cuda.Event | None


class Decoding:
    """Made by `Engine.start`, and good until the engine's next rollout."""

    def __init__(
        self,
        step: Step,
        capacity: Capacity,
        settings: Sampling,
        stop: StopStrings | None,
        cap: int,
        seed: int,
        first_id: int,
    ) -> None:
        self._step, self._cache, self._settings, self._stop = step, step.cache, settings, stop
        self._lanes, self._cap, self._seed, self._next_id = capacity.lanes, cap, seed, first_id
        self._pages = Pages(capacity.pages, 2 * capacity.lanes, self._cache.table.shape[1])
        self._scheduler = Scheduler(self._pages, capacity.lanes, cap)
        self._eos_ids = () if settings.ignore_eos else step.eos_ids
        self._turns = np.zeros(0, np.int64)  # in the device's lanes
        self._since_admission = 0

    def add(self, prompt: list[int], limits: Sequence[int]) -> list[Episode]:
        """A group, with a row for each limit on the tokens after the prompt."""
        group, first = Group(prompt), self._next_id
        rows = [Episode(first + index, group, limit) for index, limit in enumerate(limits)]
        self._next_id += len(rows)
        for row in rows:
            self._scheduler.queue(row)
        return rows

    def extend(self, row: Episode, tokens: Sequence[int]) -> None:
        """Appends tokens to a paused row, which then goes on."""
        if len(row.tokens) + len(tokens) >= row.limit:
            raise ValueError(f"Row {row.id} would have no room left under its limit")
        zeros = np.zeros(len(tokens), np.float32)
        row.append(np.array(tokens, np.int64), zeros, zeros.astype(bool))
        self._scheduler.queue(row)

    def release(self, row: Episode) -> None:
        """Frees the pages of a paused row. It would also lose them to rows that need them."""
        self._scheduler.release(row)

    def run(self) -> Iterator[list[Episode]]:
        """After each burst, the rows that paused in it. Ends once no row has anything to do."""
        flying = None
        while flying or self._scheduler.waiting or len(self._scheduler.running):
            following = self._launch(may_evict=flying is None)
            if flying:
                yield self._land(flying)
            flying = following

    @torch.inference_mode(False)
    @torch.no_grad()
    def _launch(self, may_evict: bool) -> Burst | None:
        """Rows must first have their pages, which may have to wait for the burst in flight."""
        scheduler, cache, device = self._scheduler, self._cache, self._cache.rows.device
        if self._since_admission >= STEPS_BETWEEN_ADMISSIONS or not len(scheduler.running):
            admitted, segments = scheduler.admit(may_evict)
            self._step.prefill(segments, self._pages)
            self._since_admission *= not admitted
        if not len(scheduler.running):
            return None
        left = self._cap - int(scheduler.ahead[scheduler.running].min())
        steps = min(burst_size(len(scheduler.running), device)[1], left)
        if not scheduler.make_room(steps, may_evict):
            return None

        slots = scheduler.running
        count = min(burst_size(len(slots), device)[0], self._lanes)
        self._update_device(slots, count)
        keys = scheduler.prompt_lengths[slots], scheduler.ahead[slots]
        self._step.repeat(steps, count, self._settings, *keys)
        self._since_admission += steps
        scheduler.drop_spent()

        state = cache.rows, cache.lanes, cache.tokens, cache.logprobs
        results = [each[: len(slots)].to("cpu", non_blocking=True, copy=True) for each in state]
        done = torch.cuda.current_stream().record_event() if device.type == "cuda" else None
        return Burst(steps, slots, self._turns, results, done)

    def _update_device(self, slots: np.ndarray, count: int) -> None:
        """Sends new pages, and puts these slots' rows in the first lanes."""
        cache, turns = self._cache, self._scheduler.turns[slots]
        entries, pages = self._pages.changes()
        if len(entries):
            both = upload([entries, pages], cache.table.device, np.int32)
            cache.table.view(-1)[both[: len(entries)]] = both[len(entries) :]
        if np.array_equal(turns, self._turns):
            return
        # Only the device knows how far the old lanes have come, so it moves them itself.
        old, fresh = len(self._turns), ~np.isin(turns, self._turns)
        rows, lanes = self._new_lanes(slots[fresh])
        known = np.concatenate([self._turns, turns[fresh]])
        order, by_turn = np.full(count, len(known)), known.argsort()
        order[: len(turns)] = by_turn[known.searchsorted(turns, sorter=by_turn)]
        parts = rows.ravel(), lanes.ravel(), order
        *sent, moves = upload(parts, cache.rows.device).split([*map(len, parts)])
        for state, new in zip((cache.rows, cache.lanes), sent, strict=True):
            new = new.view(-1, state.shape[1]).to(state.dtype)
            torch.index_select(torch.cat([state[:old], new]), 0, moves, out=state[:count])
        self._turns = turns

    def _new_lanes(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The kernels' two tables for rows that start now, and then for an idle lane."""
        scheduler = self._scheduler
        rows, lanes = (np.zeros((len(slots) + 1, columns), np.int64) for columns in (5, 4))
        if len(slots):
            facts = (
                (
                    row.group.slot,
                    row.tokens[-1] if len(row.tokens) else row.group.prompt[-1],
                    row.limit,
                )
                for row in map(scheduler.resident.__getitem__, slots.tolist())
            )
            prompts, inputs, limits = np.array([*facts]).T
            streams = row_streams(self._seed, torch.from_numpy(scheduler.ids[slots])).numpy()
            lengths, zeros = scheduler.prompt_lengths[slots], np.zeros_like(slots)
            rows[:-1] = np.stack([prompts, lengths, slots, zeros, scheduler.read[slots]], 1)
            lanes[:-1] = np.stack([inputs, zeros + 1, streams, limits], 1)
        return rows, lanes

    def _land(self, burst: Burst) -> list[Episode]:
        if burst.done:
            burst.done.synchronize()
        scheduler = self._scheduler
        ours = scheduler.turns[burst.slots] == burst.turns  # the others paused a burst ago
        rows, lanes, tokens, logprobs = (each.numpy()[ours] for each in burst.results)
        slots, stopped = burst.slots[ours], lanes[:, LIVE] == 0
        drawn = scheduler.read[slots, None] + np.arange(burst.steps)
        scheduler.read[slots] = rows[:, LAST] + stopped
        lane, column = np.nonzero(drawn < scheduler.read[slots, None])
        places = self._pages.places(slots[lane], drawn[lane, column])
        records = lane, drawn[lane, column] % MOST_STEPS
        if not np.isfinite(logprobs[records]).all():
            raise UserError("The model's logits are not finite: check its weights for NaN.")
        scheduler.tokens[places], scheduler.logprobs[places] = tokens[records], logprobs[records]

        ended: set[int] = set()
        if self._stop:
            for at in np.flatnonzero(self._stop.may_end(tokens[records])):
                slot, end = int(slots[lane[at]]), int(drawn[lane[at], column[at]]) + 1
                if slot not in ended and self._stop.end(scheduler.turn(slot, end)):
                    ended.add(slot)
                    scheduler.read[slot], stopped[lane[at]] = end, True

        paused = scheduler.pause(slots[stopped])
        for row in paused:
            at_eos = int(row.tokens[-1]) in self._eos_ids
            row.stopped = row.slot in ended and not at_eos
            row.finished = at_eos or row.stopped
        scheduler.drop_spent()
        return paused
