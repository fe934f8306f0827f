"""Find a parcel that may have been relabelled. Each call of the tool tells what to ask next.

Settings may follow on the command line: python examples/tools.py train.max_minutes=2
"""

import json
import logging
import random
import sys
from itertools import pairwise, product

import drgrpo

rng = random.Random(0)
codes = ["".join(letters) for letters in product("BCDFGHJKLMNPQRSTVWXZ", repeat=4)]
rng.shuffle(codes)
records = {}


def track(parcel: str) -> str:
    """Looks up a parcel.

    Args:
        parcel: The parcel's code.
    """
    return records.get(parcel, "There is no such parcel.")


def problem(calls, hints=False):
    """The untrained model seldom calls twice, unless a hint tells it to."""
    labels, locker = [codes.pop() for _ in range(calls)], rng.randrange(100, 1000)
    for old, new in pairwise(labels):
        records[old] = f"Its new code is {new}." + f" Track {new} to find the locker." * hints
    records[labels[-1]] = f"It is in locker {locker}."
    return {"question": f"Which locker holds parcel {labels[0]}?", "answer": locker}


test, validation = ([problem(1 + n % 4) for n in range(size)] for size in (500, 200))
training = [problem(1 + n % 4, hints=n % 3 == 0) for n in range(8000)]

settings = {
    "model": "ibm-granite/granite-4.0-350m",
    "run": "tools",
    "steps": 60,
    "rollout": {"prompts": 64, "group_size": 16, "max_new_tokens": 256, "temperature": 1.0},
    "update": {"learning_rate": 5e-6, "entropy_bonus": 0},
    "train": {"validate_every": 10, "pass_at": None},
} | dict(argument.split("=", 1) for argument in sys.argv[1:])

logging.basicConfig(level=logging.INFO, format="%(message)s")
trained = drgrpo.fit(training, tools=[track], validation=validation, **settings)
print(scored := drgrpo.score(trained, test, tools=[track]))

rows = map(json.loads, (scored.folder / "after.jsonl").read_text().splitlines())
chained = [row["counts"]["turns"] > 2 for row in rows if row["lenient"]]
print(f"{sum(chained)} of {len(chained)} right episodes made two or more calls, one after another")
