"""One rollout's worth of learning.

The fp32 Hugging Face model holds the master weights, because bf16 would round away an update of
1e-6. A packed copy, in bf16 on a GPU, does the forward and backward passes.
"""

import math
import statistics
import time
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from drgrpo import objective
from drgrpo.config.update import UpdateConfig
from drgrpo.errors import UserError
from drgrpo.model.decoder import Decoder
from drgrpo.rollout import Rollout
from drgrpo.train import ranks
from drgrpo.train.batches import MicroBatch, micro_batches
from drgrpo.train.budget import gpu_bytes, micro_batch_budget
from drgrpo.train.head import Head, Scored


class Updater:
    """Changes `model` in place. With a KL penalty, the reference is the model as it is now."""

    def __init__(
        self,
        model: PreTrainedModel,
        config: UpdateConfig,
        vocab_size: int,
        temperature: float,
        dtype: torch.dtype,
    ) -> None:
        self.model, self.config = model, config
        self.head = Head(vocab_size, temperature)
        self.policy = Decoder(model, dtype)
        self.reference = Decoder(model, dtype) if config.kl else None
        self.masters: dict[str, Tensor] = dict(model.named_parameters())
        self.optimizer = torch.optim.AdamW(
            self.masters.values(), config.learning_rate, config.betas, weight_decay=0, fused=True
        )
        # Every .grad is a view of this buffer, so ranks add their gradients in one call.
        sizes = [master.numel() for master in self.masters.values()]
        self.gradient = torch.zeros(sum(sizes), dtype=model.dtype, device=model.device)
        self.sums: list[Tensor] = []
        for master, part in zip(self.masters.values(), self.gradient.split(sizes), strict=True):
            master.grad = part.view_as(master)
            self.sums.append(master.grad)
        self.micro_batch_tokens, self.policy.recompute = micro_batch_budget(
            config, self.policy.shape, sum(sizes), dtype.itemsize, gpu_bytes(model.device)
        )

    def schedule(self, progress: float) -> None:
        """Sets the learning rate for a step that begins at this share of the run."""
        factor = 1 - progress if self.config.schedule == "linear" else 1
        self.optimizer.param_groups[0]["lr"] = self.config.learning_rate * factor

    def step(
        self, prompts: Sequence[list[int]], rollout: Rollout, rewards: Tensor
    ) -> dict[str, float]:
        """rewards is [B, G]. Under torchrun, each rank passes an equal share of the groups."""
        started = self._clock()
        minibatches = self._plan(prompts, rollout, rewards)
        self.policy.load(self.model)

        scoring_started = self._clock()
        self._score(minibatches)
        scoring = self._clock() - scoring_started

        norms, seen = [], []
        for epoch in range(self.config.epochs):
            for number, minibatch in enumerate(minibatches):
                if epoch or number:
                    self.policy.load(self.model)
                if not minibatch:
                    self.gradient.zero_()
                seen += [
                    (batch, self._backward(batch, batch is minibatch[0])) for batch in minibatch
                ]
                norms.append(self._descend())

        return self._measure(seen) | {
            "gradient_norm": statistics.fmean(norms),
            "seconds_scoring": scoring,
            "seconds_update": self._clock() - started - scoring,
        }

    def _plan(
        self, prompts: Sequence[list[int]], rollout: Rollout, rewards: Tensor
    ) -> list[list[MicroBatch]]:
        """The micro-batches of each optimiser step."""
        config, rewards = self.config, torch.as_tensor(rewards).to(rollout.logprobs)
        rows = rewards.numel() * ranks.count() / config.minibatches
        if config.loss == "dr_grpo":
            advantages = objective.group_advantages(rewards)
            divisors = torch.full_like(rollout.lengths, rollout.tokens.shape[1]) * rows
        else:
            advantages = objective.standardised_advantages(rewards)
            divisors = rollout.lengths * rows

        # Without a KL term a tied group has no gradient. It still counts in the divisor.
        tied = (advantages == 0).all(dim=1).tolist()
        groups = [group for group in range(len(prompts)) if config.kl or not tied[group]]
        return [
            micro_batches(
                prompts,
                rollout,
                [group for group in groups if group % config.minibatches == number],
                advantages.flatten(),
                1 / divisors,
                self.micro_batch_tokens,
            )
            for number in range(config.minibatches)
        ]

    @torch.no_grad()
    def _score(self, minibatches: list[list[MicroBatch]]) -> None:
        """The first minibatch needs no old log-probs: it is trained before any weight moves."""
        for number, minibatch in enumerate(minibatches):
            for batch in minibatch:
                if number:
                    batch.old_logprobs = self.head.logprobs(*_head_inputs(self.policy, batch))
                if self.reference is not None:
                    inputs = _head_inputs(self.reference, batch)
                    batch.reference_logprobs = self.head.logprobs(*inputs)

    def _backward(self, batch: MicroBatch, first: bool) -> Scored:
        """Adds the micro-batch's gradient to the masters', in fp32. The first replaces theirs."""
        with torch.enable_grad():
            inputs = _head_inputs(self.policy, batch)
            scored = self.head.backward(*inputs, partial(self._loss, batch))
        if batch.old_logprobs is None:
            batch.old_logprobs = scored.logprobs
        grads = self.policy.views(grad=True)
        combine = torch._foreach_copy_ if first else torch._foreach_add_
        combine(self.sums, [grads[name] for name in self.masters])
        self.policy.zero_grad()
        return scored

    def _loss(self, batch: MicroBatch, logprobs: Tensor, at: slice) -> Tensor:
        """The part of the loss that comes from the micro-batch's tokens `at`."""
        config = self.config
        old = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs[at]
        gain = objective.clipped_surrogate(logprobs - old, batch.advantages[at], config.clip)
        if config.importance_cap is not None:
            gain = gain * (old - batch.sampler_logprobs[at]).exp().clamp(max=config.importance_cap)
        if batch.reference_logprobs is not None:
            divergence = objective.k3_divergence(logprobs, batch.reference_logprobs[at])
            gain = gain - config.kl * divergence
        return -(gain * batch.weights[at]).sum()

    def _descend(self) -> float:
        """Takes an optimiser step. Returns the gradient's norm before clipping."""
        ranks.sum_(self.gradient)
        norm = torch.nn.utils.get_total_norm(self.sums, foreach=True).item()
        if not math.isfinite(norm):
            raise UserError(
                f"The gradient's norm is {norm}, so it was not applied: "
                "lower update.learning_rate, or scale the rewards down."
            )
        if norm > self.config.gradient_clip:
            self.gradient *= self.config.gradient_clip / norm
        self.optimizer.step()
        return norm

    def _measure(self, seen: list[tuple[MicroBatch, Scored]]) -> dict[str, float]:
        """Means over every token trained on, in every epoch and on every rank."""
        names = ["entropy", "logprob_gap", "clip_share"] + (["kl"] if self.config.kl else [])
        totals = torch.zeros(len(names) + 1, device=self.gradient.device)
        for batch, (logprobs, entropy) in seen:
            assert batch.old_logprobs is not None
            change = (logprobs - batch.old_logprobs).expm1()
            columns = [
                torch.ones_like(logprobs),
                entropy,
                (batch.old_logprobs - batch.sampler_logprobs).abs(),
                (change * batch.advantages.sign() > self.config.clip).float(),
            ]
            if batch.reference_logprobs is not None:
                columns.append(objective.k3_divergence(logprobs, batch.reference_logprobs))
            totals += torch.stack(columns).sum(dim=1)
        tokens, *sums = ranks.sum_(totals).tolist()
        return {name: total / tokens for name, total in zip(names, sums, strict=True) if tokens}

    def _clock(self) -> float:
        if self.gradient.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()


def _head_inputs(decoder: Decoder, batch: MicroBatch) -> tuple[Tensor, Tensor, Tensor]:
    # The backward pass of plain indexing adds in no fixed order on a CPU; index_select's does.
    hidden = decoder(batch.packed).index_select(0, batch.packed.predictors)
    return hidden, decoder.head, batch.packed.targets
