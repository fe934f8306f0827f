"""A task written for TRL's GRPOTrainer, whose data and reward functions train here unchanged.

Settings may follow on the command line: python examples/from_trl.py steps=30
"""

import random
import re
import sys

from datasets import Dataset

import drgrpo

SYSTEM = (
    "Think inside <reasoning> </reasoning> tags, then give the number inside <answer> </answer> "
    "tags, like this: <reasoning>2 + 3 = 5</reasoning> <answer>5</answer>"
)
TAGS = ["<reasoning>", "</reasoning>", "<answer>", "</answer>"]
LAYOUT = re.compile(r"<reasoning>.+?</reasoning>\s*<answer>.+?</answer>", re.DOTALL)


def word_problems(count, seed=0):
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        name = rng.choice(["Ada", "Omar", "Mei", "Tom"])
        things = rng.choice(["apples", "coins", "books", "shells"])
        had, found = rng.randint(1, 9), rng.randint(1, 9)
        question = f"{name} has {had} {things} and finds {found} more. How many are there now?"
        chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        rows.append({"prompt": chat, "answer": str(had + found)})
    return Dataset.from_list(rows)


def stated_answer(text):
    match = re.search(r"<answer>(.*?)</answer>", text, re.DOTALL)
    return match[1].strip() if match else ""


def right_answer(completions, answer, **kwargs):
    stated = [stated_answer(completion[0]["content"]) for completion in completions]
    return [2.0 * (given == wanted) for given, wanted in zip(stated, answer, strict=True)]


def whole_number(completions, **kwargs):
    return [0.5 * stated_answer(completion[0]["content"]).isdigit() for completion in completions]


def exact_layout(completions, **kwargs):
    texts = [completion[0]["content"].strip() for completion in completions]
    return [0.5 * bool(LAYOUT.fullmatch(text)) for text in texts]


def each_tag_once(completions, **kwargs):
    texts = [completion[0]["content"] for completion in completions]
    return [sum(text.count(tag) == 1 for tag in TAGS) / 4 for text in texts]


def uses_the_numbers(prompts, completions, **kwargs):
    """The share of the question's numbers that the completion mentions."""
    scores = []
    for prompt, completion in zip(prompts, completions, strict=True):
        asked = set(re.findall(r"\d+", prompt[-1]["content"]))
        used = set(re.findall(r"\d+", completion[0]["content"]))
        scores.append(0.25 * len(asked & used) / len(asked))
    return scores


dataset = word_problems(256)
reward_funcs = [right_answer, whole_number, exact_layout, each_tag_once, uses_the_numbers]

# In TRL: GRPOTrainer(model, reward_funcs, GRPOConfig(...), dataset).train()
settings = (
    {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "run": "from-trl",
        "steps": 16,
        "rollout": {"prompts": 4, "group_size": 8, "max_new_tokens": 48},
        "update": {"learning_rate": 2e-5},
        "reward": {
            "correct": 0,
            "cut_off": None,
        },  # as in TRL: these functions alone, on every text
    }
    | dict(argument.split("=", 1) for argument in sys.argv[1:])
)

trained = drgrpo.fit(dataset, rewards=reward_funcs, **settings)
print("Reward at each step:", *(f"{row['reward']:.2f}" for row in trained.metrics))
print("Model:", trained.model)
