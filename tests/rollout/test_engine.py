import math

import pytest
import torch
from transformers import GenerationConfig

from drgrpo.errors import UserError
from drgrpo.model.loading import load_model, load_tokenizer
from drgrpo.rollout import Engine

PROMPTS = [[5, 9, 200, 17, 4, 33, 8], [11], [7, 7, 90], list(range(20, 61))]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
MODELS = {
    "qwen2": {"family": "qwen2"},
    "qwen2-yarn": {"family": "qwen2", "rope_parameters": YARN},
    "qwen3": {"family": "qwen3", "head_dim": 128},
    "smollm3": {"family": "smollm3"},
    "granite": {"family": "granitemoehybrid"},
    "llama3": {"family": "llama", "tie_word_embeddings": False, "rope_parameters": LLAMA3_ROPE},
}


def completions(rollout):
    return [row[:n].tolist() for row, n in zip(rollout.tokens, rollout.lengths, strict=True)]


def greedy_by_transformers(model, prompt, count):
    settings = GenerationConfig(do_sample=False, max_new_tokens=count)
    return model.generate(torch.tensor([prompt]), settings)[0, len(prompt) :].tolist()


@torch.no_grad()
def teacher_forced(model, prompt, completion, temperature=1.0, vocab=None):
    ids = torch.tensor([prompt + completion], device=model.device)
    logits = model(ids).logits[0, len(prompt) - 1 : -1, :vocab].float() / temperature
    return logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]


