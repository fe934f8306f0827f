"""Training from Python, with no workflow around it."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drgrpo.errors import UserError

if TYPE_CHECKING:
    from drgrpo.data import Problem

DEFAULTS = {"run": "python", "data": "problems passed to fit", "prompt": {"template": "{question}"}}


@dataclass(frozen=True)
class Trained:
    model: Path  # a Hugging Face folder, which no later call changes
    metrics: list[dict[str, float]]  # the rows of metrics.jsonl


def fit(
    problems: Iterable["Problem | Mapping[str, Any]"],
    *,
    rewards: Sequence[Callable[..., Any]] = (),
    validation: Iterable["Problem | Mapping[str, Any]"] = (),
    loss: Callable[..., Any] | None = None,
    advantage: Callable[..., Any] | None = None,
    on_step: Callable[[dict[str, float]], object] | None = None,
    resume: bool | None = None,
    **settings: Any,
) -> Trained:
    """Trains on `problems`: Problems, mappings or a Dataset, with a question or a chat `prompt`.

    `rewards` are added to the built-in answer reward. `loss` is called as objective.dr_grpo_loss
    is, `advantage` with rewards[B, G], and `on_step` with each row of metrics. `settings` are a
    config file's keys, such as model="...", steps=50 or update={"kl": 0.04}.

    The same call resumes an interrupted run, and returns a finished one. Where only a value that a
    function closes over differs, `resume` must say whether to go on. False always trains afresh.
    """
    # Imported here, because the command line and the Snakefile import this package without torch.
    from datasets.fingerprint import Hasher

    from drgrpo import ranks
    from drgrpo.config.load import merge
    from drgrpo.data.mappings import as_problems
    from drgrpo.data.unused import check_columns_are_asked
    from drgrpo.records.files import read_rows
    from drgrpo.rewards.scoring import require_functions
    from drgrpo.stages.running import run_fit
    from drgrpo.stages.settings import resolve
    from drgrpo.train.closures import Closures
    from drgrpo.train.loop import Passed
    from drgrpo.train.stage import train_on

    if "data" in settings:
        raise UserError("fit() trains on the problems passed to it: drop the `data` setting.")
    settings = merge(DEFAULTS, settings)
    config = resolve(settings, whole=True).config
    require_functions(rewards)
    rewarded = bool(rewards or config.reward.all_functions)
    training = as_problems(problems, "problems", config.prompt.template)
    held_out = as_problems(validation, "validation", config.prompt.template)
    if not training:
        raise UserError("fit() was given no problems.")
    if not (rewarded or any(problem.answer for problem in training)):
        raise UserError("Nothing can be rewarded: give the problems answers, or pass `rewards`.")
    check_columns_are_asked(training, config, rewarded)

    closures = Closures()
    # Without fields at their default, so that one which a later version adds changes nothing.
    cells = [
        [
            {f.name: cell for f in fields(p) if (cell := getattr(p, f.name)) is not f.default}
            for p in each
        ]
        for each in (training, held_out)
    ]
    fingerprints = {
        "the problems": Hasher.hash(json.dumps(cells, sort_keys=True, default=Hasher.hash)),
        "the rewards' code": closures.code_of(*rewards),
        "the objective's code": closures.code_of(*filter(None, (loss, advantage))),
    }
    work = partial(train_on, training, held_out, Passed(rewards, loss, advantage, on_step, resume))
    with ranks.joined():
        folder = run_fit(settings, work, fingerprints, closures.values, resume)
    return Trained(folder / "model", read_rows(folder / "metrics.jsonl"))
