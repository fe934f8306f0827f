"""The sampler's and the trainer's log-probs against fp32, on real models."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM, SmolLM3Config

from drgrpo.config.update import UpdateConfig
from drgrpo.model.loading import load_model, load_tokenizer
from drgrpo.rollout.cache import pages_of_one_row
from drgrpo.rollout.scheduler import Scheduler
from drgrpo.update.losses import Objective
from drgrpo.update.plan import Demand, plan_memory
from drgrpo.update.start import engine_and_updater, weights_of

MODEL, GRANITE = "HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-4.0-350m"
QUESTIONS = [
    "A baker fills 7 trays with 12 rolls each and sells 30. How many are left? Think step by step.",
    "Explain why 91 is not a prime number.",
    "A train covers 150 km in 2.5 hours. How far does it go in 4 hours at the same speed?",
    "What is 15% of 240?",
]


@torch.no_grad()
def logprobs(model, vocab, prompt, completion):
    ids = torch.cat([completion.new_tensor(prompt), completion])[None]
    logits = model(ids).logits[0, len(prompt) - 1 : -1, :vocab].float()
    return logits.log_softmax(-1).gather(1, completion[:, None])[:, 0]


def eight_layers_of_smollm3():
    """With random weights, and any tokenizer that fits."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(SmolLM3Config(num_hidden_layers=8))
    model.bfloat16().float().save_pretrained("smollm3")
    load_tokenizer(MODEL).save_pretrained("smollm3")
    return "smollm3"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "long"),
    [(MODEL, False), (MODEL, True), (GRANITE, False), (None, False)],
    ids=["short", "8192-tokens-refilled", "granite", "smollm3"],
)
def test_both_err_little_more_than_transformers_does_in_bf16(name, long):
    name = name or eight_layers_of_smollm3()
    exact, tokenizer = load_model(name), load_tokenizer(name)
    rounded = load_model(name, dtype=torch.bfloat16)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS[: 1 if long else 4]]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    longest, size = max(map(len, prompts)), 2 if long else 8
    cap, count, config = 8192 - longest if long else 192, len(prompts) * size, UpdateConfig()
    plan = plan_memory(
        exact.config, Demand(len(prompts), count, longest, cap, config), exact.device
    )
    if long:  # the second row loses its pages three quarters of the way
        pages = pages_of_one_row(longest, cap) * 3 // 2
        plan = plan._replace(cache=plan.cache._replace(pages=pages))
    weights = weights_of(exact, config, exact.device)
    engine, updater = engine_and_updater(weights, Objective(config), plan, len(tokenizer), 1.0)
    evict = Scheduler._evict_newest
    with patch.object(Scheduler, "_evict_newest", autospec=True, side_effect=evict) as evictions:
        rollout = engine.generate(prompts, size, cap, ignore_eos=long)
    assert evictions.called == long

    rows = [(prompts[i // size], rollout.tokens[i, :n]) for i, n in enumerate(rollout.lengths)]
    right, theirs = (
        torch.cat([logprobs(each, len(tokenizer), *row) for row in rows])
        for each in (exact, rounded)
    )
    mask = torch.arange(cap, device="cuda") < rollout.lengths[:, None]
    ours, theirs = ((each - right).abs() for each in (rollout.logprobs[mask], theirs))
    scored_exactly = replace(rollout, logprobs=rollout.logprobs.masked_scatter(mask, right))
    rewards = (torch.arange(count) % 2.0).view(-1, size)
    trainer = updater.step(prompts, scored_exactly, rewards)["logprob_gap"]

    last = slice(-2000, None)  # of the long rows, what was drawn after the refill
    times = (
        ours.mean() / theirs.mean(),
        ours[last].mean() / theirs[last].mean(),
        trainer / theirs.mean(),
    )
    print(f"{len(right)} tokens; sampler, its last, and trainer over bf16:", *map(float, times))
    assert min(times) > 0 and max(times) <= 1.25
