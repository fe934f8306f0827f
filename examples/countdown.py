"""Countdown: add and subtract three numbers, each once, to make a target.

Settings may follow on the command line: python examples/countdown.py train.max_minutes=2
"""

import itertools
import logging
import random
import re
import sys

import drgrpo

SYSTEM = """Add and subtract the numbers, each once, to make the target. Reply like this:
Numbers: [2, 5, 7]. Target: 4.
<answer>2 - 5 + 7</answer>
Numbers: [9, 3, 1]. Target: 11.
<answer>9 + 3 - 1</answer>"""


def solved(completions, numbers, target):
    def is_right(text, numbers, target):
        found = re.match(r"<answer>([0-9]+(?:[-+][0-9]+)*)</answer>", text.replace(" ", ""))
        terms = [int(term) for term in re.findall(r"-?[0-9]+", found[1])] if found else []
        return sorted(map(abs, terms)) == sorted(numbers) and sum(terms) == target

    return list(map(is_right, completions, numbers, target))


# Each set of numbers has each target once, so no held-out problem is trained on in another order.
rng = random.Random(0)
problems = [
    {"numbers": rng.sample([a, b, c], 3), "target": target}
    for a, b, c in itertools.combinations(range(1, 21), 3)
    for target in sorted({a + b + c, b + c - a, a + c - b, abs(a + b - c)} - {0})
]
rng.shuffle(problems)
test, validation, training = problems[:500], problems[500:700], problems[700:]

template = "Numbers: {extra.numbers}. Target: {extra.target}."
settings = {
    "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "run": "countdown",
    "steps": 150,
    "prompt": {"system": SYSTEM, "template": template, "prefill": "<answer>"},
    "rollout": {"stop": ["</answer>"], "max_new_tokens": 20, "temperature": 1.0},
    "reward": {"accuracy": "solved"},
} | dict(argument.split("=", 1) for argument in sys.argv[1:])

logging.basicConfig(level=logging.INFO, format="%(message)s")
trained = drgrpo.fit(training, rewards=[solved], validation=validation, **settings)
print(drgrpo.score(trained, test, rewards=[solved]))
