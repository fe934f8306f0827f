"""One rollout's worth of learning.

The loss is called on whole [N, C] tables of log-probs, and gives each token's slope. Micro-batches
then carry those slopes back through the model, so their size changes nothing.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from drgrpo import ranks
from drgrpo.errors import UserError
from drgrpo.model.decoder import Decoder
from drgrpo.objective import k3_divergence
from drgrpo.rollout import Rollout
from drgrpo.rollout.backend import naming_the_fallback, training_sizes
from drgrpo.rollout.memory import Stretch
from drgrpo.update.batches import MicroBatch, micro_batches
from drgrpo.update.head import Head, Scored
from drgrpo.update.losses import Objective
from drgrpo.update.optimizers import Optimizer
from drgrpo.update.passes import AutogradPass, FusedPass, Pass
from drgrpo.update.plan import Passes
from drgrpo.update.weights import Weights
from drgrpo_kernels.training import reference
from drgrpo_kernels.training.check import checked_ops


@dataclass
class Tables:
    """Each is [N, C], with an entry for every token of this rank's rollout."""

    mask: Tensor  # of the sampled ones, which alone are scored
    advantages: Tensor
    sampler: Tensor  # log-probs, as are the next two
    old: Tensor  # the trainer's, before any weight moved; until it has scored them, the sampler's
    reference: Tensor
    slopes: Tensor
    shares: Tensor  # of the loss, which the KL penalty is weighted by


