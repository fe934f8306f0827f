"""A row of a rollout, as the engine hands it out."""

from dataclasses import dataclass

import numpy as np

from drgrpo.rollout.pages import NO_SLOT

NOTHING = np.zeros(0, np.int64), np.zeros(0, np.float32), np.zeros(0, bool)


@dataclass(eq=False, slots=True)
class Group:
    """Rows that share a prompt, and its pages."""

    prompt: list[int]
    slot: int = NO_SLOT
    members: int = 0  # that have pages now


class Episode:
    """`tokens` follow the prompt. Those given to `extend` are not `sampled`, with log-prob 0."""

    __slots__ = (
        *("id", "group", "limit", "tokens", "logprobs", "sampled", "finished", "stopped"),
        *("slot", "cached"),
    )

    def __init__(self, id: int, group: Group, limit: int) -> None:
        self.id, self.group, self.limit = id, group, limit
        self.tokens, self.logprobs, self.sampled = NOTHING
        self.finished = False  # it ended its turn by itself, rather than at its limit
        self.stopped = False  # it did so with a stop string, rather than with EOS
        # The prompt's last token is a row's first input, so one kind of step draws every token.
        self.slot, self.cached = NO_SLOT, 0  # how many of its inputs the slot holds

    def append(self, tokens: np.ndarray, logprobs: np.ndarray, sampled: np.ndarray) -> None:
        if len(self.tokens):
            tokens = np.concatenate([self.tokens, tokens])
            logprobs = np.concatenate([self.logprobs, logprobs])
            sampled = np.concatenate([self.sampled, sampled])
        self.tokens, self.logprobs, self.sampled = tokens, logprobs, sampled
