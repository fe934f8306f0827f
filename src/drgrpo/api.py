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
    problems: Iterable["Problem | Mapping[str, Any]"] | Callable[..., Iterable[Any]] | None = None,
    *,
    rewards: Sequence[Callable[..., Any]] = (),
    tools: Sequence[Callable[..., Any]] = (),
    environment_factory: Callable[[], Any] | Mapping[str, Callable[[], Any]] | None = None,
    validation: Iterable["Problem | Mapping[str, Any]"] = (),
    loss: Callable[..., Any] | None = None,
    advantage: Callable[..., Any] | None = None,
    on_step: Callable[[dict[str, float]], object] | None = None,
    resume: bool | None = None,
    **settings: Any,
) -> Trained:
    """Trains on `problems`: Problems, mappings or a Dataset, with a question or a chat `prompt`.

    An iterable with no length is read as needed, and may be endless. A function is called as
    source(step, count, metrics) for each step's problems.

    `rewards` are added to the built-in answer reward. `loss` is called as objective.dr_grpo_loss
    is, `advantage` with rewards[B, G], and `on_step` with each row of metrics. `settings` are a
    config file's keys, such as model="...", steps=50 or update={"kl": 0.04}.

    `tools` and `environment_factory` are as in TRL, and docs/tools.md describes them. An
    environment whose `reset` sets the problem needs no `problems`.

    The same call resumes an interrupted run, and returns a finished one. Where only a value that a
    function closes over differs, `resume` must say whether to go on. False always trains afresh.
    """
    # Imported here, because the command line and the Snakefile import this package without torch.
    from datasets.fingerprint import Hasher

    from drgrpo import ranks
    from drgrpo.config.load import merge
    from drgrpo.data.mappings import as_problems
    from drgrpo.episodes.environments import CODE, Environments
    from drgrpo.records.files import read_rows
    from drgrpo.rewards.scoring import Rewards, require_functions
    from drgrpo.stages.running import run_fit
    from drgrpo.stages.settings import resolve
    from drgrpo.train.closures import Closures
    from drgrpo.train.feeds import SOURCE_CODE, check_problems, is_lazy
    from drgrpo.train.loop import Passed
    from drgrpo.train.stage import train_on

    if "data" in settings:
        raise UserError("fit() trains on the problems passed to it: drop the `data` setting.")
    settings = merge(DEFAULTS, settings)
    config = resolve(settings, whole=True).config
    require_functions(rewards)
    closures = Closures()
    # Before any environment is made, which may change what its class holds.
    acting = closures.code_of(tools, environment_factory) if tools or environment_factory else None
    with Environments(config.environment, tools, environment_factory) as made:
        rewarded = bool(Rewards(config.reward, [*rewards, *made.rewards]).functions)
        training: Any = [{"question": ""}] * bool(made.factories) if problems is None else problems
        held_out = as_problems(validation, "validation", config.prompt.template)
        if not (lazy := is_lazy(training)):
            training = as_problems(training, "problems", config.prompt.template)
            check_problems(training, config, rewarded)

        cells = [_cells([] if lazy else training), _cells(held_out)]
        fingerprints = {
            "the problems": Hasher.hash(json.dumps(cells, sort_keys=True, default=Hasher.hash)),
            "the rewards' code": closures.code_of(*rewards),
            "the objective's code": closures.code_of(*filter(None, (loss, advantage))),
        }
        if lazy:
            fingerprints[SOURCE_CODE] = closures.code_of(problems)
        if acting:  # with the tools' docstrings, which the model reads
            fingerprints[CODE] = Hasher.hash(json.dumps([acting, *made.schemas.values()]))
        passed = Passed(rewards, loss, advantage, on_step, resume, made)
        work = partial(train_on, training, held_out, passed)
        with ranks.joined():
            folder = run_fit(settings, work, fingerprints, closures.values, resume)
    return Trained(folder / "model", read_rows(folder / "metrics.jsonl"))


def _cells(problems: Iterable["Problem"]) -> list[dict[str, Any]]:
    """Without fields at their default, so that one which a later version adds changes nothing."""
    return [
        {f.name: cell for f in fields(p) if (cell := getattr(p, f.name)) is not f.default}
        for p in problems
    ]
