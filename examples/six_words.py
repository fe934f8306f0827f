"""Teaches a model to describe things in six words. The task has no answers, only a reward.

Settings may follow on the command line: python examples/six_words.py steps=30
"""

import sys

import drgrpo

THINGS = ["the sea", "a cat", "winter", "a train", "bread", "the moon", "a forest", "music"]


def six_words(completions, **_):
    """1 for exactly six words, and less the further off."""
    return [1 / (1 + abs(len(text.split()) - 6)) for text in completions]


problems = [{"question": f"Describe {thing} in six words."} for thing in THINGS]
settings = (
    {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "run": "six-words",
        "steps": 12,
        "rollout": {"prompts": 2, "group_size": 8, "max_new_tokens": 20},
        "update": {"learning_rate": 2e-5},
        "reward": {"cut_off": None},  # a completion that reaches the cap is scored like the rest
    }
    | dict(argument.split("=", 1) for argument in sys.argv[1:])
)

trained = drgrpo.fit(problems, rewards=[six_words], **settings)
print("Reward at each step:", *(f"{row['reward']:.2f}" for row in trained.metrics))
print("Model:", trained.model)
