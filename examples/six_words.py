"""Teaches a model to describe things in six words. The task has no answers, only a reward.

Settings may follow on the command line: python examples/six_words.py steps=30
"""

import sys

import drgrpo

THINGS = ["the sea", "a cat", "winter", "a train", "bread", "the moon", "a forest", "music"]


def six_words(completions, **_):
    """1 for six words, 0.5 for three or twelve. A ratio, so that one word is no easy win."""
    counts = [len(text.split()) for text in completions]
    return [min(count, 6) / max(count, 6) for count in counts]


problems = [{"question": f"Describe {thing} in six words."} for thing in THINGS]
settings = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "run": "six-words",
    "steps": 16,
    "rollout": {"prompts": 4, "group_size": 8, "max_new_tokens": 16},
    "update": {"learning_rate": 2e-5},
} | dict(argument.split("=", 1) for argument in sys.argv[1:])

trained = drgrpo.fit(problems, rewards=[six_words], **settings)
print("Reward at each step:", *(f"{row['reward']:.2f}" for row in trained.metrics))
print("Model:", trained.model)
