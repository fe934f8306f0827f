import sys

import pytest

from drgrpo.config.reward import RewardConfig
from drgrpo.data import Problem
from drgrpo.errors import UserError
from drgrpo.rewards.checkers import is_right
from drgrpo.rewards.scoring import Rewards


@pytest.mark.parametrize(
    ("completion", "reference", "lenient", "strict"),
    [
        (r"So \boxed{\frac{1}{\sqrt{2}}}", r"\frac{\sqrt{2}}{2}", True, True),
        (r"\boxed{(x+1)^2}", "$x^2 + 2x + 1$", True, True),
        (r"\boxed{\{2, 1\}}", r"Hence \boxed{\{1,2\}}.", True, True),
        (r"\boxed{(x+1)^2}", "x^2 + 1", False, False),
        (r"It comes to $2\pi$.", r"2\pi", True, False),
        ("#### 1/2", "0.5", True, False),
        ("The answer is 18 dollars a day.", "18", True, False),
        ("#### Step 1\nWe get $x + 1$.", "1 + x", True, False),
        ("", "1", False, False),
        (r"\boxed{2^{10}}", "1024", True, True),
        (r"\boxed{5!}", "120", True, True),
        (r"The answer is $\binom{5}{2}$ ways.", "10", True, False),
        (r"So there are $2^{10}$ of them.", "1024", True, False),
        (r"\boxed{\sqrt{2}}", "1.414214", True, True),
        (r"\boxed{0.333333}", r"\frac13", True, True),
        (r"\boxed{25\%}", "0.25", True, True),
        (r"\boxed{0.25}", r"25\%", True, True),
        (r"\boxed{b \cdot a}", "ab", True, True),
        (r"\boxed{west, east}", "east, west", True, True),
        (r"\boxed{\frac{1}{10^7}}", "0.0000001", True, True),
        (r"\boxed{\frac{1}{10^7}}", "0.0000002", False, False),
        (r"\boxed{(0.0000002, 1)}", "(0.0000001, 1)", False, False),
        ("It is 5 million.", "5", False, False),
        ("It is $3$ or $4$.", "4", False, False),
        ("It is $seat$.", "east", False, False),
        ("\\boxed{x+1}\nQuestion: Double $x$.\n\\boxed{2x}", "1+x", True, True),
    ],
)
def test_math_verify_compares_mathematics(completion, reference, lenient, strict):
    pytest.importorskip("math_verify")
    assert is_right(completion, reference, "math_verify", None) is lenient
    assert is_right(completion, reference, "math_verify", "boxed") is strict


def check(answer, **settings):
    problems = [Problem("a", answer), Problem("b", 4), Problem("c", answer)]
    Rewards(RewardConfig(**settings)).check(problems)


@pytest.mark.parametrize(
    "answer", ["2x+1", "2x - 1", "1-x", r"\frac{x}{2}", r"\sqrt2", "x^2", "(a-b)(c-d)", "3(n-1)"]
)
def test_formulas_stop_training_until_a_checker_is_chosen(answer, caplog):
    with pytest.raises(UserError, match=r"2 of 3 answers.* formulas: set reward\.checker=math_v"):
        check(answer)
    for settings in ({"checker": "builtin"}, {"checker": "math_verify"}, {"correct": 0}):
        check(answer, **settings)
    assert caplog.messages == []


@pytest.mark.parametrize(
    "answer", [["Paris", "paris"], [4], {"a": 4}, "a line\nmore", "long " * 60]
)
def test_references_that_cannot_be_matched_stop_training_by_default(answer, caplog):
    with pytest.raises(UserError, match=r"2 of 3 answers.*dataset\.answer_column"):
        check(answer)
    check(answer, correct=0)
    check(answer, checker="builtin")
    assert [message.startswith("2 of 3") for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    "answer",
    [
        *["Paris", "", "x-ray", "C++", "B-52", "(B)", r"\text{east}", r"\frac12", "7 (apples)"],
        *["2020-03-04", "} }", "[ ] )", "and/or", "[0, 1]"],
    ],
)
def test_other_references_need_no_checker(answer, caplog):
    check(answer, grading="strict")
    assert caplog.messages == []


def test_a_missing_checker_names_its_extra_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UserError, match="`math` extra"):
        Rewards(RewardConfig(checker="math_verify"))
