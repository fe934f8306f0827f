import pytest
import torch

from drgrpo.bench.ladder import make_task
from drgrpo.bench.plain_step import plain_step
from drgrpo.bench.steps import drgrpo_step, made_up_tokenizer, mixed_rewards, time_steps
from drgrpo.bench.timing import Task, Timing
from drgrpo.config import Config
from drgrpo.config.bench import BenchConfig
from drgrpo.config.update import UpdateConfig


@pytest.fixture
def timing(tiny_model_folder):
    task = Task(
        name="tiny",
        prompts=[[5, 6, 7], [8, 0, 10]],
        group_size=2,
        new_tokens=6,
        model=str(tiny_model_folder),
        top_p=0.95,
        update=UpdateConfig(epochs=2, kl=0.04),
    )
    yield Timing(system="step", task=task, settings=BenchConfig(repeats=1))
    torch.backends.cuda.enable_cudnn_sdp(True)


@pytest.mark.parametrize("system", [drgrpo_step, plain_step])
def test_a_step_is_split_into_phases_that_fit_inside_it(system, timing):
    result = system(timing)
    figures = {figure.measure: figure.value for figure in result.figures}
    phases = [result.phases[name] for name in ("rollout", "reward", "scoring", "update")]
    assert result.faults == []
    assert min(phases) > 0
    assert sum(phases) <= figures["train_step"]
    assert figures["update"] == sum(phases[2:])


def test_the_portable_step_is_shown_as_the_portable_engine(timing):
    timing.system = "drgrpo_portable_step"
    figures = {(figure.measure, figure.system) for figure in drgrpo_step(timing).figures}
    assert ("update", "drgrpo_portable") in figures


def test_lora_3b_is_a_capped_step_that_moves_its_adapter(timing):
    task = make_task(Config(), "lora_3b")
    assert (task.rows, task.new_tokens, task.memory_cap_gib) == (256, 320, 20)
    assert (task.architecture().num_hidden_layers, task.update.lora_rank) == (36, 16)
    timing.task.update = task.update
    assert drgrpo_step(timing).faults == []


def test_full_3b_is_the_same_work_with_no_adapter_or_cap():
    lora, full = (make_task(Config(), name).model_dump() for name in ("lora_3b", "full_3b"))
    assert {key for key in lora if lora[key] != full[key]} == {"name", "update", "memory_cap_gib"}
    assert (full["update"]["lora_rank"], full["memory_cap_gib"]) == (None, None)


def test_trl_takes_whole_steps_of_full_rows(timing, monkeypatch):
    pytest.importorskip("trl")
    from drgrpo.bench import trl_step

    seen = []

    def rewards(prompts, completions, completion_ids, **_):
        seen.append((sorted(set(prompts)), [len(ids) for ids in completion_ids]))
        return mixed_rewards(completions)

    monkeypatch.setattr(trl_step, "mixed_rewards", rewards)
    result = trl_step.trl_step(timing)
    assert result.faults == []
    assert result.figures[0].measure == "train_step"
    assert seen == [(["8 0 ba", "f g h"], [6] * 4)] * 2


def test_a_step_that_learns_nothing_is_a_fault(timing):
    result = time_steps(timing, "idle", torch.ones(1), lambda seed: {"scoring": 0, "update": 0})
    assert "did not move" in result.faults[0]


def test_every_token_is_read_back_from_its_text():
    tokenizer = made_up_tokenizer(320)
    assert tokenizer(tokenizer.decode(list(range(320))))["input_ids"] == list(range(320))
    assert tokenizer.eos_token_id == 320
