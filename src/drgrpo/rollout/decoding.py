"""Drives one cache: prefills its prompts, and steps its rows until they have all stopped."""

from collections.abc import Callable
from functools import partial

import torch

from drgrpo.rollout.graphs import Graphs
from drgrpo.rollout.prefill import Prefill
from drgrpo.rollout.sampling import Sampling
from drgrpo.rollout.scheduler import Ended, Scheduler
from drgrpo.rollout.step import Step
from drgrpo_kernels.sampling import LIVE

STEPS_BETWEEN_POLLS = 16
STEPS_AHEAD = 2  # queued behind a poll, so that the GPU works while the host reads it


def bucket(rows: int) -> int:
    """The batch size that serves this many live rows: 16, 32, then multiples of 64 or of 128."""
    unit = 16 if rows <= 32 else 64 if rows <= 512 else 128
    return -(-rows // unit) * unit


class Decoding:
    def __init__(self, step: Step) -> None:
        self._step, self.cache = step, step.cache
        self._graphs = Graphs() if self.cache.keys.is_cuda else None
        self.prefill = Prefill(step.decoder, step.products, self.cache, self._graphs)

    def decode(
        self, scheduler: Scheduler, settings: Sampling, report: Callable[[Ended], None]
    ) -> None:
        ended: list[Ended] = []

        def catch_up() -> None:
            while ended:
                report(ended.pop())

        while scheduler.live:
            if self._graphs is None:
                self._step(scheduler.live, settings)
            else:
                self._replay_until_worth_regrouping(self._graphs, scheduler, settings, catch_up)
            catch_up()
            ended += filter(None, [scheduler.regroup()])
        catch_up()

    def _replay_until_worth_regrouping(
        self,
        graphs: Graphs,
        scheduler: Scheduler,
        settings: Sampling,
        meanwhile: Callable[[], None],
    ) -> None:
        """Calls `meanwhile` where the host would only wait, with the most steps queued."""
        count = min(bucket(scheduler.live), scheduler.slots)
        step = partial(self._step, count, settings)
        live, copied = torch.empty((), dtype=torch.int64, pin_memory=True), torch.cuda.Event()
        for taken in range(1, settings.max_new_tokens - scheduler.fewest_tokens + 1):
            graphs.run((count, settings), step)
            if (taken + STEPS_AHEAD) % STEPS_BETWEEN_POLLS == 0:
                live.copy_(self.cache.lanes[:count, LIVE].sum(), non_blocking=True)
                copied.record()
            elif taken % STEPS_BETWEEN_POLLS == 0:
                meanwhile()
                copied.synchronize()
                left = int(live)
                if left == 0 or bucket(left) < count or (scheduler.waiting and left < count):
                    return
