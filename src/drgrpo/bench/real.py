"""The `real` workload: a training step as users pay for it, and our own trainer taking it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from drgrpo.bench import floors, tools
from drgrpo.bench.result import Ceilings, Result
from drgrpo.bench.steps import Steps, a_weight
from drgrpo.bench.timer import timed
from drgrpo.bench.timing import Sample, Task, Timing
from drgrpo.config import Config
from drgrpo.config.data import PromptConfig
from drgrpo.config.training import RolloutConfig
from drgrpo.data import Problem
from drgrpo.episodes.environments import Environments
from drgrpo.errors import UserError
from drgrpo.model.loading import eos_ids
from drgrpo.model.shape import Shape
from drgrpo.records.outcome import Figure
from drgrpo.rollout import Rollout
from drgrpo.train.loop import Passed, Trainer, short_collections
from drgrpo.train.order import Order

WARM_STEPS = 3  # their sizes differ, and the first compiles


def recipe(task: Task) -> Config:
    assert task.model
    try:
        task.architecture()
    except UserError as error:
        raise UserError(f"bench.{task.name}_model: {error}") from error
    rollout = RolloutConfig(
        prompts=task.groups,
        group_size=task.group_size,
        max_new_tokens=task.new_tokens,
        temperature=task.temperature,
    )
    bare = PromptConfig(template="{question}", default_system=False)
    return Config(model=task.model, prompt=bare, rollout=rollout, update=task.update)


def first_problems(task: Task, steps: int) -> list[Problem]:
    """The problems of our trainer's first steps, for a peer to take the same ones."""
    order = Order(len(task.problems), recipe(task).seed, revisits=0)
    return [Problem(*task.problems[index]) for index in order.take(steps * task.groups)]


def drgrpo_trainer(timing: Timing) -> Result:
    task, config = timing.task, recipe(timing.task)
    environments = Environments(config.environment, tools.tools_of(task))
    problems = [Problem(*each) for each in task.problems]
    trainer: Any = Trainer(config, problems, [], Passed(environments=environments))
    update, made = trainer.updater.step, []

    def recording(prompts: list[list[int]], rollout: Rollout, rewards: Tensor) -> Any:
        made.append((prompts, rollout))
        return update(prompts, rollout, rewards)

    trainer.updater.step = recording
    for step in range(1, WARM_STEPS + 1):
        trainer.step(step)

    steps, least = Steps(timing, "drgrpo", a_weight(trainer.model)), []
    while timing.wants_more(steps.seconds):
        with short_collections():
            (metrics, graded), seconds = timed(partial(trainer.step, len(made) + 1))
        prompts, rollout = made[-1]
        names = ("rollout", "reward", "scoring", "update")
        phases = {name: metrics[f"seconds_{name}"] for name in names}
        rewards = torch.tensor([row.reward for row in graded]).view(len(prompts), -1)
        steps.add(seconds, phases, rollout.lengths.tolist(), rewards.flatten().tolist())
        if timing.ceilings and not environments.used:
            shape, lengths = Shape.of(trainer.model.config), rollout.lengths.cpu().view_as(rewards)
            least.append(_floor(shape, prompts, lengths, rewards, timing.ceilings))

    stops = list(eos_ids(trainer.model, trainer.tokenizer))
    last = {"prompts": prompts, "eos_ids": stops, "vocab_size": len(trainer.tokenizer)}
    result = steps.result(last, Sample(rollout.tokens, rollout.lengths, rollout.logprobs))
    for measure in least[0] if least else ():
        samples = [each[measure] for each in least]
        result.figures.append(Figure.median(measure, task.name, "floor", "s", samples))
    return result


def _floor(
    shape: Shape, prompts: list[list[int]], lengths: Tensor, rewards: Tensor, card: Ceilings
) -> dict[str, float]:
    """Seconds for the step that was taken. lengths and rewards are [B, G]."""
    sizes = torch.tensor([len(prompt) for prompt in prompts])
    mixed = (rewards != rewards[:, :1]).any(1)
    trained = int(sizes[mixed].sum()), int(lengths[mixed].sum())
    update = card.seconds(flops=floors.training_flops(shape, *trained))
    rollout = floors.decoding_seconds(shape, sizes, lengths, card)
    return {"train_step": rollout + update, "update": update}
