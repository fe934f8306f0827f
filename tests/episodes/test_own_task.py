"""A task with a template of columns, a prefill, stop strings and its own scorer."""

import json
from pathlib import Path
from statistics import fmean

import pytest
from safetensors.torch import load_file

import drgrpo
from drgrpo.audit.findings import audit
from drgrpo.config.data import PromptConfig
from drgrpo.config.load import load_config
from drgrpo.data import read_problems
from drgrpo.data.mappings import as_problems
from drgrpo.data.prompts import encode_prompts
from drgrpo.episodes.saved import SavedPrompt
from drgrpo.evaluate.wording import in_words
from drgrpo.model.loading import load_tokenizer
from drgrpo.records.files import read_rows
from drgrpo.records.record import read_record
from drgrpo.stages.running import run_stage

STOPS = list("abcdefghijklmnopqrstuvwxyz")
SCORER = """
def solved(completions, completion_ids, numbers):
    assert all(text.startswith("<think>") for text in completions)
    return [1 if (ids[0] + each[0]) % 2 else 0.5 for ids, each in zip(completion_ids, numbers)]
"""
USER, OPENING = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}


def test_from_a_file_to_the_audit(tiny_model_folder):
    Path("mine.py").write_text(SCORER)
    rows = [{"numbers": [n, 2], "target": n + 2} for n in range(80)]
    Path("sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"preset": "cpu", "run": "own", "model": str(tiny_model_folder), "steps": 2}
    settings |= {"data": "sums.jsonl", "reward.accuracy": "mine.py:solved"}
    settings |= {"prompt": {"template": "{extra.numbers} to {extra.target}", "prefill": "<think>"}}
    settings |= {"rollout": {"stop": STOPS, "max_new_tokens": 12}, "update.learning_rate": 0.01}
    settings |= {"train": {"pass_at": 3, "keep_best": True, "validate_every": 1}}
    for stage in ("prepare_data", "train", "evaluate"):
        run_stage(load_config(settings | {"evaluation.pass_at": [1, 4]}), stage)

    run = Path("results/own")
    after, summary = read_rows(run / "evaluate/after.jsonl"), read_record(run / "evaluate").details
    said = [text.removeprefix("<think>") for row in after for text in row["samples"]]
    assert any(text[-1:] in STOPS for text in said)
    assert not any(stop in text[:-1] for text in said for stop in STOPS if "<|" not in text)
    assert all(row["finished"] for row in after if row["completion"][-1] in STOPS)
    right = fmean(row["rewards"]["solved"] == 1 for row in after)
    assert 0 < right < 1
    assert summary["after"]["own"]["accuracy"] == pytest.approx(100 * right)
    sampled = 100 * fmean(each for row in after for each in row["samples_right"])
    assert summary["after"]["avg_at"]["4"] == pytest.approx(sampled)
    assert summary["after"]["pass_at"]["1"] == pytest.approx(sampled)
    assert [s.name for s in in_words(summary)][:4] == ["accuracy", "avg@4", "pass@1", "pass@4"]
    assert audit(run) == []

    for row in read_rows(run / "train/metrics.jsonl"):
        assert row["validation_reward/solved"] == pytest.approx(
            (1 + row["validation_accuracy"]) / 2
        )
        assert 0 < row["validation_avg_at_k"] < row["validation_pass_at_k"]
    model, tokenizer = run / "train/model", load_tokenizer(str(tiny_model_folder))
    assert "stop_strings" not in (model / "generation_config.json").read_text()
    saved = SavedPrompt.read(model)
    assert saved.stop == tuple(STOPS)
    assert saved.text(tokenizer, numbers=[1, 2], target=3).endswith(
        "[1, 2] to 3<|im_end|>\n<|im_start|>assistant\n<think>"
    )


def test_keep_best_goes_by_the_scorer_and_not_by_the_reward(tiny_model_folder):
    def solved(completions, trainer_state):
        return [trainer_state.global_step == 1] * len(completions)

    def rising(completions, trainer_state):
        return [9 * trainer_state.global_step] * len(completions)

    problems = [{"question": "Why?"}]
    settings = {"model": str(tiny_model_folder), "steps": 2, "rollout.max_new_tokens": 2}
    settings |= {"reward": {"accuracy": "solved", "cut_off": None}}
    settings |= {"train": {"keep_best": True, "validate_every": 1}}
    drgrpo.fit(problems, rewards=[rising, solved], validation=problems, **settings)
    assert read_record(Path("results/python/train")).details["best_step"] == 1


@pytest.mark.parametrize(
    ("prompt", "settings", "text"),
    [
        ("Hi", {}, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<a>"),
        ([USER, OPENING], {}, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nWell, "),
        ("Hi", {"chat": False}, "Hi<a>"),
        ([USER, OPENING], {"chat": False}, "Hi\n\nWell, "),
    ],
)
def test_a_prefill_ends_the_prompt(tiny_model_folder, prompt, settings, text):
    tokenizer = load_tokenizer(str(tiny_model_folder))
    config = PromptConfig(template="{question}", prefill="<a>", **settings)
    (ids,) = encode_prompts(as_problems([{"prompt": prompt}], "problems"), tokenizer, config)
    assert tokenizer.decode(ids) == text


def test_rewards_find_a_chats_prefill_in_the_completion_alone(tiny_run):
    def reward(prompts, completions):
        seen = [(p, c[0]["content"][:6]) for p, c in zip(prompts, completions, strict=True)]
        return [each == ([USER], "Well, ") for each in seen]

    trained = tiny_run(
        problems=[{"prompt": [USER, OPENING]}], reward=reward, steps=1, validation=()
    )
    assert trained.metrics[-1]["reward/reward"] == 1


def test_a_whole_conversation_is_not_taken_for_a_prefill():
    Path("sft.jsonl").write_text(json.dumps({"messages": [USER, OPENING], "answer": 1}))
    with pytest.raises(drgrpo.UserError, match="give the answer away"):
        read_problems("sft.jsonl")


def test_weight_decay_shrinks_the_weights_by_its_share(tiny_run, tiny_model_folder):
    name = "model.norm.weight"
    start = load_file(tiny_model_folder / "model.safetensors")[name]
    plain, decayed = (
        load_file(tiny_run(steps=1, **{"update.weight_decay": d}).model / "model.safetensors")[name]
        for d in (0, 10)
    )
    assert (plain - decayed).tolist() == pytest.approx((start * 1e-3 * 10).tolist(), abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rollout.stop": ["a", ""]}, "rollout.stop.*at least 1"),
        ({"rollout.stop": None}, "rollout.stop.*quoted"),  # what YAML makes of a bare ####
        ({"rollout.stop": "[####, a]"}, "rollout.stop.*quoted"),
        ({"rollout.stop": [["a"]]}, "rollout.stop.*string"),
        ({"reward.accuracy": "solvd"}, r"'solvd', which names none of .* \(solved\)"),
        ({"reward.accuracy": "gone.py:solved"}, "reward.accuracy: there is no file"),
        ({"reward.accuracy": "mine.py"}, "reward.accuracy.*my_rewards.py:name"),
        ({"prompt.template": "{extra.nums}"}, r"problems\[0\]: .*'nums', .* \['numbers'\]"),
        ({"prompt.template": "Go."}, "must hold {question}, or a column"),
    ],
)
def test_mistakes_are_named_before_any_work(settings, message):
    def solved(completions): ...

    with pytest.raises(drgrpo.UserError, match=message):
        drgrpo.fit([{"numbers": [1]}], rewards=[solved], **settings)
    assert not Path("results").exists()
