"""All that surrounds the steps: resuming, validating, logging, saving and stopping.

Every rank decides alike, and rank 0 alone writes.
"""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

from torch import Tensor

from drgrpo import ranks
from drgrpo.errors import UserError
from drgrpo.progress import progress
from drgrpo.records.files import digest
from drgrpo.records.inputs import Inputs
from drgrpo.rewards.loading import users_folder
from drgrpo.train import pace
from drgrpo.train.advice import advice
from drgrpo.train.checkpoints import Checkpoints
from drgrpo.train.faults import memory_explained
from drgrpo.train.further import shorter_run
from drgrpo.train.journal import Journal
from drgrpo.train.loop import Trainer, short_collections
from drgrpo.train.metrics import samples
from drgrpo.train.state import Best, Row, RunState
from drgrpo.train.validation import validate
from drgrpo.update.losses import call

log = logging.getLogger(__name__)


class Run:
    def __init__(self, trainer: Trainer, inputs: Inputs, journal: Journal) -> None:
        self.trainer, self.config, self.journal = trainer, trainer.config, journal
        by_reward = trainer.rewards.functions and not trainer.rewards.scorer
        self.best_by = "validation_reward" if by_reward else "validation_accuracy"
        judged = (trainer.rewards.functions or each.answer for each in trainer.validation)
        if self.config.train.keep_best and not any(judged):
            raise UserError(
                "train.keep_best has nothing to choose by: give validation problems, with answers "
                "or a reward function."
            )
        self.state = RunState(metrics=[{"step": 0}] if trainer.validation else [])
        self.best_weights: dict[str, Tensor] = {}  # in the host's memory
        self._advised: set[str] = set()

        shorter = shorter_run(trainer, inputs) if self.config.train.further else None
        if shorter:
            inputs = inputs.adding({"the shorter run": digest(shorter.state.metrics)})
        self.checkpoints = Checkpoints(trainer, inputs)
        if saved := self.checkpoints.find(trainer.passed.resume) or shorter:
            log.info("Resuming from %s, after step %d", saved.folder, saved.state.step)
            self.state, self.best_weights, then = saved.state, saved.restore(trainer), saved.inputs
            if (then.version, then.code) != (inputs.version, inputs.code):
                other = then.code if then.version == inputs.version else then.version
                self.state.earlier_code.append(other)

        self._home, self._saved_step, self._saved_at = Path.cwd(), self.state.step, time.monotonic()
        self.weights_are_ahead = False  # of the state, so that they must not be saved
        trainer.updater.optimizer.register_step_pre_hook(
            lambda *_: setattr(self, "weights_are_ahead", True)
        )

    @contextmanager
    def losing_nothing(self) -> Iterator[None]:
        """Whatever ends the block early, the last finished step is saved."""
        stops = self.trainer.stops
        with stops.watching(self._try_to_save):
            try:
                with memory_explained(self.config):
                    yield
            except BaseException as error:
                self._try_to_save()
                if stops.requests and not isinstance(error, UserError):
                    cause = f"Stopped after step {self.state.step}: run again to carry on"
                elif isinstance(error, UserError):
                    cause = str(error).rstrip(".")
                else:
                    raise
                if ranks.index() == 0 and (saved := self.checkpoints.saved()):
                    cause += f". The last good checkpoint is {saved[-1]}"
                raise UserError(cause) from error

    def carry_on(self) -> None:
        state, settings = self.state, self.config.train
        self._close_step(is_new=False)
        self._lap = time.monotonic()
        self._clock_zero = self._lap - state.seconds
        with short_collections(), progress("Training", self.config.steps, state.step) as advance:
            while not self._done():
                self._take_step()
                self._close_step(is_new=True)
                advance(1)
                overdue = time.monotonic() - self._saved_at >= 60 * settings.checkpoint_minutes
                if (overdue or state.step % settings.checkpoint_every == 0) and not self._done():
                    self._save()

    def _take_step(self) -> None:
        trainer, state, step = self.trainer, self.state, self.state.step + 1
        rate = pace.learning_rate(self.config, step, state.metrics[-1] if state.metrics else {})
        trainer.updater.optimizer.param_groups[0]["lr"] = rate
        metrics, episodes = trainer.step(step, state.metrics)

        now = time.monotonic()
        state.seconds, seconds = max(ranks.gather([(now - self._clock_zero, now - self._lap)]))
        state.step, state.dealt, state.mixed = step, trainer.order.dealt, trainer.order.mixed[:]
        timed = {"seconds": state.seconds, "step_seconds": seconds, "learning_rate": rate}
        state.metrics.append({"step": step} | _finite(timed | metrics))
        if total := pace.expected_seconds(self.config, state.metrics, state.validation_seconds):
            state.metrics[-1]["expected_seconds"] = total
        if self._validation_is_due() or step == 1:
            state.samples += samples(episodes, self.config.rollout.group_size, step)
        self._lap, self.weights_are_ahead = now, False

    def _close_step(self, is_new: bool) -> None:
        """What follows a step's update. A stop may cut it off, so a resumed run begins here."""
        trainer, state = self.trainer, self.state
        row = state.metrics[-1] if state.metrics else {}
        is_validated = any(name.startswith("validation_") for name in row)
        if trainer.validation and self._validation_is_due() and not is_validated:
            started, is_new = time.monotonic(), True
            with trainer.stops.at_once():
                scores = validate(trainer.task, trainer.validation, state.step)
            row |= _finite(scores)
            self._lap = time.monotonic()
            state.validation_seconds = max(ranks.gather([self._lap - started]))
        if ranks.index() == 0:
            self._keep_if_best(row.get(self.best_by))
            self.journal.catch_up(state)
            if is_new:
                self._tell(row)

    def _keep_if_best(self, score: float | None) -> None:
        """Of two models with one score the later wins, so a flat curve keeps what was learned."""
        best = self.state.best.score
        if self.config.train.keep_best and score is not None and (best is None or score >= best):
            self.state.best = Best(score=score, place=self.state.place)
            for name, weight in self.trainer.weights.trained.items():
                self.best_weights[name] = weight.detach().to("cpu", copy=True)

    def _tell(self, row: Row) -> None:
        estimated = "expected_seconds" in row and not self._done()
        if estimated and (
            self._validation_is_due() or pace.is_milestone(self.config, self.state.metrics)
        ):
            log.info("%s", pace.forecast(self.config, row))
        for metric, warning in advice(self.state.metrics, self.config).items():
            if metric not in self._advised:
                self._advised.add(metric)
                log.warning("%s", warning)
        if on_step := self.trainer.passed.on_step:
            with self.trainer.stops.at_once(also_earlier=False), users_folder():
                call("on_step", on_step, dict(row))

    def _validation_is_due(self) -> bool:
        return self._done() or self.state.step % self.config.train.validate_every == 0

    def _done(self) -> bool:
        limit = 60 * (self.config.train.max_minutes or math.inf)
        return self.state.step >= self.config.steps or self.state.seconds >= limit

    def _save(self) -> None:
        if ranks.index() == 0 and self.state.step > self._saved_step and not self.weights_are_ahead:
            with chdir(self._home):  # a signal may come while a user's function is elsewhere
                self.checkpoints.save(self.state, self.best_weights)
            self._saved_step, self._saved_at = self.state.step, time.monotonic()

    def _try_to_save(self) -> None:
        """A failure here must not hide what ended the run."""
        try:
            self._save()
        except Exception as error:
            log.warning("Step %d could not be saved: %s", self.state.step, error)


def _finite(metrics: dict[str, float]) -> Row:
    """JSON has no NaN or infinity."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
