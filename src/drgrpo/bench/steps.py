"""Times a whole training step: rollout, reward, scoring and update."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from drgrpo.answers import is_correct
from drgrpo.bench.floors import step_floors
from drgrpo.bench.rollouts import repeat
from drgrpo.bench.timing import Result, Timing
from drgrpo.bench.workloads import WORKLOADS
from drgrpo.records.outcome import Figure
from drgrpo.rollout import Engine
from drgrpo.rollout.text import completion_texts
from drgrpo.train.update import Updater

Phases = dict[str, float]  # seconds for rollout, reward, scoring and update


def drgrpo_step(timing: Timing) -> Result:
    task = timing.task
    if task.memory_cap_gib and torch.cuda.is_available():
        share = task.memory_cap_gib * 2**30 / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0))
    model = task.load(torch.float32)
    tokenizer = made_up_tokenizer(model.config.vocab_size)
    engine = Engine(model)
    updater = Updater(model, task.update, model.config.vocab_size, 1.0, engine.dtype)

    def step(seed: int) -> Phases:
        started = clock()
        rollout = engine.generate(
            task.prompts,
            task.group_size,
            task.new_tokens,
            seed=seed,
            top_p=task.top_p,
            ignore_eos=True,
        )
        sampled = clock()
        rewards = torch.tensor(mixed_rewards(completion_texts(rollout, tokenizer)))
        rewarded = clock()
        metrics = updater.step(task.prompts, rollout, rewards.view(-1, task.group_size))
        return {
            "rollout": sampled - started,
            "reward": rewarded - sampled,
            "scoring": metrics["seconds_scoring"],
            "update": metrics["seconds_update"],
        }

    step(0)
    result = time_steps(timing, "drgrpo", model, step)
    if timing.ceilings and task.name in WORKLOADS:
        result.figures += step_floors(model.config, WORKLOADS[task.name], timing.ceilings)
    return result


def time_steps(timing: Timing, system: str, model: Any, step: Callable[[int], Phases]) -> Result:
    """`step` is warm, takes a seed, and returns its phases if it can tell them apart."""
    workload = timing.task.name
    watched = model.base_model.layers[0].mlp.up_proj.weight
    before = watched.detach().clone()
    timing.begin("time")
    steps: list[Phases] = []
    seconds = repeat(lambda: steps.append(step(len(steps) + 1)), timing.settings)

    result = Result(figures=[Figure.median("train_step", workload, system, "s", seconds)])
    if steps[0]:
        updates = [phases["scoring"] + phases["update"] for phases in steps]
        result.figures.append(Figure.median("update", workload, system, "s", updates))
        result.phases = {"system": system, "workload": workload} | {
            name: statistics.median(phases[name] for phases in steps) for name in steps[0]
        }
    if torch.cuda.is_available():
        peak = [torch.cuda.max_memory_allocated() / 2**30]
        result.figures.append(Figure.median("peak_memory", workload, system, "GiB", peak))
    if torch.equal(before, watched) or not watched.isfinite().all():
        result.faults.append("wrong output: the weights did not move, or are not finite")
    return result


def mixed_rewards(completions: list[str], **_: object) -> list[float]:
    """Grades each text, for the time that takes, and mixes every group, so none is skipped."""
    return [is_correct(text, "0") / 2 + row % 2 for row, text in enumerate(completions)]


def made_up_tokenizer(size: int) -> Any:
    """Spells one token in eight as a number and the rest as words, like a worked answer.

    Its EOS lies beyond the model's vocabulary, so no row stops.
    """
    letters = str.maketrans("0123456789", "abcdefghij")
    spelt = {str(token).translate(letters if token % 8 else {}): token for token in range(size)}
    words = Tokenizer(models.WordLevel(spelt, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")
    tokenizer.pad_token = "0"
    return tokenizer


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
