"""Fresh sums from reasoning-gym, which get longer as the model gets them right.

It needs `pip install reasoning-gym`. Settings may follow: python examples/curriculum.py steps=30
"""

import sys

import reasoning_gym

import drgrpo

score_answer = reasoning_gym.get_score_answer_fn("chain_sum")


def source(step, count, metrics):
    """One more term for every three steps that earned over 0.6."""
    terms = 2 + sum(row["reward"] > 0.6 for row in metrics) // 3
    level = {"min_terms": terms, "max_terms": terms, "max_digits": 1}
    return reasoning_gym.create_dataset("chain_sum", size=count, seed=step * count, **level)


def solved(completions, answer, metadata, log_metric):
    log_metric("terms", metadata[0]["num_terms"])
    said = [text.removeprefix("The answer is").strip(" .\n") for text in completions]
    entries = [{"answer": a, "metadata": m} for a, m in zip(answer, metadata, strict=True)]
    return list(map(score_answer, said, entries))


def show(row):
    print(f"Step {row['step']}: {row['reward/terms']:.0f} terms, {row['accuracy']:.0%} right")


settings = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "run": "curriculum",
    "steps": 12,
    "prompt": {"prefill": "The answer is"},
    "rollout": {"stop": [".", "\n"], "max_new_tokens": 6},
    "reward": {"accuracy": "solved"},
} | dict(argument.split("=", 1) for argument in sys.argv[1:])

trained = drgrpo.fit(source, rewards=[solved], on_step=show, **settings)
