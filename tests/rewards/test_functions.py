import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from drgrpo.config.reward import RewardConfig
from drgrpo.config.task_files import reward_files
from drgrpo.data import Problem
from drgrpo.errors import UserError
from drgrpo.rewards.scoring import Rewards

PROBLEMS = [Problem("one?", 1, {"level": 10}), Problem("two?", 2, {"level": 20})]


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def load(source, **entry):
    Path("mine.py").write_text(source)
    return Rewards(RewardConfig(functions=[{"function": "mine.py:f", **entry}]))


def score(source, **entry):
    rewards = load(source, **entry)
    return rewards(PROBLEMS, ["p1", "p2"], ["#### 1", "oops"], [[5], [6, 7]], [True] * 2, step=3)


def returning(expression):
    return f"def f(prompts, completions, **kwargs):\n    return {expression}\n"


def test_the_total_is_weighted_and_each_part_is_not():
    scores = score(returning("[2, 4]"), weight=0.5)
    assert scores.total == [2, 2]
    assert scores.parts == {"answer": [1, 0], "f": [2, 4]}


@pytest.mark.parametrize(
    ("expression", "values"),
    [
        ("[len(text) for text in completions]", [6, 4]),
        ("[text == 'p2' for text in prompts]", [0, 1]),
        ("[len(ids) for ids in kwargs['completion_ids']]", [1, 2]),
        ("kwargs['level']", [10, 20]),
        ("[int(a) + int(s) for a, s in zip(kwargs['answer'], kwargs['solution'])]", [2, 4]),
        ("[kwargs['trainer_state'].global_step] * 2", [3, 3]),
        ("[None, 1]", [0, 1]),
        ("__import__('numpy').array([0.5, 1])", [0.5, 1]),
    ],
)
def test_functions_are_called_as_trl_calls_them(expression, values):
    assert score(returning(expression)).parts["f"] == values


def test_async_functions_and_logged_metrics():
    source = "async def f(log_metric):\n    log_metric('seen', 7)\n    return [1, 2]"
    assert score(source).parts == {"seen": [7, 7], "answer": [1, 0], "f": [1, 2]}


def test_a_function_written_for_chat_data_gets_messages_or_a_hint():
    source = returning("[len(completion[0]['content']) for completion in completions]")
    assert score(source, messages=True).parts["f"] == [6, 4]
    with pytest.raises(UserError, match="messages: true"):
        score(source)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            returning("[int(text[-1]) for text in completions]"),
            r"function f raised ValueError .* at mine\.py:2 on the completion 'oops' .* 'two\?'",
        ),
        (returning("[0, float('nan')]"), "function f returned nan for the completion 'oops'"),
        (returning("[float('inf'), 0]"), "function f returned inf for the completion '#### 1'"),
        (returning("['1', 0]"), "function f returned '1'"),
        (returning("[1]"), "not a list of 2 rewards"),
        (returning("1.0"), "not a list of 2 rewards"),
        ("def f(completions, levl): ...", "function f needs 'levl'.*level"),
        ("def g(): ...", "mine.py has no function f"),
        ("def f(:", r"importing mine\.py raised SyntaxError .*line 1"),
        ("import not_installed", "ModuleNotFoundError"),
    ],
)
def test_a_faulty_function_is_named_in_one_line(source, cause):
    with pytest.raises(UserError, match=cause) as caught:
        score(source)
    assert "\n" not in str(caught.value)


def test_a_bad_name_is_refused():
    with pytest.raises(ValidationError, match="must look like"):
        RewardConfig(functions=["mine.py"])
    with pytest.raises(UserError, match=r"no file .*gone\.py"):
        Rewards(RewardConfig(functions=["gone.py:f"]))


def test_an_edit_takes_effect_and_changes_the_fingerprint():
    assert [score(returning(f"[{n}, 0]")).parts["f"][0] for n in (1, 2)] == [1, 2]
    assert load("N = 1\ndef f(): ...").fingerprint != load("N = 2\ndef f(): ...").fingerprint


def test_a_functions_files_include_the_neighbours_that_it_imports():
    Path("my_task").mkdir()
    Path("my_task/scoring.py").write_text("import re\nfrom .scale import N\ndef f(): return [N]")
    Path("my_task/scale.py").write_text("N = 9")
    Path("my_task/unused.py").touch()
    config = RewardConfig(functions=["my_task.scoring:f"])
    assert reward_files(config) == [Path("my_task/scale.py"), Path("my_task/scoring.py")]
    assert Rewards(config)(PROBLEMS[:1], ["p"], [""], [[]], [True]).total == [9]
