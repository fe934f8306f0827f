"""`drgrpo compare`, on made-up runs."""

from pathlib import Path

import pytest

from drgrpo.audit import export as exporting
from drgrpo.errors import UserError
from drgrpo.evaluate.scores import summarise
from drgrpo.records.outcome import Outcome
from drgrpo.stages.compare import compare


@pytest.fixture
def finish(made_up):
    def record(name, rows, **changes):
        config = made_up.config.model_validate({"run": name, "steps": 0} | changes)
        made_up.stage("train", Outcome(details={"steps": 0}), config=config)
        if rows:
            files = {"before.jsonl": rows, "after.jsonl": rows}
            scores = Outcome(details=summarise(rows, rows))
            made_up.stage("evaluate", scores, files, ["train"], config=config)
        return config.run_folder

    return record


def test_it_gives_the_settings_and_the_paired_difference_of_runs_and_exports(
    finish, made_up, monkeypatch
):
    a = finish("a", made_up.rows(20, 4))
    b = finish("b", made_up.rows(20, 2), update={"kl": 0.04})
    expected = [
        "These differ, from A to B:",
        "  update.kl: 0.0 to 0.04",
        "The trained models, from A to B, paired on 20 test problems:",
        "  accuracy: 25.0% to 50.0%, +25.0 points (95%: +1.2 to +44.3)",
    ]
    assert compare(a, b)[2:] == expected
    monkeypatch.setattr(exporting, "render", lambda run, completions: "page")
    exporting.export(b, Path("kept"))
    assert compare(a, Path("kept"))[2:] == expected


def test_both_are_graded_by_todays_grader(finish, made_up):
    new = made_up.rows(1, 1)[0] | {"completion": "#### 5 or 6"}
    old = {key: value for key, value in new.items() if key != "grader"}
    assert summarise([old], [old])["after"]["lenient"]["accuracy"] == 100
    assert "accuracy: 0.0% to 0.0%" in compare(finish("a", [old]), finish("b", [new]))[-1]


def test_other_problems_are_named_and_only_shared_ones_are_paired(finish, made_up):
    rows = made_up.rows(20, 2)
    a, b, c = finish("a", rows[:10]), finish("b", rows[:3:-1]), finish("c", rows[10:])
    assert "differ: A has 10, B has 16, and 6 can be paired" in compare(a, b)[-3]
    assert "50.0% to 50.0%" in compare(a, b)[-1]
    assert "and 0 can be paired" in compare(a, c)[-1]


def test_only_rewards_that_mean_the_same_in_both_are_compared(finish, made_up):
    def rows(value, *names):
        rewards = {"reward": value, "rewards": dict.fromkeys(names, value)}
        return [row | rewards for row in made_up.rows(2, 1)]

    a, b = finish("a", rows(1, "brief", "rhyme")), finish("b", rows(3, "brief"))
    lines = [line.partition(",")[0] for line in compare(a, b)[-2:]]
    assert lines == ["  reward: 1.000 to 3.000", "  reward/brief: 1.000 to 3.000"]
    text = "\n".join(compare(a, finish("c", rows(3, "brief"), reward={"correct": 5})))
    assert "  reward:" not in text
    assert "reward/brief" in text and "The total reward is left out" in text


def test_an_unfinished_or_damaged_run_is_named(finish, made_up):
    a = finish("a", made_up.rows(2, 1))
    assert "evaluate has not finished in results/b" in compare(a, finish("b", []))[-1]
    with pytest.raises(UserError, match="no record of a finished training"):
        compare(a, Path("results"))
    (a / "evaluate/after.jsonl").write_text("{")
    with pytest.raises(UserError, match=r"after\.jsonl is damaged"):
        compare(a, a)
