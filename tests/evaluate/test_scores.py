import subprocess
import sys

import pytest

from drgrpo.errors import UserError
from drgrpo.evaluate.rows import regrade
from drgrpo.evaluate.scores import headline_values, summarise
from drgrpo.evaluate.wording import in_words
from drgrpo.rewards.checkers import GRADER


def row(completion, finished=True, **more):
    cells = {
        "question": "q",
        "answer": "4",
        "completion": completion,
        "tokens": 3,
        "grader": GRADER,
    }
    return cells | {"finished": finished} | more


BEFORE = [row("so 2 +", finished=False), row("It is 5"), row("#### 4"), row("#### 3"), row("4")]
AFTER = [row("#### 4"), row("#### 4"), row("#### 9"), row("#### 3"), row("#### 4")]


def test_reports_both_gradings_and_their_gains():
    summary = summarise(BEFORE, AFTER)
    assert summary["before"]["strict"]["accuracy"] == pytest.approx(20)
    assert summary["before"]["lenient"]["accuracy"] == pytest.approx(40)
    assert summary["before"]["finished"] == pytest.approx(80)
    assert summary["after"]["lenient"] == pytest.approx(
        {"accuracy": 60, "low": 23.07, "high": 88.24}, abs=0.01
    )
    assert summary["gain"]["strict"]["points"] == pytest.approx(40)
    assert summary["gain"]["lenient"]["points"] == pytest.approx(20)


def test_splits_the_gain_by_how_the_first_completion_ended():
    assert summarise(BEFORE, AFTER)["breakdown"] == {
        "cut_off": {"problems": 1, "points": 20},
        "unformatted": {"problems": 2, "points": 20},
        "formatted": {"problems": 2, "points": -20},
    }


@pytest.mark.parametrize(
    ("text", "answer", "stood"),
    [
        ("So she has 4 pens, for 2 days", "4", True),
        ("That is $1,080.00 in 3 weeks", "1080", True),
        ("Each gets 24/2, and then 5", "24", True),
        (r"\frac{7}{2} of the 9", "3.5", True),
        ("She has 14, 40 or 4.5, so 9", "4", False),
        ("It is Paris, I think.\nOr Lyon", "paris", True),
        ("A Parisian knows.\nLyon", "paris", False),
    ],
)
def test_formatting_counts_a_gained_answer_that_stood_in_the_first_text(text, answer, stood):
    wrong, right = row(text, answer=answer), row(f"#### {answer}", answer=answer)
    summary = summarise([wrong, wrong, right, right], [right, wrong, wrong, right])
    assert summary["formatting"] == {"problems": stood, "points": 25 * stood}


def test_pairing_finds_a_gain_that_overlapping_intervals_hide():
    before, after = ([row(f"#### {4 if i < n else 0}") for i in range(200)] for n in (100, 112))
    summary = summarise(before, after)
    assert summary["after"]["lenient"]["low"] < summary["before"]["lenient"]["high"]
    assert summary["gain"]["lenient"]["low"] > 0


def rewarded(value, answer=""):
    return row("#### 4", answer=answer, reward=value, rewards={"answer": None, "mine": value})


def test_a_rewards_gain_is_paired_over_the_problems_with_both_values():
    before, after = ([*map(rewarded, values)] for values in ([0, 50, 90, None], [1, 52, 93, 14]))
    rewards = summarise(before, after)["rewards"]
    assert list(rewards) == ["reward", "reward/mine"]
    assert (rewards["reward"]["before"]["problems"], rewards["reward"]["after"]["mean"]) == (3, 40)
    assert rewards["reward/mine"]["gain"] == pytest.approx(
        {"mean": 2, "problems": 3, "low": -0.484, "high": 4.484}, abs=1e-3
    )


def test_a_reward_with_too_few_values_says_so():
    summary = summarise([rewarded(None)], [rewarded(2)])
    assert str(in_words(summary)[0]) == "reward: none to 2.000, no problem has both values"
    assert headline_values(summary) == {("reward", "after"): 2, ("reward/mine", "after"): 2}


def test_accuracy_leaves_out_problems_with_no_answer_unless_it_was_stored_with_them():
    rows = [rewarded(1, "4"), rewarded(1)]
    summary = summarise(rows, rows)
    assert (summary["with_answers"], summary["after"]["lenient"]["accuracy"]) == (1, 100)
    released = [row("#### 4"), row("#### 4", answer="")]
    assert summarise(released, released)["after"]["lenient"]["accuracy"] == 50


def test_stored_grades_are_ignored():
    forged = [old | {"strict": True, "lenient": True} for old in AFTER]
    assert summarise(BEFORE, forged) == summarise(BEFORE, AFTER)


def test_a_row_is_graded_by_its_own_marker():
    rows = [row(r"\boxed{4}", marker="boxed"), row("#### 4", marker="boxed")]
    assert summarise(rows, rows)["after"]["strict"]["accuracy"] == 50


def test_pass_at_k_is_graded_from_the_samples():
    rows = [row("", pass_at=[1, 4], samples=["4", "1", "2", "3"])]
    assert summarise(rows, rows)["after"]["pass_at"] == {"1": 25, "4": 100}


def test_refuses_other_problems_and_newer_rows():
    with pytest.raises(UserError, match="same problems"):
        summarise(BEFORE, AFTER[1:])
    with pytest.raises(UserError, match="newer"):
        summarise([row("4")], [row("4", format=2)])
    with pytest.raises(UserError, match="newer"):
        summarise([row("4")], [row("4", grader=GRADER + 1)])


@pytest.mark.parametrize(
    ("completion", "answer", "checker"),
    [("#### 4 or 5", "4", "builtin"), ("#### east", "seat", "math_verify")],
)
def test_a_row_that_names_no_grader_keeps_the_first_graders_verdict(completion, answer, checker):
    if checker == "math_verify":
        pytest.importorskip("math_verify")
    new = row(completion, answer=answer, checker=checker)
    old = {key: value for key, value in new.items() if key != "grader"}
    assert (regrade(old), regrade(new)) == ((True, True), (False, False))
    assert summarise([old], [old])["breakdown"]["formatted"]["problems"] == 1


def test_an_audit_needs_no_torch():
    code = "import sys, drgrpo.evaluate.scores, drgrpo.data; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("completion", "answer", "then"), [("#### )", ") }", True), ("#### (B)", "B", False)]
)
def test_a_row_of_the_second_grader_keeps_its_verdict(completion, answer, then):
    row = {"completion": completion, "answer": answer}
    assert regrade(row | {"grader": 2}) == (then, then)
    assert regrade(row | {"grader": 3}) == (not then, not then)


@pytest.mark.parametrize(("completion", "then"), [("12 cm", True), ("#### 12 meters", False)])
def test_a_row_of_the_second_grader_keeps_its_verdict_on_a_unit(completion, then):
    row = {"completion": completion, "answer": "12 m"}
    assert [regrade(row | {"grader": grader})[1] for grader in (2, 3)] == [then, not then]
