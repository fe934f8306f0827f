import re

import pytest

from drgrpo.data.generate import generate_problems
from drgrpo.errors import UserError


def test_answers_follow_from_the_questions():
    for problem in generate_problems(500, 12, seed=0):
        a, b = map(int, re.findall(r"\d+", problem.question))
        text = problem.question
        assert int(problem.answer) == (
            a - b if "left" in text else a * b if "each" in text else a + b
        )
        assert int(problem.answer) > 0
        assert max(a, b) <= 12


def test_the_seed_decides_the_problems():
    assert (
        generate_problems(50, 12, 0) == generate_problems(50, 12, 0) != generate_problems(50, 12, 1)
    )


def test_every_possible_problem_can_be_had_and_no_more():
    assert len({problem.question for problem in generate_problems(600, 3, 0)}) == 600
    with pytest.raises(UserError, match="generated_largest_number"):
        generate_problems(601, 3, 0)