def with_fixed_logits(model, logits):
    """Every position gives these logits: the layers add nothing, and all embeddings are equal."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.model.embed_tokens.weight.fill_(1)
        model.model.norm.weight[0] = 1
        model.lm_head.weight[:, 0] = -60
        model.lm_head.weight[: len(logits), 0] = torch.tensor(logits)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_equal_transformers_with_unequal_prompts(tiny_model, name):
    model = tiny_model(**MODELS[name])
    rollout = Engine(model).generate(PROMPTS, 1, 20, temperature=0)
    assert completions(rollout) == [greedy_by_transformers(model, p, 20) for p in PROMPTS]


def test_greedy_tokens_equal_transformers_for_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = load_model(name, device="cpu"), load_tokenizer(name)
    chats = [[{"role": "user", "content": q}] for q in ("Say hi.", "What is 12 + 30? Be brief.")]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    rollout = Engine(model).generate(prompts, 1, 16, temperature=0)
    assert completions(rollout) == [greedy_by_transformers(model, p, 16) for p in prompts]


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_are_those_of_each_prompt_alone(tiny_model, name):
    model = tiny_model(**MODELS[name])
    rollout = Engine(model).generate(PROMPTS, 2, 12, temperature=0.7)
    for row, completion in enumerate(completions(rollout)):
        expected = teacher_forced(model, PROMPTS[row // 2], completion, 0.7)
        torch.testing.assert_close(
            rollout.logprobs[row, : len(completion)], expected, atol=1e-4, rtol=0
        )


def test_logprob_is_tempered(tiny_model):
    model = with_fixed_logits(tiny_model(tie_word_embeddings=False), [1.0, 0.0])
    rollout = Engine(model).generate([[3]], 8, 4, temperature=0.5)
    assert rollout.logprobs[rollout.tokens == 0].mean().item() == pytest.approx(-0.1269, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, 5), ({"top_k": 2}, 2), ({"top_p": 0.75}, 3), ({"top_k": 3, "top_p": 0.8}, 2)],
)
def test_top_k_and_top_p_keep_the_likeliest_tokens(tiny_model, options, kept):
    shares = [0.4, 0.3, 0.15, 0.1, 0.05]
    model = with_fixed_logits(tiny_model(tie_word_embeddings=False), list(map(math.log, shares)))
    rollout = Engine(model).generate([[3]], 64, 8, ignore_eos=True, **options)
    assert rollout.tokens.unique().tolist() == list(range(kept))
    torch.testing.assert_close(rollout.logprobs.exp(), torch.tensor(shares)[rollout.tokens])


def test_a_qwen_checkpoints_traits_are_respected(tiny_model_folder):
    model = load_model(str(tiny_model_folder), device="cpu")
    rollout = Engine(model).generate([[5, 6]], 128, 40, temperature=2.0)
    rows = completions(rollout)
    assert rollout.tokens.max() < 259, "rows that no token uses are never sampled"
    assert {row[-1] for row, done in zip(rows, rollout.finished, strict=True) if done} == {0, 2}
    assert not any({0, 2} & set(row[:-1]) for row in rows)
    assert len({row[0] for row in rows}) > 50, "neither its top-k of 20 nor the default of 50"
    expected = teacher_forced(model, [5, 6], rows[0], 2.0, vocab=259)
    torch.testing.assert_close(rollout.logprobs[0, : len(rows[0])], expected, atol=1e-4, rtol=0)
    past_end = torch.arange(40) >= rollout.lengths[:, None]
    assert past_end.any() and not rollout.logprobs[past_end].any()


def test_a_model_saved_without_a_tokenizer_keeps_its_whole_vocabulary(tiny_model, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    model = load_model(str(tmp_path), device="cpu")
    assert Engine(model).generate([[5]], 64, 4, temperature=3.0).tokens.max() > 300


def test_rows_get_the_same_tokens_however_they_are_batched(tiny_model):
    model = tiny_model()
    options = {"eos_ids": range(30)}
    whole = Engine(model, **options).generate(PROMPTS, 4, 16, seed=3)
    assert len(whole.lengths.unique()) > 3

    finished = []
    cramped = Engine(model, memory_gib=4 * 32 * 2048 / 2**30, **options)  # four pages
    queued = cramped.generate(PROMPTS, 4, 16, seed=3, on_progress=finished.append)
    assert torch.equal(queued.tokens, whole.tokens)
    assert sum(finished) == 16
    tail = cramped.generate(PROMPTS[2:], 4, 16, seed=3, first_row=8)
    assert torch.equal(tail.tokens, whole.tokens[8:])
    assert not torch.equal(cramped.generate(PROMPTS, 4, 16, seed=4).tokens, whole.tokens)


def test_the_next_rollout_uses_the_new_weights(tiny_model):
    model = tiny_model()
    engine = Engine(model)
    before = engine.generate(PROMPTS, 1, 8, temperature=0)
    model.load_state_dict(tiny_model(seed=1).state_dict())
    after = engine.generate(PROMPTS, 1, 8, temperature=0)
    assert completions(after) == [greedy_by_transformers(model, p, 8) for p in PROMPTS]
    assert completions(after) != completions(before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompts": []}, "at least one prompt"),
        ({"prompts": [[1], []]}, "Prompt 1"),
        ({"prompts": ["text"]}, "Prompt 0"),
        ({"prompts": [[{"role": "user", "content": "text"}]]}, "Prompt 0"),
        ({"prompts": torch.tensor([[1, 2]])}, "Prompt 0 .* list of ids"),
        ({"prompts": [[320]]}, "below 320"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": 10**6}, "limit of 32768"),
        ({"max_new_tokens": 600}, "holds 512 tokens"),
        ({"temperature": math.nan}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"seed": -1}, "seed"),
        ({"limits": [1, 5]}, "2 numbers from 1 to 4"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(tiny_model, change, message):
    request = {"prompts": [[1]], "group_size": 2, "max_new_tokens": 4} | change
    with pytest.raises(UserError, match=message):
        Engine(tiny_model(), memory_gib=2**-10).generate(**request)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_nan_weights_are_named(tiny_model, device):
    model = tiny_model().to(device)
    model.model.norm.weight.data[0] = math.nan
    with pytest.raises(UserError, match="not finite"):
        Engine(model).generate([[1]], 2, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["cute", "torch"])
@pytest.mark.parametrize("name", ["qwen2", "qwen3", "llama3", "smollm3", "granite"])
def test_on_a_gpu_logprobs_are_as_close_as_transformers_bf16(tiny_model, name, kernels):
    exact, rounded = (tiny_model(**MODELS[name]).cuda() for _ in range(2))
    rounded.bfloat16().model.rotary_emb = exact.model.rotary_emb
    engine = Engine(exact, kernels=kernels, eos_ids=range(8))
    rollout = engine.generate(PROMPTS, 20, 70, seed=1)
    assert torch.equal(engine.generate(PROMPTS, 20, 70, seed=1).tokens, rollout.tokens)
    ours = theirs = 0
    for row, completion in list(enumerate(completions(rollout)))[::3]:
        truth = teacher_forced(exact, PROMPTS[row // 20], completion)
        ours += (rollout.logprobs[row, : len(completion)] - truth).abs().sum()
        theirs += (teacher_forced(rounded, PROMPTS[row // 20], completion) - truth).abs().sum()
    assert ours < 1.5 * theirs


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["cute", "torch"])
def test_on_a_gpu_captured_graphs_see_new_weights_and_truncate(tiny_model, kernels):
    model = tiny_model(tie_word_embeddings=False).cuda()
    engine = Engine(model, kernels=kernels, eos_ids=[])
    engine.generate(PROMPTS, 300, 40, top_p=0.75)
    with_fixed_logits(model, list(map(math.log, [0.4, 0.3, 0.15, 0.1, 0.05])))
    assert engine.generate(PROMPTS, 300, 40, top_p=0.75).tokens.unique().tolist() == [0, 1, 2]


def test_a_card_older_than_ampere_is_pointed_to_the_torch_kernels(tiny_model, monkeypatch):
    from types import SimpleNamespace

    from drgrpo.model.shape import Shape
    from drgrpo.rollout.backend import require_kernels
    from drgrpo_kernels import library

    t4 = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: t4)
    library.card.cache_clear()
    with pytest.raises(UserError, match=r"Tesla T4 is sm_75.*kernels=torch"):
        require_kernels(Shape.of(tiny_model().config))
