"""Log-probs of sampled tokens, and their gradient, a chunk of tokens at a time.

The logits of a whole batch do not fit: 512 × 256 tokens of Qwen's are 80 GB in fp32. The loss's
slope for each token is known beforehand, so a chunk's gradient overwrites its logits at once, and
each of the head's three matrix products runs once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drgrpo.update.passes import Pass


class Scored(NamedTuple):
    logprobs: Tensor  # [S], fp32
    entropy: Tensor  # [S], fp32, in nats


@dataclass(frozen=True)
class Head:
    """The softmax that the sampler draws from: tempered, and over the tokenizer's ids alone.

    Slicing the weight to those ids would leave an odd width, and so a slow matrix product.
    """

    ops: Any
    vocab_size: int
    temperature: float
    chunk_tokens: int

    def logprobs(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        """hidden[S, width], weight[rows, width], targets[S] -> log-probs[S]."""
        return torch.cat(
            [self._score(hidden[at] @ weight.T, targets[at]) for at in self._chunks(hidden)]
        )

    def backward(
        self,
        done: Pass,
        weight: Tensor,
        targets: Tensor,
        slopes: Tensor | Callable[[Tensor, slice], Tensor],
        entropy_slope: float = 0.0,
    ) -> Scored:
        """Sends the slopes of the log-probs and of the entropy back through the pass.

        Slopes that depend on the log-probs are a function of a chunk's, and of where it lies.
        """
        hidden = done.hidden.detach()
        d_hidden, parts = torch.empty_like(hidden), []
        for at in self._chunks(hidden):
            logits = hidden[at] @ weight.T
            own = slopes(self._score(logits, targets[at]), at) if callable(slopes) else slopes[at]
            softmax = targets[at], self.vocab_size, 1 / self.temperature
            parts.append(self.ops.score_backward_(logits, *softmax, own, entropy_slope))
            torch.mm(logits, weight, out=d_hidden[at])
            if weight.requires_grad:
                done.add_product(weight, logits, hidden[at])
            del logits  # or two chunks would be held at once
        done.backward(d_hidden)
        return Scored(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def _score(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.ops.score(logits, targets, self.vocab_size, 1 / self.temperature)[0]

    def _chunks(self, hidden: Tensor) -> Iterator[slice]:
        """Chunks of nearly equal size, so that none is too small to fill the GPU."""
        tokens = len(hidden)
        count = -(-tokens // self.chunk_tokens)
        return (slice(i * tokens // count, (i + 1) * tokens // count) for i in range(count))
