"""The sampler and the trainer score the same tokens by different kernels. They must agree."""

import pytest
import torch

from drgrpo.config.update import UpdateConfig
from drgrpo.errors import UserError
from drgrpo.model.loading import load_model, load_tokenizer
from drgrpo.rollout import Engine
from drgrpo.train.update import Updater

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
def test_the_gap_is_within_twice_that_of_transformers_bf16_to_its_fp32():
    try:
        exact, tokenizer = load_model(MODEL), load_tokenizer(MODEL)
    except UserError as error:
        pytest.skip(str(error))
    rounded = load_model(MODEL, dtype=torch.bfloat16)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    engine = Engine(exact)
    rollout = engine.generate(prompts, 8, 192)

    rows = [(prompts[i // 8], rollout.tokens[i, :n]) for i, n in enumerate(rollout.lengths)]
    theirs = torch.cat([logprobs(rounded, *row) - logprobs(exact, *row) for row in rows]).abs()
    updater = Updater(exact, UpdateConfig(), len(tokenizer), 1.0, engine.dtype)
    ours = updater.step(prompts, rollout, (torch.arange(32.0) % 2).view(4, 8))["logprob_gap"]
    print(f"{len(theirs)} tokens: sampler to trainer {ours:.4f}, bf16 to fp32 {theirs.mean():.4f}")
    assert 0 < ours <= 2 * theirs.mean()
