from statistics import fmean

import pytest
import torch
from datasets import Dataset

from drgrpo.errors import UserError
from drgrpo.integration import EngineRollout
from drgrpo.model.loading import load_model, load_tokenizer
from drgrpo.rollout import Engine

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Count."}]


def high_tokens(completion_ids, **_):
    return [fmean(token >= 160 for token in ids) for ids in completion_ids]


@pytest.fixture
def make_trainer(tiny_model_folder, monkeypatch):
    monkeypatch.setattr(trl.GRPOTrainer, "_send_telemetry", lambda self: None)

    def make(prompts=("One", "Two"), reward=high_tokens, peft_config=None, **settings):
        usual = {"num_generations": 8, "per_device_train_batch_size": 16, "max_steps": 8}
        usual |= {"max_completion_length": 6, "learning_rate": 1e-2, "use_cpu": True, "bf16": False}
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        return trl.GRPOTrainer(
            load_model(str(tiny_model_folder), device="cpu"),
            reward,
            trl.GRPOConfig("out", gradient_checkpointing=False, **usual | quiet | settings),
            Dataset.from_dict({"prompt": list(prompts)}),
            processing_class=load_tokenizer(str(tiny_model_folder)),
            peft_config=peft_config,
            rollout_func=EngineRollout(),
        )

    return make


def roll_out(trainer, prompts):
    return trainer.rollout_func(prompts, trainer)


def test_grpo_trainer_learns_through_the_engine(make_trainer):
    means = []

    def reward(**columns):
        means.append(fmean(rewards := high_tokens(**columns)))
        return rewards

    make_trainer([CHAT, CHAT[1:]], reward).train()
    assert means[0] < 0.7 < 0.9 < means[-1]


def test_log_probs_are_those_of_the_trainers_weights_and_temperature(make_trainer):
    trainer = make_trainer(temperature=0.7)
    roll_out(trainer, ["One"])
    with torch.no_grad():
        trainer.model.model.norm.weight.mul_(0.5)
        made = roll_out(trainer, ["One", "One", "Three", "Three"])
        for prompt, completion, logprobs in zip(*made.values(), strict=True):
            logits = trainer.model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 :]
            expected = (logits / 0.7).log_softmax(1)[range(len(completion)), completion]
            torch.testing.assert_close(torch.tensor(logprobs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("prompt", ["One", CHAT])
def test_prompts_are_the_tokens_that_trl_would_make(make_trainer, prompt):
    trainer = make_trainer([prompt], chat_template_kwargs={"tone": "Kindly"})
    trainer.processing_class.chat_template += "{{ tone }}"
    assert (
        roll_out(trainer, [prompt] * 2)["prompt_ids"] == trainer._tokenize_prompts([prompt] * 2)[0]
    )


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}])
def test_top_k_and_top_p_are_honoured(make_trainer, narrow):
    first, *others = roll_out(make_trainer(**narrow), ["One"] * 4)["completion_ids"]
    assert others == [first] * 3


def test_rows_end_with_the_trainers_stop_tokens(make_trainer):
    trainer = make_trainer()
    trainer.eos_token_ids = list(range(160))
    rows = roll_out(trainer, ["One"] * 8)["completion_ids"]
    assert min(map(len, rows)) < 6
    assert all(
        min(row[:-1], default=160) >= 160 and (row[-1] < 160 or len(row) == 6) for row in rows
    )


def test_rows_end_with_the_trainers_stop_strings(make_trainer):
    stops = list("abcdefghijklmnopqrstuvwxyz")
    trainer = make_trainer(generation_kwargs={"stop_strings": stops}, max_completion_length=20)
    texts = trainer.processing_class.batch_decode(roll_out(trainer, ["One"] * 8)["completion_ids"])
    assert any(text[-1] in stops for text in texts)
    assert not any(stop in text[:-1] for text in texts for stop in stops if "<|" not in text)


@pytest.mark.parametrize(("prompts", "shared"), [("aaaabbbb", (2, 4)), ("aabbbbcc", (4, 2))])
def test_a_group_shares_its_prompt(make_trainer, monkeypatch, prompts, shared):
    generate, seen = Engine.generate, []

    def noting(self, prompts, group_size, *args, **options):
        seen.append((len(prompts), group_size))
        return generate(self, prompts, group_size, *args, **options)

    monkeypatch.setattr(Engine, "generate", noting)
    trainer = make_trainer()
    made = roll_out(trainer, list(prompts))
    assert seen == [shared]
    assert "".join(trainer.processing_class.batch_decode(made["prompt_ids"])) == prompts


def test_draws_repeat_but_differ_by_call_step_rank_and_seed(make_trainer, monkeypatch):
    def draws(step=0, rank=0, calls=1, **settings):
        trainer = make_trainer(**settings)
        trainer.state.global_step = step
        monkeypatch.setattr(type(trainer.accelerator), "process_index", rank)
        return [str(roll_out(trainer, ["One"] * 2)["completion_ids"]) for _ in range(calls)]

    assert draws() == draws()
    assert len({*draws(calls=2), *draws(step=1), *draws(rank=1), *draws(seed=1)}) == 5


def test_settings_that_it_cannot_honour_are_named(make_trainer):
    trainer = make_trainer(min_p=0.1, repetition_penalty=1.1, generation_kwargs={"num_beams": 2})
    with pytest.raises(UserError, match="honour min_p, repetition_penalty, generation_kwargs:"):
        roll_out(trainer, ["One"])
    adapted = make_trainer(peft_config=pytest.importorskip("peft").LoraConfig())
    with pytest.raises(UserError, match="honour peft_config:"):
        roll_out(adapted, ["One"])
