"""Cuts a rollout into micro-batches that hold no padding."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby

import numpy as np
import torch
from torch import Tensor

from drgrpo.model.packing import Packed, pack, upload
from drgrpo.rollout import Rollout
from drgrpo.update.plan import Passes


@dataclass
class MicroBatch:
    prompts: list[list[int]]
    completions: list[list[np.ndarray]]  # of each prompt
    starts: list[int]  # of each completion, in a flattened [N, C] table of the rollout's tokens
    recompute: bool  # it is too long to keep its activations
    device: torch.device
    sampled: np.ndarray | None  # which of the completions' tokens, end to end. None is all.

    @cached_property
    def packed(self) -> Packed:
        """Made at first use, while the GPU is still busy with the micro-batch before."""
        packed = pack(self.prompts, self.completions, self.device)
        targets, predictors = self._if_sampled(packed.targets), self._if_sampled(packed.predictors)
        return replace(packed, targets=targets, predictors=predictors)

    @cached_property
    def places(self) -> Tensor:
        """Where in such a table each of packed.targets lies."""
        rows = zip(self.starts, chain(*self.completions), strict=True)
        places = [np.arange(start, start + len(row)) for start, row in rows]
        return self._if_sampled(upload(places, self.device))

    def _if_sampled(self, of_tokens: Tensor) -> Tensor:
        """The others are inputs only, and never reach the head."""
        return of_tokens if self.sampled is None else of_tokens[upload([self.sampled], self.device)]


def fill(
    rows: Iterable[int],
    lengths: Sequence[float],
    prompt_lengths: Sequence[int],
    budget: int,
) -> Iterator[list[int]]:
    """Deals rows, in order, into lists of at most `budget` tokens.

    A prompt counts once in each list that holds any of its rows. A row that is over the budget
    by itself gets a list of its own.
    """
    group_size = len(lengths) // len(prompt_lengths)
    batch: list[int] = []
    used = 0.0
    for row in rows:
        alone = prompt_lengths[row // group_size] + lengths[row]
        shares_prompt = batch and batch[-1] // group_size == row // group_size
        used += lengths[row] if shares_prompt else alone
        if batch and used > budget:
            yield batch
            batch, used = [], alone
        batch.append(row)
    if batch:
        yield batch


def fill_evenly(
    rows: Sequence[int], lengths: Sequence[float], prompt_lengths: Sequence[int], budget: int
) -> list[list[int]]:
    """As few lists as `fill` makes, under the smallest budget that allows, so none is tiny."""

    def filled(tokens: int) -> list[list[int]]:
        return list(fill(rows, lengths, prompt_lengths, tokens))

    fewest = len(filled(budget))
    least = int(sum(lengths[row] for row in rows)) // max(fewest, 1)  # which shortens the search
    return filled(
        bisect_left(range(budget), True, min(least, budget), key=lambda n: len(filled(n)) <= fewest)
    )


def micro_batches(
    prompts: Sequence[list[int]], rollout: Rollout, groups: Sequence[int], passes: Passes
) -> list[MicroBatch]:
    """Deals out the rows of `groups`. This waits for the GPU, so that the passes never do."""
    lengths, sizes = rollout.lengths.tolist(), [len(prompt) for prompt in prompts]
    tokens = rollout.tokens[:, : max(lengths)].cpu().numpy()
    given = None if rollout.given is None else rollout.given[:, : max(lengths)].cpu().numpy()
    group_size, cap = len(lengths) // len(prompts), rollout.tokens.shape[1]
    costs = [n + passes.key_share * sizes[row // group_size] for row, n in enumerate(lengths)]
    rows = [group * group_size + member for group in groups for member in range(group_size)]
    batches = []
    for part in fill_evenly(rows, costs, sizes, passes.tokens):
        completions = {
            group: [tokens[row, : lengths[row]] for row in members]
            for group, members in groupby(part, lambda row: row // group_size)
        }
        texts = [prompts[group] for group in completions], list(completions.values())
        cost = sum(costs[row] for row in part) + sum(sizes[group] for group in completions)
        starts, recompute = [row * cap for row in part], cost > passes.kept_tokens
        sampled = None
        if given is not None:
            sampled = np.flatnonzero(~np.concatenate([given[row, : lengths[row]] for row in part]))
        batches.append(MicroBatch(*texts, starts, recompute, rollout.tokens.device, sampled))
    return batches
