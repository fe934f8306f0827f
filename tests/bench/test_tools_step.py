import runpy
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers.utils import get_json_schema

from drgrpo.bench import ladder, real, tools
from drgrpo.config import Config
from drgrpo.config.bench import BenchConfig
from drgrpo.model.loading import load_tokenizer
from drgrpo.rewards.scoring import Rewards
from drgrpo.rollout.decoding import Decoding
from drgrpo.rollout.memory import Stretch


def test_the_workload_is_the_examples_step(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["tools.py"])
    with patch("drgrpo.fit"), patch("drgrpo.score"):
        example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tools.py"))
    task = ladder.make_task(Config(), "tools")
    assert task.problems == [(p["question"], str(p["answer"])) for p in example["training"]]
    assert tools.parcels()[1] == example["records"]
    assert get_json_schema(tools.track) == get_json_schema(example["track"])
    assert example["settings"]["rollout"].items() <= real.recipe(task).rollout.model_dump().items()
    assert example["settings"]["model"] == task.model


@pytest.mark.parametrize("broken", [False, True])
def test_our_step_is_checked_on_its_last_turns(caller, monkeypatch, broken):
    monkeypatch.setattr(Rewards, "grade", lambda _, text, answer: len(text) % 2 == 1)
    monkeypatch.setattr(real, "Config", partial(Config, reward={"cut_off": None}))
    monkeypatch.setattr(real, "WARM_STEPS", 0)
    if broken:  # results never reach the cache

        def extend(self, row, tokens, whole=Decoding.extend):
            whole(self, row, tokens)
            self._scheduler.pages.grow(np.array([row.slot]), np.array([len(row.tokens)]))
            row.cached = len(row.tokens)

        def take(self, unwritten=Stretch.take):
            return unwritten(self).zero_()  # or what is read in their place may be NaN

        monkeypatch.setattr(Decoding, "extend", extend)
        monkeypatch.setattr(Stretch, "take", take)
    config = Config(bench=BenchConfig(tools_model=caller, repeats=1))
    (timing,) = ladder.make_timings(config, [("drgrpo_trainer", "tools")])
    timing.task = timing.task.model_copy(update={"per_step": 2, "group_size": 4})
    result = real.drgrpo_trainer(timing)
    assert (
        result.figures[0].model_dump().items() >= {"workload": "tools", "system": "drgrpo"}.items()
    )
    assert ["logprobs" in fault for fault in result.faults] == [True] * broken


def test_trl_gets_the_same_model_and_can_read_its_calls(tiny_model):
    from trl.chat_template_utils import parse_response

    model, ids = tiny_model("granitemoehybrid", head_dim=32), torch.arange(20)[None]
    torch.testing.assert_close(tools.as_plain_granite(model)(ids).logits, model(ids).logits)

    tokenizer = load_tokenizer(BenchConfig().tools_model)
    tokenizer.response_template = tools.RESPONSE_TEMPLATE
    call = {"type": "function", "function": {"name": "track", "arguments": {"parcel": "B"}}}
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call]}]
    render = partial(tokenizer.apply_chat_template, return_dict=False)
    prompt, whole = render(chat[:1], add_generation_prompt=True), render(chat)
    assert parse_response(tokenizer, whole[len(prompt) : -1], prompt)["tool_calls"] == [call]
