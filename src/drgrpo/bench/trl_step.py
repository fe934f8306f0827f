"""A whole step of TRL's GRPOTrainer, set up for the same work as ours and as fast as it goes."""

from collections.abc import Callable
from functools import partial
from tempfile import gettempdir
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from transformers import TrainerCallback
from transformers.utils import get_json_schema
from trl import GRPOConfig, GRPOTrainer

from drgrpo.bench import real, tools
from drgrpo.bench.result import Result
from drgrpo.bench.steps import Steps, a_weight, made_up_tokenizer, mixed_rewards
from drgrpo.bench.timer import clock
from drgrpo.bench.timing import Sample, Task, Timing
from drgrpo.config import Config
from drgrpo.data.prompts import Added, encode_prompts
from drgrpo.errors import UserError
from drgrpo.integration import EngineRollout
from drgrpo.model.loading import eos_ids, load_model, load_tokenizer
from drgrpo.rewards.scoring import Rewards

MICRO_BATCHES = {100: 64, 40: 32, 0: 16}  # rows, on a card with at least this many GiB


class Work(NamedTuple):
    tokenizer: Any
    prompts: list[list[int]]  # of every step, in order
    grade: Callable[..., list[float]]  # a reward function, to which `place` gives each row's prompt
    eos_ids: list[int]
    warm_steps: int
    chats: list[Any] | None = None  # the prompts as messages, which TRL needs for tools


class QuietTrainer(GRPOTrainer):
    def _send_telemetry(self) -> None:
        """TRL would report each trainer that is made to the Hugging Face hub."""


def trl_step(timing: Timing, make: Callable[[Any, Task, Work], Any] | None = None) -> Result:
    # cuDNN attention makes a plan for every length that a growing cache or a micro-batch has.
    torch.backends.cuda.enable_cudnn_sdp(False)
    task, most = timing.task, max(timing.least_samples, timing.settings.repeats)
    if task.problems:
        config = real.recipe(task)
        model = load_model(config.model)
        model = tools.as_plain_granite(model) if tools.tools_of(task) else model
        work = _real_work(model, config, task, most)
    else:
        model = task.load(torch.float32)
        work = _fixed_work(model, task, most)
    watch = Stopwatch(timing, work, a_weight(model))
    trainer = (make or make_trainer)(model, task, work._replace(grade=watch.grade))
    trainer.add_callback(watch)
    trainer.train()
    last = {"prompts": watch.prompts, "eos_ids": work.eos_ids}
    return watch.steps.result(last, Sample.of(watch.completions))


def trl_drgrpo(timing: Timing) -> Result:
    return trl_step(timing, partial(make_trainer, rollout_func=EngineRollout()))


def make_trainer(
    model: Any, task: Task, work: Work | None = None, rollout_func: Any = None, **settings: Any
) -> Any:
    work = work or _fixed_work(model, task, 0)
    on_gpu = model.device.type == "cuda"
    card_gib = torch.cuda.mem_get_info()[1] / 2**30 if on_gpu else 0
    micro_batch = min(task.rows, next(n for gib, n in MICRO_BATCHES.items() if card_gib >= gib))
    config = GRPOConfig(
        output_dir=gettempdir(),  # nothing is saved
        loss_type="dr_grpo",
        scale_rewards="none",
        num_generations=task.group_size,
        max_completion_length=task.new_tokens,
        temperature=task.temperature,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=task.rows // micro_batch,
        learning_rate=task.update.learning_rate,
        lr_scheduler_type="constant",
        epsilon=task.update.clip,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        shuffle_dataset=False,
        max_steps=len(work.prompts) // task.groups,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    prompts = work.chats or _texts(work)
    data = Dataset.from_dict({"prompt": prompts, "place": list(range(len(prompts)))})
    given = {"rollout_func": rollout_func, "tools": tools.tools_of(task) or None}
    return QuietTrainer(model, work.grade, config, data, processing_class=work.tokenizer, **given)


class Stopwatch(TrainerCallback):
    """TRL owns its loop. A step runs from the end of the last, and grading cuts it into phases."""

    def __init__(self, timing: Timing, work: Work, weight: torch.Tensor) -> None:
        self.timing, self.work, self.weight = timing, work, weight

    def grade(
        self, completion_ids: list[list[int]], place: list[int], **columns: Any
    ) -> list[float]:
        self.sampled = clock()
        self.completions = completion_ids
        self.prompts = [self.work.prompts[each] for each in place[:: self.timing.task.group_size]]
        self.rewards = self.work.grade(completion_ids=completion_ids, place=place, **columns)
        self.rewarded = clock()
        return self.rewards

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        ended = clock()
        if state.global_step == self.work.warm_steps:
            self.steps = Steps(self.timing, self.timing.system, self.weight)
        elif state.global_step > self.work.warm_steps:
            phases = {
                "rollout": self.sampled - self.started,
                "reward": self.rewarded - self.sampled,
                "scoring": 0.0,
                "update": ended - self.rewarded,
            }
            lengths = list(map(len, self.completions))
            self.steps.add(ended - self.started, phases, lengths, self.rewards)
            control.should_training_stop = not self.timing.wants_more(self.steps.seconds)
        self.started: float = clock()


def _fixed_work(model: Any, task: Task, steps: int) -> Work:
    tokenizer = made_up_tokenizer(model.config.vocab_size)
    return Work(tokenizer, task.prompts * (1 + steps), mixed_rewards, [], warm_steps=1)


def _real_work(model: Any, config: Config, task: Task, steps: int) -> Work:
    """The timed steps have the problems of ours. With tools, a step is long, and one warms it."""
    warm_steps = 1 if tools.tools_of(task) else real.WARM_STEPS
    problems = real.first_problems(task, real.WARM_STEPS + steps)
    problems = problems[-(warm_steps + steps) * task.groups :]
    tokenizer, rewards = load_tokenizer(config.model), Rewards(config.reward)
    stops = model.generation_config.eos_token_id = list(eos_ids(model, tokenizer))

    def grade(
        prompts: list[Any], completions: list[Any], completion_ids: Any, place: list[int], **_: Any
    ) -> list[float]:
        asked, finished = [problems[i] for i in place], [ids[-1] in stops for ids in completion_ids]
        texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
        return rewards(asked, prompts, texts, completion_ids, finished).total

    added, chats = Added([*map(get_json_schema, tools.tools_of(task))]), None
    if added.tools:
        tokenizer.response_template = tools.RESPONSE_TEMPLATE
        chats = [[{"role": "user", "content": problem.question}] for problem in problems]
    prompts = encode_prompts(problems, tokenizer, config.prompt, [added] * len(problems))
    return Work(tokenizer, prompts, grade, stops, warm_steps, chats)


def _texts(work: Work) -> list[str]:
    """TRL takes text, and would add a chat template's default system turn to messages."""
    added = len(work.tokenizer("")["input_ids"])
    texts = work.tokenizer.batch_decode([prompt[added:] for prompt in work.prompts])
    if work.tokenizer(texts)["input_ids"] != work.prompts:
        raise UserError("TRL would get other tokens than we do: set bench.real_model to SmolLM2.")
    return texts
