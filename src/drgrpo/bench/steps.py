"""Times a whole training step: rollout, reward, scoring and update."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean, median
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from drgrpo.answers import is_correct
from drgrpo.bench import checks, tools
from drgrpo.bench.floors import step_floors
from drgrpo.bench.result import Result
from drgrpo.bench.rollouts import check_architecture
from drgrpo.bench.systems import shown_as
from drgrpo.bench.timer import clock, timed
from drgrpo.bench.timing import Sample, Task, Timing
from drgrpo.bench.workloads import WORKLOADS
from drgrpo.model.loading import default_device
from drgrpo.records.outcome import Figure
from drgrpo.rollout import Engine
from drgrpo.rollout.text import completion_texts
from drgrpo.update.losses import Objective
from drgrpo.update.plan import Demand, plan_memory
from drgrpo.update.start import engine_and_updater, weights_of
from drgrpo.update.updater import Updater

Phases = dict[str, float]  # seconds for rollout, reward, scoring and update


def drgrpo_step(timing: Timing) -> Result:
    task, architecture = timing.task, timing.task.architecture()
    check_architecture(timing)
    if task.memory_cap_gib and torch.cuda.is_available():
        share = task.memory_cap_gib * 2**30 / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0))
    tokenizer = made_up_tokenizer(architecture.vocab_size)
    engine, updater, trained = _learner(task)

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
    result = time_steps(timing, shown_as(timing.system), trained, step)
    if timing.ceilings and task.name in WORKLOADS:
        result.figures += step_floors(architecture, WORKLOADS[task.name], timing.ceilings)
    return result


def _learner(task: Task) -> tuple[Engine, Updater, Tensor]:
    """With one of the weights that its steps must move."""
    device = default_device()
    sizes = len(task.prompts), len(task.prompts) * task.group_size, max(map(len, task.prompts))
    plan = plan_memory(task.architecture(), Demand(*sizes, task.new_tokens, task.update), device)
    model = task.load().cpu() if task.update.lora_rank else task.load(torch.float32)
    weights = weights_of(model, task.update, device)
    parts = engine_and_updater(weights, Objective(task.update), plan, model.config.vocab_size, 1.0)
    return *parts, [*weights.trained.values()][-3]


def a_weight(model: Any) -> Tensor:
    return model.base_model.layers[0].self_attn.o_proj.weight


def time_steps(
    timing: Timing, system: str, weight: Tensor, step: Callable[[int], Phases]
) -> Result:
    """`step` is warm, and takes a seed."""
    steps = Steps(timing, system, weight)
    while timing.wants_more(steps.seconds):
        phases, seconds = timed(partial(step, len(steps.seconds) + 1))
        steps.add(seconds, phases)
    return steps.result()


class Steps:
    """The timed steps of a warm system. Making it waits for the system's turn."""

    def __init__(self, timing: Timing, system: str, weight: Tensor) -> None:
        self.timing, self.system = timing, system
        self.weight, self.before = weight, weight.detach().clone()
        self.seconds: list[float] = []
        self.rows: list[dict[str, float]] = []
        timing.begin("time")

    def add(
        self,
        seconds: float,
        phases: Phases,
        lengths: Sequence[int] = (),
        rewards: Sequence[float] = (),
    ) -> None:
        """Each completion's length and reward show whether two systems did the same work."""
        row = dict(phases)
        if lengths:
            row["tokens_per_second"] = sum(lengths) / seconds
            row["mean_length"], row["mean_reward"] = fmean(lengths), fmean(rewards)
        self.seconds.append(seconds)
        self.rows.append(row)
        print(f"{seconds:.3f} s: {row}", flush=True)

    def result(self, last: dict[str, Any] | None = None, sample: Sample | None = None) -> Result:
        """`sample` is the last step's, to be checked, and `last` what that changes in the task."""
        task = self.timing.task
        measured = {
            "train_step": ("s", self.seconds),
            "update": ("s", [row["scoring"] + row["update"] for row in self.rows]),
        }
        if torch.cuda.is_available():
            measured["peak_memory"] = "GiB", [torch.cuda.max_memory_allocated() / 2**30]
        medians = {name: median(row[name] for row in self.rows) for name in self.rows[0]}
        result = Result(
            figures=[Figure.median(m, task.name, self.system, *it) for m, it in measured.items()],
            phases={"system": self.system, "workload": task.name} | medians,
        )
        if torch.equal(self.before, self.weight) or not self.weight.isfinite().all():
            result.faults.append("wrong output: the weights did not move, or are not finite")
        if sample:
            self.timing.begin("check")
            task = task.model_copy(update=last)
            checked = tools.last_turns(task, sample) if tools.tools_of(task) else (task, sample)
            result.checks = checks.check(*checked)
            result.faults += checks.failures(result.checks)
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
