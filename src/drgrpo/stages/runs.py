"""The runs under results/: finding one, listing them, and removing what they have replaced."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from drgrpo.config.schema import RESULTS
from drgrpo.errors import UserError
from drgrpo.records.files import is_locked, read_rows
from drgrpo.records.record import Record, current_records
from drgrpo.stages.remembered import remembered
from drgrpo.stages.replaced import holds_a_result, kept_runs

COLUMNS = ("run", "model", "steps", "state", "score")


def find_run(name_or_folder: str) -> Path:
    for folder in (RESULTS / name_or_folder, Path(name_or_folder)):
        if folder.is_dir():
            return folder
    known = ", ".join(folder.name for folder in _run_folders()) or "none"
    raise UserError(f"{name_or_folder} is neither a folder nor a run in {RESULTS}/ ({known})")


def list_runs() -> Iterator[tuple[str, ...]]:
    """A row for each run, followed by the versions of it that were replaced."""
    for run in _run_folders():
        for folder in (run, *kept_runs(run)):
            name = str(folder.relative_to(RESULTS))
            try:
                yield name, *_describe(folder)
            except (UserError, ValueError):  # one damaged run must not hide the others
                yield name, "", "", f"damaged: see drgrpo audit {name}", ""


def clean(run_folder: Path) -> Iterator[str]:
    """Removes the run's replaced versions, but none that a run starts from."""
    starts = {run.name: Path(remembered(run).get("model", "")).resolve() for run in _run_folders()}
    for kept in kept_runs(run_folder):
        if users := [run for run, model in starts.items() if model.is_relative_to(kept.resolve())]:
            yield f"Left {kept}: the run {users[0]} starts from its model"
        else:
            shutil.rmtree(kept)
            yield f"Removed {kept}"


def _run_folders() -> list[Path]:
    return sorted(path for path in RESULTS.glob("[!.]*") if path.is_dir())


def _describe(folder: Path) -> tuple[str, ...]:
    settings, records = remembered(folder), current_records(folder)
    metrics = read_rows(folder / "train" / "metrics.jsonl")
    steps = str(metrics[-1]["step"] if metrics else 0)
    if any(map(is_locked, folder.glob("logs/.*.lock"))):
        state = "running"
    elif holds_a_result(folder / "train"):
        state = "finished" if "evaluate" in records else "trained"
    else:
        state = "stopped" if metrics else "not trained"
    if not holds_a_result(folder / "train") and "steps" in settings:
        steps += f" of {settings['steps']}"
    return settings.get("model", ""), steps, state, _score(records.get("evaluate"), metrics)


def _score(evaluation: Record | None, metrics: list[dict[str, float]]) -> str:
    if evaluation:
        return "test {:.1f}% to {:.1f}%".format(*(figure.value for figure in evaluation.figures))
    for name, text in (("validation_accuracy", "validation {:.1%}"), ("reward", "reward {:.3g}")):
        if values := [row[name] for row in metrics if name in row]:
            return text.format(values[-1])
    return ""
