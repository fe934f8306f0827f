"""Log-probs of sampled tokens, and their gradient, a chunk of tokens at a time.

The logits of a whole batch do not fit: 512 × 256 tokens of Qwen's are 80 GB in fp32. The loss is
a sum over tokens, so a chunk's gradient is known as soon as its logits are. It overwrites them,
and each of the head's three matrix products runs once.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

CHUNK_TOKENS = {"cuda": 2048, "cpu": 256}
# Finite, because the entropy multiplies each logit by its probability, and 0 · inf is NaN.
IMPOSSIBLE = -1e30


class Scored(NamedTuple):
    logprobs: Tensor  # [S], fp32
    entropy: Tensor  # [S], fp32, in nats


class Head:
    """The softmax that the sampler draws from: tempered, and over the tokenizer's ids alone."""

    def __init__(self, vocab_size: int, temperature: float) -> None:
        self.vocab_size = vocab_size
        self.inverse_temperature = 1 / temperature

    @torch.no_grad()
    def logprobs(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        """hidden[S, width], weight[rows, width], targets[S] -> log-probs[S]."""
        return torch.cat(
            [self._score(hidden[at], weight, targets[at])[0].logprobs for at in _chunks(hidden)]
        )

    def backward(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        loss: Callable[[Tensor, slice], Tensor],
    ) -> Scored:
        """Backpropagates the sum of loss(log-probs of a chunk, where that chunk lies)."""
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        hidden_grad = torch.empty_like(hidden)
        parts = []
        with torch.no_grad():
            for at in _chunks(hidden):
                scored, logits, log_total = self._score(hidden[at], weight, targets[at])
                with torch.enable_grad():
                    leaf = scored.logprobs.detach().requires_grad_()
                    (slope,) = torch.autograd.grad(loss(leaf, at), leaf)

                # d log-prob / d logits = (one-hot − softmax) / temperature. The target's entry
                # is worked out in fp32, because 1 − p in bf16 is all rounding when p is near 1.
                scale = -slope * self.inverse_temperature
                _fused(
                    _scaled_softmax_,
                    logits,
                    log_total,
                    scale,
                    inverse_temperature=self.inverse_temperature,
                )
                at_target = (scale * scored.logprobs.expm1()).to(logits.dtype)
                logits.scatter_(1, targets[at, None], at_target[:, None])

                torch.mm(logits, weight, out=hidden_grad[at])
                weight.grad.addmm_(logits.T, hidden[at])
                parts.append(scored)
                del logits  # or two chunks would be held at once
        hidden.backward(hidden_grad)
        return Scored(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def _score(
        self, hidden: Tensor, weight: Tensor, targets: Tensor
    ) -> tuple[Scored, Tensor, Tensor]:
        logits = hidden @ weight.T
        # Slicing the weight instead would leave an odd width, and so a slow matrix product.
        logits[:, self.vocab_size :].fill_(IMPOSSIBLE)
        log_total, entropy = _fused(
            _normaliser, logits, inverse_temperature=self.inverse_temperature
        )
        chosen = logits.gather(1, targets[:, None])[:, 0].float()
        return Scored(chosen * self.inverse_temperature - log_total, entropy), logits, log_total


def _chunks(hidden: Tensor) -> Iterator[slice]:
    """Chunks of nearly equal size, so that none is too small to fill the GPU."""
    tokens = len(hidden)
    count = -(-tokens // CHUNK_TOKENS[hidden.device.type])
    return (slice(i * tokens // count, (i + 1) * tokens // count) for i in range(count))


def _normaliser(logits: Tensor, inverse_temperature: float) -> tuple[Tensor, Tensor]:
    """The log-sum-exp and the entropy of each tempered row."""
    top = logits.amax(dim=1).float()
    shifted = (logits.float() - top[:, None]) * inverse_temperature
    weights = shifted.exp()
    total = weights.sum(dim=1)
    return top * inverse_temperature + total.log(), total.log() - (weights * shifted).sum(
        dim=1
    ) / total


def _scaled_softmax_(
    logits: Tensor, log_total: Tensor, scale: Tensor, inverse_temperature: float
) -> None:
    logits.copy_((logits.float() * inverse_temperature - log_total[:, None]).exp() * scale[:, None])


def _fused(function: Callable[..., Any], *rows: Tensor, inverse_temperature: float) -> Any:
    """Compiled on a GPU, where that spares every fp32 copy of the logits."""
    run = _compiled(function) if rows[0].is_cuda else function
    return run(*rows, inverse_temperature=inverse_temperature)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(function, fullgraph=True)

    def run(*rows: Tensor, inverse_temperature: float) -> Any:
        # Only the count of rows varies. A constant width keeps the index arithmetic cheap.
        for tensor in rows:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*rows, inverse_temperature)

    return run
