import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from drgrpo.errors import UserError
from drgrpo.model.loading import load_model, load_tokenizer
from drgrpo.model.saving import save_model
from drgrpo.model.shape import Shape
from drgrpo.rollout import Engine


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"layer_types": ["mamba", "attention"]}, "hybrid Granite, with Mamba layers"),
        ({"num_local_experts": 2, "num_experts_per_tok": 1}, "Granite with experts"),
    ],
)
def test_granites_other_variants_are_refused_by_name(tiny_model, change, named):
    with pytest.raises(UserError, match=named):
        Shape.of(tiny_model("granitemoehybrid", **change).config)


@pytest.mark.parametrize("family", ["smollm3", "granitemoehybrid"])
def test_a_saved_model_loads_in_transformers(tiny_model, tiny_model_folder, tmp_path, family):
    model, ids = tiny_model(family), torch.arange(20)[None]
    save_model(model, load_tokenizer(str(tiny_model_folder)), tmp_path)
    for read in (AutoModelForCausalLM.from_pretrained(tmp_path), load_model(str(tmp_path)).cpu()):
        assert torch.equal(read(ids).logits, model(ids).logits)


@pytest.mark.parametrize("name", ["ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM3-3B"])
@torch.no_grad()
def test_real_weights_give_transformers_logprobs_in_fp32(name):
    if name.endswith("3B") and not os.environ.get("LARGE_MODELS"):
        pytest.skip("downloads 6 GB and takes 20 of memory: set LARGE_MODELS=1")
    model, tokenizer = load_model(name, None, torch.bfloat16, "cpu"), load_tokenizer(name)
    chat = [{"role": "user", "content": "What is 12 + 30? Explain."}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    rollout = Engine(model, dtype=torch.float32).generate([prompt], 1, 12, ignore_eos=True)
    ids = torch.tensor([prompt + rollout.tokens[0].tolist()])
    model.float()  # only now, or there would be two copies in fp32
    logits = model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1, : len(tokenizer)]
    expected = logits.log_softmax(1).gather(1, rollout.tokens.T).T
    torch.testing.assert_close(rollout.logprobs, expected, atol=1e-3, rtol=0)
