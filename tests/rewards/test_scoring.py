from functools import partial

import pytest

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
    assert scores.correct == [True, True, False, False, False]
    assert scores.total == [3, 3, 2, 2, 0]


def test_functions_that_share_a_name_are_logged_apart():
    parts = score([constant, partial(constant, value=5)]).parts
    assert parts == {"answer": [1, 1, 0, 0, 0], "constant": [2] * 5, "constant_2": [5] * 5}


def test_the_fingerprint_follows_a_passed_functions_code():
    def fingerprint(function):
        return Rewards(RewardConfig(), [function]).fingerprint

    assert fingerprint(constant) == fingerprint(constant) != fingerprint(score)
    assert fingerprint(partial(constant, value=1)) != fingerprint(partial(constant, value=3))
    assert fingerprint(eval("lambda: [1]")) != fingerprint(eval("lambda: [2]"))
