import json
import os
from functools import partial
from inspect import signature
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from drgrpo.bench import floors, ladder, real
from drgrpo.bench.timing import Task, Timing
from drgrpo.config import Config
from drgrpo.config.bench import BenchConfig
from drgrpo.errors import UserError
from drgrpo.model.loading import load_model
from drgrpo.model.shape import Shape
from drgrpo.rewards.scoring import Rewards
from drgrpo.rollout import Engine
from drgrpo.rollout.text import token_lists

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")


def real_timing(system, model, data="train.jsonl"):
    rows = [{"question": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(12)]
    Path("train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = Config(bench=BenchConfig(real_model=str(model), real_data=data, repeats=1))
    return ladder.make_timings(config, [(system, "real")])[0]


@pytest.fixture
def shrunk(tiny_model_folder, monkeypatch):
    """Makes a small `real` timing. Texts of odd length are rewarded, so that groups are mixed."""
    monkeypatch.setattr(Rewards, "grade", lambda _, text, answer: len(text) % 2 == 1)
    monkeypatch.setattr(real, "Config", partial(Config, reward={"cut_off": None}))
    monkeypatch.setattr(real, "WARM_STEPS", 1)

    def make(system):
        timing = real_timing(system, tiny_model_folder)
        timing.task = timing.task.model_copy(update={"per_step": 2, "group_size": 4})
        timing.task.new_tokens, timing.least_samples = 12, 2
        timing.ceilings = floors.Ceilings(1e13, 1e15)
        return timing

    yield make
    torch.backends.cuda.enable_cudnn_sdp(True)


@pytest.fixture
def requests(monkeypatch):
    """What every engine was asked for: prompts, group size, cap and temperature."""
    generate, seen = Engine.generate, []

    def noting(self, *args, **options):
        given = signature(generate).bind(self, *args, **options).arguments
        seen.append([given[n] for n in ("prompts", "group_size", "max_new_tokens", "temperature")])
        return generate(self, *args, **options)

    monkeypatch.setattr(Engine, "generate", noting)
    return seen


def test_real_is_ten_steps_of_512_rows(tiny_model_folder):
    timing = real_timing("drgrpo_trainer", tiny_model_folder)
    rollout = real.recipe(timing.task).rollout
    assert (timing.least_samples, rollout.prompts, rollout.group_size) == (10, 32, 16)
    assert (rollout.max_new_tokens, rollout.temperature, rollout.revisit) == (320, 0.8, 0)


def test_missing_data_or_a_missing_model_names_its_setting(tiny_model_folder):
    with pytest.raises(UserError, match=r"bench\.real_data"):
        real_timing("drgrpo_trainer", tiny_model_folder, "./absent.jsonl")
    with pytest.raises(UserError, match=r"bench\.real_model"):
        real.drgrpo_trainer(real_timing("drgrpo_trainer", Path("absent").absolute()))


def test_our_trainer_is_timed_and_checked(shrunk):
    result = real.drgrpo_trainer(shrunk("drgrpo_trainer"))
    figures = {(each.measure, each.system): each for each in result.figures}
    assert result.faults == []
    assert set(result.checks) == {"wrong_lengths", "likelihood", "logprobs"}
    assert result.phases["tokens_per_second"] > 0
    for measure in ("train_step", "update"):
        assert [len(figures[measure, name].samples) for name in ("drgrpo", "floor")] == [2, 2]


def test_a_trainer_that_samples_at_another_temperature_is_a_fault(shrunk, monkeypatch):
    generate = Engine.generate
    monkeypatch.setattr(Engine, "generate", lambda *a, **k: generate(*a, **k | {"temperature": 1}))
    assert "logprobs" in " ".join(real.drgrpo_trainer(shrunk("drgrpo_trainer")).faults)


def test_the_floor_counts_live_rows_and_mixed_groups():
    shape = Shape(1, 1, 1, 1, 1, 1, 3, 1e-6, qkv_bias=False)  # 7 weights, a head of 3, 2 cached
    lengths, rewards = torch.tensor([[1, 1], [3, 2]]), torch.tensor([[1.0, 1.0], [0.0, 1.0]])
    step = ([[0] * 5, [0] * 4], lengths, rewards)
    by_bytes = real._floor(shape, *step, floors.Ceilings(1, torch.inf))
    assert by_bytes["train_step"] == 2 * (3 * 10 + 2 * ((5 + 4) + (4 + 2 * 1) + (4 + 1 * 2)))
    by_flops = real._floor(shape, *step, floors.Ceilings(torch.inf, 1))
    assert by_flops["update"] == 6 * (7 * (4 + 5) + 3 * 5)
    assert by_flops["train_step"] == by_flops["update"] + 2 * 10 * (4 + 2 + 1)


def test_trl_gets_our_trainers_prompts_and_sampling_step_by_step(shrunk, requests):
    from drgrpo.bench import trl_step

    real.drgrpo_trainer(shrunk("drgrpo_trainer"))
    result = trl_step.trl_drgrpo(shrunk("trl_drgrpo"))
    assert result.faults == []
    assert [(each.measure, each.system) for each in result.figures] == [
        ("train_step", "trl_drgrpo"),
        ("update", "trl_drgrpo"),
    ]
    assert requests[:3] == requests[3:]


class StandInForVllm:
    """Loads the model from its path, and honours what decides a row's length and tokens."""

    def __init__(self, model, max_model_len, **settings):
        assert dist.is_initialized()
        self.model, self.longest = load_model(model), max_model_len
        self.reset_prefix_cache = lambda: None
        self.llm_engine = self.model_executor = self.driver_worker = self
        self.model_runner = SimpleNamespace(model=self)

    def load_weights(self, weights):
        self.model.load_state_dict(dict(weights), strict=False)

    def generate(self, prompts, sampling_params, use_tqdm):
        prompts, asked = [each["prompt_token_ids"] for each in prompts], sampling_params
        assert max(map(len, prompts)) + asked.max_tokens <= self.longest
        rollout = Engine(self.model, eos_ids=asked.stop_token_ids or range(160)).generate(
            prompts, 1, asked.max_tokens, asked.temperature, ignore_eos=asked.ignore_eos
        )
        for_one = {0: SimpleNamespace(rank=1, logprob=-1.0)}
        rows = [
            SimpleNamespace(token_ids=r, logprobs=[for_one] * len(r)) for r in token_lists(rollout)
        ]
        return [SimpleNamespace(prompt_token_ids=None, outputs=[row]) for row in rows]


@pytest.mark.parametrize("fixed", [True, False])
def test_trl_with_vllm_makes_rows_of_the_right_length(shrunk, fixed):
    from drgrpo.bench import trl_vllm

    timing = shrunk("trl_vllm")
    if fixed:
        task = {"prompts": [[5, 6], [7, 8]], "group_size": 2, "new_tokens": 6}
        timing = Timing(system="trl_vllm", task=Task(name="tiny", model=timing.task.model, **task))
    stand_ins = {"LLM": StandInForVllm, "SamplingParams": SimpleNamespace}
    stand_ins["is_vllm_available"] = lambda min_version=None: min_version is None
    with (
        patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"),
        patch.multiple(trl_vllm.vllm_generation, create=True, **stand_ins),
    ):
        try:
            result = trl_vllm.trl_vllm(timing)
        finally:
            dist.destroy_process_group()
    assert result.faults == []
    assert result.checks["wrong_lengths"] == {"error": 0, "limit": 0}
