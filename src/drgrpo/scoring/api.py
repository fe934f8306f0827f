"""Scoring from Python."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from os import PathLike

    from drgrpo.scoring.scored import Scored


def score(
    run: Any,
    problems: "Iterable[Any] | str | PathLike[str]",
    *,
    rewards: Sequence[Callable[..., Any]] | None = None,
    tools: Sequence[Callable[..., Any]] = (),
    environment_factory: Callable[[], Any] | Mapping[str, Callable[[], Any]] | None = None,
    samples: int | None = None,
    **settings: Any,
) -> "Scored":
    """Scores the trained and the start model on all `problems`, with the run's prompt and rewards.

    `run` is what `fit` returned, a run's name or folder, or a model's folder or hub name.
    `problems` are as `fit` takes them, or a file. `rewards`, `tools` and `environment_factory`
    join those that the run's settings name. `samples` adds avg@k and pass@k, and `settings` are
    laid over the run's.
    """
    # Imported here, because the command line and the Snakefile import this package without torch.
    from drgrpo.scoring.asking import score_all
    from drgrpo.scoring.subject import find_subject

    subject = find_subject(str(getattr(run, "model", run)), settings, samples)
    return score_all(subject, [problems], rewards, tools, environment_factory)[0]
