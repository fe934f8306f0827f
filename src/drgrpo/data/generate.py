"""Short one-step word problems, easy enough for a 135M model to get some right on a CPU."""

import operator
import random

from drgrpo.data.problem import Problem
from drgrpo.errors import UserError

NAMES = ("Ana", "Ben", "Cara", "Dan", "Eva", "Finn", "Gus", "Hana", "Ivy", "Jon", "Kim", "Leo")
THINGS = ("apples", "books", "coins", "cards", "eggs", "pens", "shells", "stamps", "toys", "cups")
STORIES = (
    ("{name} has {a} {things} and gets {b} more. How many {things} now?", operator.add),
    ("{name} buys {a} red {things} and {b} blue {things}. How many in all?", operator.add),
    ("{name} has {a} {things} and gives away {b}. How many are left?", operator.sub),
    ("{name} had {a} {things} and lost {b}. How many are left?", operator.sub),
    ("{name} has {a} boxes with {b} {things} in each. How many {things} in all?", operator.mul),
)


def generate_problems(count: int, largest_number: int, seed: int) -> list[Problem]:
    """Problems with distinct questions. A larger count extends the same list."""
    pairs = (largest_number - 1) * (largest_number - 2) // 2
    possible = len(STORIES) * len(NAMES) * len(THINGS) * pairs
    if count > possible:
        raise UserError(
            f"numbers up to {largest_number} give only {possible:,} different problems, not "
            f"{count:,}: raise dataset.generated_largest_number or lower the sizes"
        )
    rng = random.Random(seed)
    problems: dict[str, Problem] = {}
    while len(problems) < count:
        story, operation = rng.choice(STORIES)
        b, a = sorted(rng.sample(range(2, largest_number + 1), 2))
        question = story.format(name=rng.choice(NAMES), things=rng.choice(THINGS), a=a, b=b)
        problems[question] = Problem(question, str(operation(a, b)))
    return list(problems.values())
