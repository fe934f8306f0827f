"""The train stage: runs the loop with validation, checkpoints and resume."""

import logging
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from drgrpo.config import Config
from drgrpo.data import Problem
from drgrpo.data.prepare import load_split
from drgrpo.errors import UserError
from drgrpo.model.saving import save_model
from drgrpo.progress import progress
from drgrpo.records.outcome import Outcome, Tracker
from drgrpo.train import ranks
from drgrpo.train.advice import advice
from drgrpo.train.checkpoints import Checkpoints, restore, whole_folder
from drgrpo.train.faults import memory_explained, naming_last, stop_requests
from drgrpo.train.identity import Identity
from drgrpo.train.journal import Journal
from drgrpo.train.loop import Passed, Trainer
from drgrpo.train.metrics import samples

log = logging.getLogger(__name__)


def train(config: Config, folder: Path, tracker: Tracker | None) -> Outcome:
    problems, validation = load_split(config, "train"), load_split(config, "validation")
    return train_on(config, problems, validation, Passed(), folder, tracker)


def train_on(
    config: Config,
    problems: list[Problem],
    validation: list[Problem],
    passed: Passed,
    folder: Path,
    tracker: Tracker | None,
) -> Outcome:
    with ranks.joined(), memory_explained():
        training = Training(Trainer(config, problems, validation, passed), folder, tracker)
        with naming_last(training.checkpoints), memory_explained():
            training.start()
            training.carry_on()
            training.finish()
    # Checkpoints are three times the model's size, and a forced rerun should train.
    return Outcome(details=training.details(), scratch=[training.checkpoints.folder])


class Training:
    """All that surrounds the steps. Every rank decides alike, and rank 0 alone writes."""

    def __init__(self, trainer: Trainer, folder: Path, tracker: Tracker | None) -> None:
        self.trainer, self.config = trainer, trainer.config
        keep = self.config.train.keep_checkpoints
        self.checkpoints = Checkpoints(self.config.folder("checkpoints"), Identity(trainer), keep)
        self.journal = Journal(folder, tracker)
        self.advised: set[str] = set()
        self.step, self.seconds = 0, 0.0

    def start(self) -> None:
        trainer = self.trainer
        log.info("Using update.micro_batch_tokens=%d", trainer.updater.micro_batch_tokens)
        upgraded = self.config.train.resume_after_upgrade
        (latest,) = ranks.gather([self.checkpoints.latest(upgraded)] if ranks.index() == 0 else [])
        if latest is not None:
            log.info("Resuming from %s", latest)
            state = restore(latest, trainer.model, trainer.updater.optimizer)
            self.step, self.seconds = state["step"], state["seconds"]
            trainer.order.dealt, trainer.order.mixed = state["dealt"], state["mixed"]
            self.journal.add(state["metrics"], state["samples"])
        elif trainer.validation:
            self.journal.add([{"step": 0, "validation_accuracy": trainer.validate()}], [])

    def carry_on(self) -> None:
        config = self.config
        with stop_requests() as stop, progress("Training", config.steps, self.step) as advance:
            clock_zero = time.monotonic() - self.seconds
            while not self._done():
                self.step += 1
                metrics, graded = self.trainer.step(self.step)
                self.seconds = max(ranks.gather([time.monotonic() - clock_zero]))

                due = self._done() or self.step % config.train.validate_every == 0
                if due and self.trainer.validation:
                    metrics["validation_accuracy"] = self.trainer.validate()
                shown = samples(graded, config.rollout.group_size, self.step)
                self.journal.add(
                    [{"step": self.step, "seconds": self.seconds} | metrics],
                    shown if due or self.step == 1 else [],
                )
                self._advise()
                advance(1)

                stopping = any(ranks.gather([stop.is_set()]))
                if stopping or (
                    self.step % config.train.checkpoint_every == 0 and not self._done()
                ):
                    self._save()
                if stopping:
                    raise UserError(f"Stopped after step {self.step}: run again to carry on.")

    def finish(self) -> None:
        if ranks.index() == 0:
            with whole_folder(self.journal.folder / "model") as folder:
                save_model(self.trainer.model, self.trainer.tokenizer, folder)
        ranks.gather([])  # no rank returns before the model is there

    def details(self) -> dict[str, Any]:
        metrics, rewards = self.journal.metrics, self.trainer.rewards
        earned = [row["reward"] for row in metrics if "reward" in row]
        scores = [row["validation_accuracy"] for row in metrics if "validation_accuracy" in row]
        details: dict[str, Any] = {"steps": self.step, "seconds": self.seconds}
        if earned:
            fifth = max(1, len(earned) // 5)
            details["reward_first_fifth"] = fmean(earned[:fifth])
            details["reward_last_fifth"] = fmean(earned[-fifth:])
        if scores:
            details |= {"validation_before": scores[0], "validation_after": scores[-1]}
        if rewards.functions:
            details["reward_code_hash"] = (
                rewards.fingerprint
            )  # as loaded, whatever was edited since
        if self.checkpoints.earlier_code:
            details["earlier_code"] = self.checkpoints.earlier_code
        return details

    def _advise(self) -> None:
        for metric, warning in advice(self.journal.metrics, self.config).items():
            if metric not in self.advised and ranks.index() == 0:
                self.advised.add(metric)
                log.warning("%s", warning)

    def _done(self) -> bool:
        minutes = self.config.train.max_minutes
        return self.step >= self.config.steps or bool(minutes and self.seconds >= 60 * minutes)

    def _save(self) -> None:
        trainer = self.trainer
        state = {
            "step": self.step,
            "seconds": self.seconds,
            "dealt": trainer.order.dealt,
            "mixed": trainer.order.mixed,
            "metrics": self.journal.metrics,
            "samples": self.journal.samples,
        }
        if ranks.index() == 0:
            self.checkpoints.save(
                trainer.model, trainer.tokenizer, trainer.updater.optimizer, state
            )
        ranks.gather([])  # torchrun kills every rank as soon as one stops
