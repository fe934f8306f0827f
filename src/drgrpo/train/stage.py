"""The train stage: runs the loop with validation, checkpoints and resume."""

import logging
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from drgrpo import ranks
from drgrpo.config import Config
from drgrpo.data import Problem
from drgrpo.data.prepare import load_split
from drgrpo.errors import UserError
from drgrpo.model.saving import save_model
from drgrpo.progress import progress
from drgrpo.records.files import digest
from drgrpo.records.outcome import Outcome, Tracker
from drgrpo.rewards.checkers import GRADER
from drgrpo.train import pace
from drgrpo.train.advice import advice
from drgrpo.train.best import Best
from drgrpo.train.checkpoints import Checkpoints, best_weights, load_weights, restore, whole_folder
from drgrpo.train.faults import memory_explained, naming_last, stop_requests
from drgrpo.train.further import leave_state, shorter_run
from drgrpo.train.identity import Identity
from drgrpo.train.journal import Journal
from drgrpo.train.loop import Passed, Trainer
from drgrpo.train.metrics import samples
from drgrpo.train.validation import validate
from drgrpo.update.losses import call

VALIDATED = {"validation": "validation_accuracy", "validation_reward": "validation_reward"}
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
    with ranks.joined(), memory_explained(config):
        training = Training(Trainer(config, problems, validation, passed), folder, tracker)
        with naming_last(training.checkpoints), memory_explained(config):
            training.start()
            training.carry_on()
            training.finish()
    # Checkpoints are three times the model's size, and a forced rerun should train.
    return Outcome(details=training.details(), scratch=[training.checkpoints.folder])


