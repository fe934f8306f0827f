"""A whole step of TRL's GRPOTrainer, set up for the same work as ours and as fast as it goes."""

import threading
from queue import SimpleQueue
from tempfile import gettempdir
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from drgrpo.bench.steps import Phases, made_up_tokenizer, mixed_rewards, time_steps
from drgrpo.bench.timing import Result, Task, Timing

MOST_ROWS = 32  # in a micro-batch; half as many on a card of under 40 GiB


class QuietTrainer(GRPOTrainer):
    def _send_telemetry(self) -> None:
        """TRL would report each trainer that is made to the Hugging Face hub."""


def trl_step(timing: Timing) -> Result:
    # cuDNN attention makes a plan for every key length that TRL's growing cache passes through.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = timing.task.load(torch.float32)
    stepper = Stepper(make_trainer(model, timing.task))
    stepper.step(0)
    return time_steps(timing, "trl", model, stepper.step)


def make_trainer(model: Any, task: Task) -> Any:
    on_gpu = model.device.type == "cuda"
    micro_batch = min(task.rows, MOST_ROWS)
    if on_gpu and torch.cuda.mem_get_info()[1] < 40 * 2**30:
        micro_batch = min(task.rows, MOST_ROWS // 2)
    settings = GRPOConfig(
        output_dir=gettempdir(),  # nothing is saved
        loss_type="dr_grpo",
        scale_rewards="none",
        num_generations=task.group_size,
        max_completion_length=task.new_tokens,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=task.rows // micro_batch,
        learning_rate=task.update.learning_rate,
        lr_scheduler_type="constant",
        epsilon=task.update.clip,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        max_steps=1_000_000,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    tokenizer = made_up_tokenizer(model.config.vocab_size)
    return QuietTrainer(
        model,
        mixed_rewards,
        settings,
        Dataset.from_dict({"prompt": tokenizer.batch_decode(task.prompts)}),
        processing_class=tokenizer,
    )


class Stepper(TrainerCallback):
    """TRL owns its loop, so it runs in a thread that waits before each step."""

    def __init__(self, trainer: Any) -> None:
        self.go = threading.Semaphore(0)
        self.ended: SimpleQueue[Exception | None] = SimpleQueue()
        trainer.add_callback(self)
        threading.Thread(target=self._train, args=(trainer,), daemon=True).start()

    def step(self, seed: int) -> Phases:
        self.go.release()
        if error := self.ended.get():
            raise error
        return {}

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.go.acquire()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ended.put(None)

    def _train(self, trainer: Any) -> None:
        try:
            trainer.train()
        except Exception as error:
            self.ended.put(error)