class Updater:
    def __init__(
        self,
        weights: Weights,
        objective: Objective,
        vocab_size: int,
        temperature: float,
        fused: bool,
        passes: Passes,
    ) -> None:
        self.weights, self.objective = weights, objective
        self.config = objective.config
        self.optimizer = Optimizer(weights.trained, objective.config)
        self._passes, self.micro_batch_tokens = passes, passes.tokens
        ops = reference
        if fused:
            with naming_the_fallback():
                ops = checked_ops(*training_sizes(weights.policy.shape))
        self.head = Head(ops, vocab_size, temperature, passes.chunk_tokens)
        self.forward: Callable[..., Pass] = partial(FusedPass, ops) if fused else AutogradPass
        self._stretch: Stretch | None = None

    def take_turns(self, size: int) -> Stretch:
        """From now on the gradient exists only during `step`, in the memory that this returns."""
        self.weights.gradient.untyped_storage().resize_(0)
        self._stretch = Stretch(size, self.weights.gradient.device)
        return self._stretch

    @torch.no_grad()
    def step(
        self, prompts: Sequence[list[int]], rollout: Rollout, rewards: Tensor
    ) -> dict[str, float]:
        """rewards is [B, G]. Under torchrun, each rank passes an equal share of the groups."""
        config, started = self.config, self._clock()
        tables = self._tables(rollout, rewards)
        groups = torch.arange(len(tables.mask), device=tables.mask.device).view(len(prompts), -1)
        rows = [
            groups[number :: config.minibatches].flatten() for number in range(config.minibatches)
        ]
        for part in rows:
            self._find_slopes(tables, part, tables.old)
            if config.kl:
                tables.shares[part] = self.objective.shares(tables.mask[part])
        with self._its_turn():
            metrics = self._learn(prompts, rollout, tables, rows)
        return metrics | {"seconds_update": self._clock() - started - metrics["seconds_scoring"]}

    @contextmanager
    def _its_turn(self) -> Iterator[None]:
        if self._stretch is None:
            yield
            return
        self.optimizer.allocate()  # or its state would lie in the borrowed memory
        gradient = self.weights.gradient
        with self._stretch.lent():
            gradient.untyped_storage().resize_(gradient.nbytes)
            try:
                yield
            finally:
                gradient.untyped_storage().resize_(0)

    def _learn(
        self, prompts: Sequence[list[int]], rollout: Rollout, tables: Tables, rows: list[Tensor]
    ) -> dict[str, float]:
        """`rows` are those of each minibatch."""
        config, minibatches = self.config, self._plan(prompts, rollout, tables)
        weight = self._entropy_weight(tables)

        scoring_started = self._clock()
        for number, minibatch in enumerate(minibatches):
            if number:  # the first is trained before any weight moves, which scores it
                self._score(self.weights.policy, minibatch, tables.old)
            if config.kl and self.weights.reference:
                self._score(self.weights.reference, minibatch, tables.reference)
        scoring = self._clock() - scoring_started

        norms, seen = [], []
        for turn in range(config.epochs * config.minibatches):
            part, minibatch = rows[turn % len(rows)], minibatches[turn % len(rows)]
            if turn:  # the weights have moved
                now = self._score(self.weights.policy, minibatch, tables.old.clone())
                self._find_slopes(tables, part, now)
            bonus = weight and weight / int(ranks.sum_(tables.mask[part].sum()))
            self.weights.gradient.zero_()
            seen += [
                (batch, self._backward(batch, tables, bonus, turn == 0)) for batch in minibatch
            ]
            norms.append(self._descend())

        return self._measure(seen, tables) | {
            "gradient_norm": statistics.fmean(norms),
            "seconds_scoring": scoring,
        }

    def _tables(self, rollout: Rollout, rewards: Tensor) -> Tables:
        mask = rollout.sampled
        sampler = rollout.logprobs.where(mask, 0)
        advantages = self.objective.advantages(torch.as_tensor(rewards).to(sampler))
        empty = (torch.zeros_like(sampler) for _ in range(3))
        return Tables(mask, advantages[:, None].expand_as(mask), sampler, sampler.clone(), *empty)

    def _entropy_weight(self, tables: Tables) -> float:
        """A sampled token's surprise estimates the entropy, before any pass has measured it."""
        bonus, target = self.config.entropy_bonus, self.config.entropy_target
        if not (bonus and target):
            return bonus
        totals = torch.stack([-tables.sampler.sum(), tables.mask.sum()])
        surprise, tokens = ranks.sum_(totals).tolist()
        return bonus * max(0, 1 - surprise / tokens / target)

    def _find_slopes(self, tables: Tables, rows: Tensor, logprobs: Tensor) -> None:
        arguments = tables.old[rows], tables.advantages[rows, 0], tables.mask[rows]
        tables.slopes[rows] = self.objective.slopes(logprobs[rows], *arguments)

    def _plan(
        self, prompts: Sequence[list[int]], rollout: Rollout, tables: Tables
    ) -> list[list[MicroBatch]]:
        """The micro-batches of each optimiser step. A group with no slope costs no pass."""
        config = self.config
        # Once the weights move, a user's loss may find a slope where it had none.
        may_gain_one = config.epochs * config.minibatches > 1 and not self.objective.is_ours
        needed = config.kl or config.entropy_bonus or may_gain_one
        sloped = tables.slopes.view(len(prompts), -1).any(dim=1).tolist()
        groups = [group for group in range(len(prompts)) if needed or sloped[group]]
        return [
            micro_batches(
                prompts,
                rollout,
                [group for group in groups if group % config.minibatches == number],
                self._passes,
            )
            for number in range(config.minibatches)
        ]

    def _score(self, decoder: Decoder, minibatch: list[MicroBatch], table: Tensor) -> Tensor:
        for batch in minibatch:
            hidden = self.forward(decoder, batch.packed).hidden
            table.put_(batch.places, self.head.logprobs(hidden, decoder.head, batch.packed.targets))
        return table

    def _backward(self, batch: MicroBatch, tables: Tables, bonus: float, first: bool) -> Scored:
        config, policy = self.config, self.weights.policy

        def with_token_terms(logprobs: Tensor, at: slice) -> Tensor:
            places = batch.places[at]
            slopes = tables.slopes.take(places)
            if config.importance_cap is not None:
                old = logprobs if first else tables.old.take(places)
                slopes *= (old - tables.sampler.take(places)).exp().clamp(max=config.importance_cap)
            if config.kl:
                with torch.enable_grad():
                    divergence = k3_divergence(
                        logprobs.requires_grad_(), tables.reference.take(places)
                    )
                    penalty = (config.kl * divergence * tables.shares.take(places)).sum()
                slopes += torch.autograd.grad(penalty, logprobs)[0]
            return slopes

        plain = not config.kl and config.importance_cap is None
        slopes = tables.slopes.take(batch.places) if plain else with_token_terms
        policy.recompute = batch.recompute
        done = self.forward(policy, batch.packed, self.weights)
        scored = self.head.backward(done, policy.head, batch.packed.targets, slopes, -bonus)
        if first:
            tables.old.put_(batch.places, scored.logprobs)
        return scored

    def _descend(self) -> float:
        """Takes an optimiser step. Returns the gradient's norm before clipping."""
        weights = self.weights
        ranks.sum_(weights.gradient)
        parts = [each.grad for each in weights.trained.values() if each.grad is not None]
        norm = torch.nn.utils.get_total_norm(parts, foreach=True).item()
        if not math.isfinite(norm):
            raise UserError(
                f"The gradient's norm is {norm}, so it was not applied: "
                "lower update.learning_rate, or scale the rewards down."
            )
        if norm > self.config.gradient_clip:
            weights.gradient *= self.config.gradient_clip / norm
        self.optimizer.step()
        weights.refresh()
        return norm

    def _measure(self, seen: list[tuple[MicroBatch, Scored]], tables: Tables) -> dict[str, float]:
        """Means over every token trained on, in every epoch and on every rank."""
        config = self.config
        names = ["entropy", "logprob_gap", "clip_share"] + (["kl"] if config.kl else [])
        totals = torch.zeros(len(names) + 1, device=tables.mask.device)
        if seen:
            columns = zip(*((batch.places, *scored) for batch, scored in seen), strict=True)
            places, logprobs, entropy = map(torch.cat, columns)
            old, sign = tables.old.take(places), tables.advantages.take(places).sign()
            limit = torch.where(sign > 0, config.clip_high or config.clip, config.clip)
            values = [
                torch.ones_like(logprobs),
                entropy,
                (old - tables.sampler.take(places)).abs(),
                ((logprobs - old).expm1() * sign > limit).float(),
                k3_divergence(logprobs, tables.reference.take(places)),
            ]
            totals += torch.stack(values[: len(totals)]).sum(dim=1)
        tokens, *sums = ranks.sum_(totals).tolist()
        return {name: total / tokens for name, total in zip(names, sums, strict=True) if tokens}

    def _clock(self) -> float:
        if self.weights.gradient.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()
