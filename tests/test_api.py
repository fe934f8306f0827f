import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import drgrpo
from drgrpo.data import Problem


def test_the_example_trains(tiny_model_folder, monkeypatch):
    example = Path(__file__).parents[1] / "examples" / "six_words.py"
    settings = [f"model={tiny_model_folder}", "steps=2", "reward.cut_off=null"]  # it seldom stops
    monkeypatch.setattr(sys, "argv", [example, *settings])
    trained = runpy.run_path(str(example))["trained"]
    assert [row["step"] for row in trained.metrics] == [1, 2]
    assert all(row["reward/six_words"] > 0 < row["gradient_norm"] for row in trained.metrics)
    assert (trained.model / "config.json").exists()


def test_the_task_written_for_trl_trains_on_its_own_functions_alone(tiny_model_folder, monkeypatch):
    example = Path(__file__).parents[1] / "examples" / "from_trl.py"
    settings = [f"model={tiny_model_folder}", "steps=1", "rollout.prompts=2"]
    monkeypatch.setattr(sys, "argv", [example, *settings])
    task = runpy.run_path(str(example))
    (row,) = task["trained"].metrics
    parts = [row[f"reward/{function.__name__}"] for function in task["reward_funcs"]]
    assert row["reward"] == pytest.approx(sum(parts))
    assert row["gradient_norm"] > 0


def test_countdown_holds_its_test_problems_out_and_scores_them(
    tiny_model_folder, monkeypatch, capsys
):
    example = Path(__file__).parents[1] / "examples" / "countdown.py"
    settings = [f"model={tiny_model_folder}", "steps=1", "rollout.max_new_tokens=1"]
    monkeypatch.setattr(sys, "argv", [example, *settings, "prompt.system=Add."])
    task = runpy.run_path(str(example))
    assert "accuracy" in capsys.readouterr().out
    kinds = {(*sorted(each["numbers"]), each["target"]) for each in task["problems"]}
    assert len(kinds) == len(task["problems"])
    said = ["9 - 3 + 1</answer>.", "9 + 3 + 1</answer>", "7</answer>", "9 - 3 + 1"]
    verdicts = task["solved"]([f"<answer>{text}" for text in said], [[1, 3, 9]] * 4, [7] * 4)
    assert verdicts == [True, False, False, False]


def test_rewards_see_the_questions_as_written_with_their_columns(tiny_model_folder):
    seen = set()

    def reward(prompts, answer, level, **_):
        seen.update(zip(prompts, answer, level, strict=True))
        return [0] * len(prompts)

    problems = [{"question": "1 - 1?", "answer": 0, "level": 1}, Problem("2?", "2", {"level": 2})]
    rollout = {"prompts": 2, "group_size": 2, "max_new_tokens": 2}
    drgrpo.fit(problems, rewards=[reward], model=str(tiny_model_folder), steps=1, rollout=rollout)
    assert seen == {("1 - 1?", "0", 1), ("2?", "2", 2)}


@pytest.mark.parametrize(
    ("problems", "settings", "message"),
    [
        ([], {}, "no problems"),
        ([("2 + 2?", 4)], {}, r"problems\[0\] is .*expected a Problem"),
        ([{"question": "Why?"}], {}, "Nothing can be rewarded"),
        ([{"question": "Which?", "options": ["up", "down"], "answer": "B"}], {}, "with choices"),
        ([Problem("2 + 2?", "4")], {"stepz": 1}, "unknown setting stepz"),
        ([Problem("2 + 2?", "4")], {"data": "generated"}, "drop the `data` setting"),
    ],
)
def test_mistakes_are_named_before_any_work(problems, settings, message):
    with pytest.raises(drgrpo.UserError, match=message):
        drgrpo.fit(problems, **settings)
    assert not Path("results").exists()


def test_importing_the_package_leaves_torch_alone():
    code = "import sys, drgrpo; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
