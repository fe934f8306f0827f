"""A training step as one would first write it: `generate`, padded batches and whole logits."""

from typing import Any

import torch
from torch import Tensor

from drgrpo import objective
from drgrpo.bench.generate_systems import Generate
from drgrpo.bench.result import Result
from drgrpo.bench.rollouts import BRIEF
from drgrpo.bench.steps import Phases, a_weight, made_up_tokenizer, mixed_rewards, time_steps
from drgrpo.bench.timer import clock
from drgrpo.bench.timing import Timing, left_padded


def plain_step(timing: Timing) -> Result:
    task, settings = timing.task, timing.task.update
    model, reference = task.load(), task.load()
    tokenizer = made_up_tokenizer(model.config.vocab_size)
    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate)
    generate = Generate(model, task, resident=False)
    prompts = left_padded(task.row_prompts())[0].to(model.device)  # all of one length

    def step(seed: int, new_tokens: int = task.new_tokens) -> Phases:
        started = clock()
        tokens = generate(new_tokens, seed).tokens
        sampled = clock()
        rewards = torch.tensor(mixed_rewards(tokenizer.batch_decode(tokens)), device=model.device)
        advantages = objective.group_advantages(rewards.view(-1, task.group_size)).flatten()
        rewarded = clock()
        with torch.no_grad():
            old, frozen = _logprobs(model, prompts, tokens), _logprobs(reference, prompts, tokens)
        scored = clock()
        for _ in range(settings.epochs):
            new, mask = _logprobs(model, prompts, tokens), torch.ones_like(tokens)
            loss = objective.dr_grpo_loss(new, old, advantages, mask, new_tokens, settings.clip)
            (loss + settings.kl * objective.k3_divergence(new, frozen).mean()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.gradient_clip)
            optimizer.step()
            optimizer.zero_grad()
        return {
            "rollout": sampled - started,
            "reward": rewarded - sampled,
            "scoring": scored - rewarded,
            "update": clock() - scored,
        }

    step(0, min(BRIEF[1], task.new_tokens))
    return time_steps(timing, "plain_loop", a_weight(model), step)


def _logprobs(model: Any, prompts: Tensor, tokens: Tensor) -> Tensor:
    ids = torch.cat([prompts, tokens[:, :-1]], 1)
    logits = model(ids, use_cache=False, logits_to_keep=tokens.shape[1]).logits
    return logits.float().log_softmax(2).gather(2, tokens[:, :, None])[:, :, 0]