class Training:
    """All that surrounds the steps. Every rank decides alike, and rank 0 alone writes."""

    def __init__(self, trainer: Trainer, folder: Path, tracker: Tracker | None) -> None:
        self.trainer, self.config = trainer, trainer.config
        self.best, identity = Best(trainer), Identity(trainer)
        self.shorter = shorter_run(self.config, identity) if self.config.train.further else None
        if self.shorter:
            identity.values["the shorter run"] = digest(self.shorter)
        keep = self.config.train.keep_checkpoints
        self.checkpoints = Checkpoints(self.config.folder("checkpoints"), identity, keep)
        self.journal = Journal(folder, tracker)
        self.advised: set[str] = set()
        self.step, self.seconds, self.validation_seconds = 0, 0.0, 0.0

    def start(self) -> None:
        trainer = self.trainer
        log.info("Using update.micro_batch_tokens=%d", trainer.updater.micro_batch_tokens)
        upgraded = self.config.train.resume_after_upgrade
        (latest,) = ranks.gather([self.checkpoints.latest(upgraded)] if ranks.index() == 0 else [])
        if latest is not None:
            log.info("Resuming from %s", latest)
            state = restore(latest, trainer.weights, trainer.updater.optimizer)
            self._take_up(state)
            if state.get("best"):
                self.best.state, self.best.weights = state["best"], best_weights(latest)
        elif self.shorter:
            log.info("Training further from step %d, with new Adam moments", self.shorter["step"])
            load_weights(self.config.folder("train") / trainer.weights.FOLDER, trainer.weights)
            self._take_up(self.shorter)
            self.checkpoints.earlier_code = self.shorter["earlier_code"]
            if self.best.wanted:
                self._validate()
        elif trainer.validation:
            self.journal.add([{"step": 0} | self._validate()], [])
            self._tell_the_caller()

    def carry_on(self) -> None:
        config = self.config
        with stop_requests() as stop, progress("Training", config.steps, self.step) as advance:
            clock_zero, validating = time.monotonic() - self.seconds, 0.0
            while not self._done():
                self.step += 1
                rows = self.journal.metrics
                rate = pace.learning_rate(config, self.step, rows[-1] if rows else {})
                self.trainer.updater.optimizer.param_groups[0]["lr"] = rate
                metrics, graded = self.trainer.step(self.step)
                before = self.seconds + validating
                self.seconds = max(ranks.gather([time.monotonic() - clock_zero]))
                metrics = {"step": self.step, "seconds": self.seconds} | metrics
                metrics |= {"learning_rate": rate, "step_seconds": self.seconds - before}
                total = pace.expected_seconds(config, [*rows, metrics], self.validation_seconds)
                metrics |= {"expected_seconds": total} if total else {}

                due = self._done() or self.step % config.train.validate_every == 0
                validating = 0.0
                if due and self.trainer.validation:
                    metrics |= self._validate()
                    validating = self.validation_seconds
                telling = due or self.step in (pace.FIRST_ESTIMATE, config.steps // 5)
                if total and telling and not self._done() and ranks.index() == 0:
                    log.info("%s", pace.forecast(config, metrics))
                shown = samples(graded, config.rollout.group_size, self.step)
                self.journal.add(
                    [metrics],
                    shown if due or self.step == 1 else [],
                )
                self._advise()
                self._tell_the_caller()
                advance(1)

                stopping = any(ranks.gather([stop.is_set()]))
                if stopping or (
                    self.step % config.train.checkpoint_every == 0 and not self._done()
                ):
                    self._save()
                if stopping:
                    raise UserError(f"Stopped after step {self.step}: run again to carry on.")

    def finish(self) -> None:
        trainer, place = self.trainer, self._place_of_model()
        if self.best.state:
            log.info(
                "Keeping the model of step %d, the best by %s", place["step"], self.best.metric
            )
            trainer.weights.set(self.best.weights.__getitem__)
        if ranks.index() == 0:
            identity = {"identity": self.checkpoints.identity.values}
            leave_state(self.journal.folder, identity | self._history() | place)
            if self.config.update.lora_rank:
                with whole_folder(self.journal.folder / trainer.weights.FOLDER) as folder:
                    trainer.weights.save(trainer.tokenizer, folder)
            with whole_folder(self.journal.folder / "model") as folder:
                save_model(trainer.model, trainer.tokenizer, folder, trainer.weights.whole())
        ranks.gather([])  # no rank returns before the model is there

    def details(self) -> dict[str, Any]:
        metrics, rewards = self.journal.metrics, self.trainer.rewards
        earned = [row["reward"] for row in metrics if "reward" in row]
        details: dict[str, Any] = {"steps": self.step, "seconds": self.seconds, "grader": GRADER}
        if earned:
            fifth = max(1, len(earned) // 5)
            details["reward_first_fifth"] = fmean(earned[:fifth])
            details["reward_last_fifth"] = fmean(earned[-fifth:])
        kept, rows = self._place_of_model()["step"], {row["step"]: row for row in metrics}
        for when, row in (("before", rows.get(0, {})), ("after", rows.get(kept, {}))):
            details |= {
                f"{key}_{when}": row[name] for key, name in VALIDATED.items() if name in row
            }
        if self.best.state:
            details["best_step"] = kept
        if rewards.functions:
            # As loaded, whatever was edited since.
            details["reward_code_hash"] = rewards.fingerprint
        return details | self._history()

    def _validate(self) -> dict[str, float]:
        started = time.monotonic()
        metrics = validate(self.trainer.task, self.trainer.validation, self.step)
        self.validation_seconds = max(ranks.gather([time.monotonic() - started]))
        self.best.offer(metrics, self._place())
        return metrics

    def _place(self) -> dict[str, Any]:
        order = self.trainer.order
        return {"step": self.step, "dealt": order.dealt, "mixed": list(order.mixed)}

    def _place_of_model(self) -> dict[str, Any]:
        return self.best.state.get("place") or self._place()

    def _take_up(self, state: dict[str, Any]) -> None:
        self.step, self.seconds = state["step"], state["seconds"]
        self.validation_seconds = state.get("validation_seconds", 0.0)
        self.trainer.order.dealt, self.trainer.order.mixed = state["dealt"], state["mixed"]
        self.journal.add(state["metrics"], state["samples"])

    def _history(self) -> dict[str, list[Any]]:
        history = {
            "further_from": self.shorter["further_from"] if self.shorter else [],
            "earlier_code": self.checkpoints.earlier_code,
        }
        return {name: values for name, values in history.items() if values}

    def _advise(self) -> None:
        for metric, warning in advice(self.journal.metrics, self.config).items():
            if metric not in self.advised and ranks.index() == 0:
                self.advised.add(metric)
                log.warning("%s", warning)

    def _tell_the_caller(self) -> None:
        if (on_step := self.trainer.passed.on_step) and ranks.index() == 0:
            call("on_step", on_step, dict(self.journal.metrics[-1]))

    def _done(self) -> bool:
        minutes = self.config.train.max_minutes
        return self.step >= self.config.steps or bool(minutes and self.seconds >= 60 * minutes)

    def _save(self) -> None:
        trainer = self.trainer
        state = self._place() | {
            "seconds": self.seconds,
            "validation_seconds": self.validation_seconds,
            "best": self.best.state,
            "metrics": self.journal.metrics,
            "samples": self.journal.samples,
        }
        if ranks.index() == 0:
            self.checkpoints.save(
                trainer.weights,
                trainer.tokenizer,
                trainer.updater.optimizer,
                state,
                self.best.weights,
            )
        ranks.gather([])  # torchrun kills every rank as soon as one stops
