"""The sampler's and the trainer's log-probs against fp32, on a real model."""

from dataclasses import replace

import pytest
import torch

from drgrpo.config.update import UpdateConfig
from drgrpo.errors import UserError
from drgrpo.model.loading import load_model, load_tokenizer
from drgrpo.train.setup import engine_and_updater, weights_of
from drgrpo.update.losses import Objective

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTIONS = [
    "A baker fills 7 trays with 12 rolls each and sells 30. How many are left? Think step by step.",
    "Explain why 91 is not a prime number.",
    "A train covers 150 km in 2.5 hours. How far does it go in 4 hours at the same speed?",
    "What is 15% of 240?",
]


@torch.no_grad()
def logprobs(model, prompt, completion):
    ids = torch.cat([completion.new_tensor(prompt), completion])[None]
    logits = model(ids).logits[0, len(prompt) - 1 : -1].float()
    return logits.log_softmax(-1).gather(1, completion[:, None])[:, 0]


@pytest.mark.gpu
def test_both_err_little_more_than_transformers_does_in_bf16():
    try:
        exact, tokenizer = load_model(MODEL), load_tokenizer(MODEL)
    except UserError as error:
        pytest.skip(str(error))
    rounded = load_model(MODEL, dtype=torch.bfloat16)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    weights = weights_of(exact, UpdateConfig(), exact.device)
    engine, updater = engine_and_updater(weights, Objective(UpdateConfig()), len(tokenizer), 1.0)
    rollout = engine.generate(prompts, 8, 192)

    rows = [(prompts[i // 8], rollout.tokens[i, :n]) for i, n in enumerate(rollout.lengths)]
    right, theirs = (torch.cat([logprobs(each, *row) for row in rows]) for each in (exact, rounded))
    mask = torch.arange(rollout.tokens.shape[1], device="cuda") < rollout.lengths[:, None]
    sampler, theirs = ((each - right).abs().mean() for each in (rollout.logprobs[mask], theirs))
    scored_exactly = replace(rollout, logprobs=rollout.logprobs.masked_scatter(mask, right))
    rewards = (torch.arange(32.0) % 2).view(4, 8)
    trainer = updater.step(prompts, scored_exactly, rewards)["logprob_gap"]

    print(f"{len(right)} tokens: sampler {sampler:.4f}, trainer {trainer:.4f}, bf16 {theirs:.4f}")
    assert min(sampler, trainer) > 0 and max(sampler, trainer) <= 1.25 * theirs
