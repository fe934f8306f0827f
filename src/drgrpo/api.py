"""Training from Python, with no workflow around it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drgrpo.errors import UserError

if TYPE_CHECKING:
    from drgrpo.data import Problem

DEFAULTS = {"run": "python", "data": "problems passed to fit", "prompt": {"template": "{question}"}}


@dataclass(frozen=True)
class Trained:
    model: Path  # a Hugging Face folder
    metrics: list[dict[str, float]]  # the rows of metrics.jsonl


def fit(
    problems: Iterable["Problem | Mapping[str, Any]"],
    *,
    rewards: Sequence[Callable[..., Any]] = (),
    validation: Iterable["Problem | Mapping[str, Any]"] = (),
    loss: Callable[..., Any] | None = None,
    advantage: Callable[..., Any] | None = None,
    on_step: Callable[[dict[str, float]], object] | None = None,
    **settings: Any,
) -> Trained:
    """Trains on `problems`: Problems, mappings or a Dataset, with a question or a chat `prompt`.

    `rewards` are added to the built-in answer reward. `loss` is called as objective.dr_grpo_loss
    is, `advantage` with rewards[B, G], and `on_step` with each row of metrics. `settings` are a
    config file's keys, such as model="...", steps=50 or update={"kl": 0.04}. Called again after an
    interruption, it resumes.
    """
    # Imported here, because the command line and the Snakefile import this package without torch.
    from drgrpo import ranks
    from drgrpo.config.load import load_config, merge
    from drgrpo.data.mappings import as_problems
    from drgrpo.records.files import read_rows
    from drgrpo.stages.replaced import starting_from_a_kept_model
    from drgrpo.stages.running import run_here
    from drgrpo.train.loop import Passed
    from drgrpo.train.stage import train_on

    if "data" in settings:
        raise UserError("fit() trains on the problems passed to it: drop the `data` setting.")
    config = starting_from_a_kept_model(load_config(merge(DEFAULTS, settings)))
    training, held_out = as_problems(problems, "problems"), as_problems(validation, "validation")
    if not training:
        raise UserError("fit() was given no problems.")
    if not (rewards or config.reward.functions or any(problem.answer for problem in training)):
        raise UserError("Nothing can be rewarded: give the problems answers, or pass `rewards`.")
    passed = Passed(rewards, loss, advantage, on_step)
    with ranks.joined():
        run_here(config, "train", partial(train_on, config, training, held_out, passed))
        ranks.gather([])  # no rank returns before the model is in its place
    folder = config.folder("train")
    return Trained(folder / "model", read_rows(folder / "metrics.jsonl"))
