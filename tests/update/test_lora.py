import json
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from drgrpo.audit.findings import audit
from drgrpo.config.load import beyond_preset, load_config
from drgrpo.config.update import UpdateConfig
from drgrpo.errors import UserError
from drgrpo.model.loading import eos_ids, load_model, load_tokenizer
from drgrpo.objective import dr_grpo_loss, group_advantages
from drgrpo.update.lora import LoraWeights
from drgrpo.update.losses import Objective
from drgrpo.update.passes import FusedPass
from drgrpo.update.plan import Passes
from drgrpo.update.updater import Updater
from drgrpo_kernels.training import reference

peft = pytest.importorskip("peft")
LORA = {"update.lora_rank": 4}
CPU = torch.device("cpu")


def moved(model, dtype=torch.float32, size=0.02):
    """Adapters whose B is not zero, so that A has a gradient."""
    weights = LoraWeights(model, dtype, CPU, rank=4, alpha=6, seed=0)
    weights.set(lambda name: size * torch.randn_like(weights.trained[name]))
    return weights


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama", "smollm3", "granitemoehybrid"])
def test_peft_reads_the_adapter_and_has_its_logits_and_gradient(
    tiny_model, tiny_model_folder, random_batch, family, by_hand
):
    weights, merged = moved(tiny_model(family)), tiny_model(family)
    weights.save(load_tokenizer(str(tiny_model_folder)), Path())
    theirs = peft.PeftModel.from_pretrained(tiny_model(family), ".", is_trainable=True)
    merged.load_state_dict(weights.whole(), strict=False)
    ids = torch.arange(20)[None]
    torch.testing.assert_close(merged(ids).logits, theirs(ids).logits, atol=1e-4, rtol=1e-4)
    assert (merged(ids).logits - tiny_model(family)(ids).logits).abs().max() > 0.01

    prompts, rollout, rewards = random_batch()
    objective = Objective(UpdateConfig(gradient_clip=1e9, micro_batch_tokens=30))
    updater = Updater(weights, objective, 320, 1.0, False, Passes(30))
    if by_hand:
        updater.forward = partial(FusedPass, reference)
    updater.step(prompts, rollout, rewards)

    rows = []
    for row, tokens in enumerate(rollout.tokens):
        logits = theirs(torch.cat([torch.tensor(prompts[row // 3]), tokens[:-1]])[None]).logits
        rows.append(logits[0, -7:].log_softmax(1)[torch.arange(7), tokens])
    logprobs, mask = torch.stack(rows), torch.arange(7) < rollout.lengths[:, None]
    dr_grpo_loss(logprobs, logprobs, group_advantages(rewards).flatten(), mask, 7).backward()
    expected = {name: each.grad for name, each in theirs.named_parameters() if each.requires_grad}
    ours = {f"base_model.model.{n}.default.weight": w.grad for n, w in weights.trained.items()}
    torch.testing.assert_close(ours, expected, atol=1e-6, rtol=1e-3)


def test_merging_starts_from_the_base_so_small_changes_add_up_in_bf16(tiny_model):
    weights = LoraWeights(tiny_model(), torch.bfloat16, CPU, rank=4, alpha=4, seed=0)
    name, start = "model.layers.0.mlp.up_proj", weights.policy.layers[0].gate_up.clone()
    for _ in range(200):  # each far under bf16's resolution
        weights.trained[f"{name}.lora_B"] += 2e-4
        weights.refresh()
    found, exact = weights.policy.views[f"{name}.weight"], weights.whole()[f"{name}.weight"]
    base = weights.reference.views[f"{name}.weight"]
    assert (found - exact).norm() < 0.1 * (exact - base).norm()
    assert torch.equal(weights.reference.layers[0].gate_up, start)
    assert weights.policy.embedding.data_ptr() == weights.reference.embedding.data_ptr()


def test_a_run_learns_and_saves_both_forms(tiny_run, tiny_model_folder):
    trained = tiny_run(steps=20, **LORA, **{"update.learning_rate": 5e-3})
    rewards = [row["reward"] for row in trained.metrics[1:]]
    assert sum(rewards[-4:]) > sum(rewards[:4]) + 2
    assert all(row["logprob_gap"] < 1e-4 for row in trained.metrics[1:])
    assert trained.metrics[1]["kl"] < 1e-8 < trained.metrics[-1]["kl"]
    assert audit("results/python") == []

    ids, adapter = torch.arange(20)[None], trained.model.with_name("adapter")
    merged = AutoModelForCausalLM.from_pretrained(trained.model)(ids).logits
    base = AutoModelForCausalLM.from_pretrained(tiny_model_folder)
    theirs = peft.PeftModel.from_pretrained(base, adapter)(ids).logits
    torch.testing.assert_close(merged, theirs, atol=1e-4, rtol=1e-4)

    again = tiny_run(model=str(adapter), run="on", steps=0, **LORA, **{"update.lora_alpha": 8})
    logits = AutoModelForCausalLM.from_pretrained(again.model)(ids).logits
    torch.testing.assert_close(logits, merged, atol=1e-4, rtol=1e-4)
    settings = json.loads((again.model.with_name("adapter") / "adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(tiny_model_folder)
    with pytest.raises(UserError, match=r"set update\.lora_rank to 4"):
        tiny_run(model=str(adapter), run="other", **{"update.lora_rank": 2})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_reference_of_an_adapter_is_that_adapter(tiny_model, dtype):
    name, first = "model.layers.0.mlp.up_proj.weight", moved(tiny_model())
    weights = LoraWeights(tiny_model(), dtype, CPU, rank=4, alpha=8, seed=1)
    weights.start_from(first._adapter())
    start = first.whole()[name].to(dtype)
    torch.testing.assert_close(weights.policy.views[name], start)
    weights.set(lambda each: 0.1 * torch.randn_like(weights.trained[each]))
    torch.testing.assert_close(weights.reference.views[name], start)
    error = weights.policy.views[name] - weights.whole()[name]
    assert error.norm() < 2 * torch.finfo(dtype).eps * start.float().norm()


def test_an_adapter_trains_on_with_no_kl_and_keeps_its_chat(tiny_run, tiny_model_folder):
    tokenizer, start = load_tokenizer(str(tiny_model_folder)), Path("start")
    start.mkdir()
    tokenizer.chat_template = "Be brief. " + tokenizer.chat_template
    model = load_model(str(tiny_model_folder))
    model.generation_config.eos_token_id = 77
    moved(model, size=0.1).save(tokenizer, start)

    trained = tiny_run(model="start", steps=2, **LORA)
    assert trained.metrics[1]["kl"] < 1e-8
    for folder in map(str, (trained.model, trained.model.with_name("adapter"))):
        assert load_tokenizer(folder).chat_template == tokenizer.chat_template
        assert eos_ids(load_model(folder)) == (0, 2, 77)


def test_a_stopped_run_resumes_bit_for_bit_from_a_small_checkpoint(tiny_run):
    whole = tiny_run(run="whole", **LORA).model
    stop = {"on_step": lambda row: row["step"] == 5 and signal.raise_signal(signal.SIGTERM)}
    with pytest.raises(UserError, match="Stopped after step 5"):
        tiny_run(**LORA, **stop)
    size = sum(file.stat().st_size for file in Path().glob("results/*/checkpoints/*/*5/*"))
    assert 0 < size < (whole / "model.safetensors").stat().st_size / 4
    seen = []
    resumed = tiny_run(**LORA, on_step=seen.append).model
    assert seen[0]["step"] == 6
    both = (load_file(folder / "model.safetensors") for folder in (resumed, whole))
    torch.testing.assert_close(*both, atol=0, rtol=0)


def test_the_default_rate_is_ten_times_the_presets():
    full, lora = (load_config({"preset": "gpu"} | each) for each in ({}, LORA))
    assert lora.update.learning_rate == pytest.approx(10 * full.update.learning_rate)
    chosen = load_config(
        {"preset": "gpu", "update.learning_rate": full.update.learning_rate} | LORA
    )
    assert load_config(beyond_preset(chosen)).update.learning_rate == full.update.learning_rate
