"""The `tools` workload: a step of examples/tools.py, and what TRL needs to take it.

TRL gets the same function, problems and sampling, and two things that it lacks for Granite 4.0.
"""

import random
from collections.abc import Callable
from functools import cache
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor

from drgrpo.bench.timing import Sample, Task
from drgrpo.config.update import UpdateConfig

NAME = "tools"
HELD_OUT, TRAINING = (500, 200), 8000
# The first: how to read Granite's calls.
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|start_of_role|>assistant<|end_of_role|>",
    "fields": {
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<|end_of_text|>", "content": "text"},
    },
}


def track(parcel: str) -> str:
    """Looks up a parcel.

    Args:
        parcel: The parcel's code.
    """
    return parcels()[1].get(parcel, "There is no such parcel.")


@cache
def parcels() -> tuple[list[tuple[str, str]], dict[str, str]]:
    """The example's training problems, and what its tool says of each code."""
    rng, problems, records = random.Random(0), [], {}
    codes = ["".join(letters) for letters in product("BCDFGHJKLMNPQRSTVWXZ", repeat=4)]
    rng.shuffle(codes)
    for size in (*HELD_OUT, TRAINING):
        for n in range(size):
            labels, locker = [codes.pop() for _ in range(1 + n % 4)], rng.randrange(100, 1000)
            hints = size == TRAINING and n % 3 == 0
            for old, new in pairwise(labels):
                hint = f" Track {new} to find the locker." * hints
                records[old] = f"Its new code is {new}.{hint}"
            records[labels[-1]] = f"It is in locker {locker}."
            problems.append((f"Which locker holds parcel {labels[0]}?", str(locker)))
    return problems[-TRAINING:], records


def make_task(model: str) -> Task:
    return Task(
        name=NAME,
        prompts=[],
        problems=parcels()[0],
        per_step=64,
        group_size=16,
        new_tokens=256,
        model=model,
        update=UpdateConfig(learning_rate=1e-8),  # so that every step samples the start model
    )


def tools_of(task: Task) -> list[Callable[..., str]]:
    if task.name != NAME:
        return []
    parcels()  # now, or a thousand threads would each make them
    return [track]


def as_plain_granite(model: Any) -> Any:
    """The second: the same weights in Granite 3's classes, which compute the same.

    With transformers 5.13 or later, vLLM 0.26 takes a dense Granite 4.0 for a Mamba hybrid.
    """
    from transformers import GraniteConfig, GraniteForCausalLM

    known = GraniteConfig().to_dict().keys() - {"model_type", "architectures"}
    settings = {name: value for name, value in model.config.to_dict().items() if name in known}
    settings["intermediate_size"] = model.config.shared_intermediate_size
    weights: dict[str, Tensor] = {}
    for name, weight in model.state_dict().items():
        layer, stacked, _ = name.partition("shared_mlp.input_linear")
        if stacked:
            gate, up = weight.chunk(2)
            weights |= {f"{layer}mlp.gate_proj.weight": gate, f"{layer}mlp.up_proj.weight": up}
        else:
            weights[name.replace("shared_mlp.output_linear", "mlp.down_proj")] = weight
    with model.device:
        plain = GraniteForCausalLM(GraniteConfig(**settings))
    plain.load_state_dict(weights)
    return plain


def last_turns(task: Task, sample: Sample) -> tuple[Task, Sample]:
    """To be checked: each episode's last turn, which rests on all before it, as a row of its own.

    A turn opens after the token that ends the prompt.
    """
    asked, turns, logprobs, limits = [], [], [], []
    for row, length in enumerate(sample.lengths.tolist()):
        prompt, ids = task.prompts[row // task.group_size], sample.tokens[row, :length].tolist()
        start = max((at + 1 for at, token in enumerate(ids) if token == prompt[-1]), default=0)
        if start < length:
            asked.append(prompt + ids[:start])
            turns.append(ids[start:])
            limits.append(task.new_tokens - start)
            if sample.logprobs is not None:
                logprobs.append(sample.logprobs[row].roll(-start))
    changes = {"prompts": asked, "lengths": limits, "group_size": 1, "per_step": None}
    given = torch.stack(logprobs) if logprobs else None
    return task.model_copy(update=changes), Sample.of(turns)._replace(logprobs=given)
