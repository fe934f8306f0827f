from functools import partial
from math import nan

import pytest

from drgrpo.config.data import PromptConfig
from drgrpo.config.reward import RewardConfig
from drgrpo.data import Problem
from drgrpo.rewards.scoring import Rewards

COMPLETIONS = ["#### 4", "It is 4", "#### 5", "No idea", "#### 4"]
FINISHED = [True, True, True, True, False]


def score(functions=(), **settings):
    rewards = Rewards(RewardConfig(**settings), functions)
    return rewards([Problem("q", 4)] * 5, ["p"] * 5, COMPLETIONS, [[1]] * 5, FINISHED)


def constant(completions, value=2.0):
    return [value] * len(completions)


@pytest.mark.parametrize(
    ("settings", "total"),
    [
        ({}, [1, 1, 0, 0, 0]),
        ({"grading": "strict"}, [1, 0, 0, 0, 0]),
        ({"wrong_number": 0.1}, [1, 1, 0.1, 0, 0]),
        ({"wrong_number": 0.1, "grading": "strict"}, [1, 0, 0.1, 0, 0]),
        ({"correct": 2, "cut_off": -1}, [2, 2, 0, 0, -1]),
        ({"cut_off": None}, [1, 1, 0, 0, 1]),
    ],
)
def test_the_answer_reward(settings, total):
    assert score(**settings).total == total


def test_a_cut_off_completion_is_not_correct_and_earns_nothing_from_any_function():
    scores = score([constant])
    assert scores.parts["answer"] == [1, 1, 0, 0, 0]
    assert scores.total == [3, 3, 2, 2, 0]


def only_fives(completions):
    return [-1.0 if "5" in text else None for text in completions]


def exactly(values):
    return pytest.approx(values, nan_ok=True)


def test_a_completion_that_nothing_judged_has_no_reward_rather_than_zero():
    scores = score([only_fives], correct=0, cut_off=-2)
    assert scores.total == exactly([nan, nan, -1, nan, -2])
    assert scores.parts["only_fives"] == exactly([nan, nan, -1, nan, nan])
    assert scores.parts["answer"] == exactly([nan] * 5)


def test_one_verdict_is_enough_and_a_problem_with_no_answer_gets_none_built_in():
    problems = [Problem("q", 4), Problem("q", ""), Problem("q", "")]
    rewards = Rewards(RewardConfig(wrong_number=0.1), [only_fives])
    scores = rewards(problems, ["p"] * 3, ["4", "4", "5"], [[1]] * 3, [True] * 3)
    assert scores.total == exactly([1, nan, -1])


def test_a_function_that_is_only_logged_gives_no_verdict():
    rewards = Rewards(RewardConfig(correct=0), [only_fives, constant])
    rewards.functions["constant"].weight = 0
    scores = rewards([Problem("q", 4)] * 2, ["p"] * 2, ["4", "5"], [[1]] * 2, [True] * 2)
    assert scores.total == exactly([nan, -1])


@pytest.mark.parametrize(
    ("settings", "total"),
    [
        ({}, [-1, -3, -3, 2, 1, 0, -2, -2, -2]),
        ({"cut_off": 0}, [-1, -3, 0, 2, 1, 0, 0, 0, 0]),
    ],
)
def test_unless_its_reward_is_given_a_cut_off_row_beats_none_of_its_group(settings, total):
    rewards = Rewards(RewardConfig(**settings), [lambda: [-1, -3, 5, 2, 1, 5, -1, -2, None]])
    finished = [True, True, False] * 2 + [False] * 3
    scores = rewards([Problem("q", "")] * 9, ["p"] * 9, [""] * 9, [[1]] * 9, finished, group_size=3)
    assert scores.total == total


def test_a_penalty_for_a_wrong_number_cannot_be_dodged_by_rambling():
    assert score(wrong_number=-1).total == [1, 1, -1, 0, -1]


def test_functions_that_share_a_name_are_logged_apart():
    parts = score([constant, partial(constant, value=5)]).parts
    assert parts == {"answer": [1, 1, 0, 0, 0], "constant": [2] * 5, "constant_2": [5] * 5}


@pytest.mark.parametrize(
    ("template", "question", "marker", "total"),
    [
        (r"{question} Put it in \boxed{}.", "q", None, [0, 1, 0]),
        ("{question}", "q Use <answer> tags.", None, [0, 0, 1]),
        ("{question}", "q", None, [1, 0, 0]),
        (r"{question} Put it in \boxed{}.", "q", "hashes", [1, 0, 0]),
    ],
)
def test_strict_grading_looks_for_what_the_prompt_asks(template, question, marker, total):
    config, prompt = RewardConfig(grading="strict", marker=marker), PromptConfig(template=template)
    texts = ["#### 4", r"\boxed{4}", "<answer>4</answer>"]
    rewards = Rewards(config, prompt=prompt)
    assert rewards([Problem(question, 4)] * 3, ["p"] * 3, texts, [[1]] * 3, [1] * 3).total == total
