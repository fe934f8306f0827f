"""What `drgrpo score` leaves: results/RUN/scores/NAME/, with the files that evaluate would write.

A score is no stage: nothing reads it, and nothing replaces it. Its record's `stage` is its folder,
as named from the run's, and its `data` setting names the problems.
"""

from pathlib import Path

from drgrpo.records.record import RECORD, Record, read_record

SCORES = "scores"
PROBLEMS = "the problems"  # the fingerprint of their questions and answers


def score_folders(run_folder: Path) -> list[Path]:
    return sorted(path.parent for path in run_folder.glob(f"{SCORES}/[!.]*/{RECORD}"))


def read_scores(run_folder: Path) -> dict[str, Record]:
    """By folder, the oldest first."""
    found = {f"{SCORES}/{folder.name}": read_record(folder) for folder in score_folders(run_folder)}
    return dict(sorted(found.items(), key=lambda item: item[1].finished))


def current_scores(run_folder: Path, training: Record | None) -> list[Record]:
    """Of the model that the run holds, and of other models: the latest on each set of problems."""
    scores = (each for each in read_scores(run_folder).values() if not is_outdated(each, training))
    return [
        *{(s.config["model"], bool(s.inputs), s.fingerprints[PROBLEMS]): s for s in scores}.values()
    ]


def model_hashes(training: Record) -> dict[str, str]:
    """The `inputs` of a score of this training."""
    return {f"train/{k}": v for k, v in training.outputs.items() if k.startswith("model/")}


def is_outdated(score: Record, training: Record | None) -> bool:
    """Whether it is of a model that the run has since replaced."""
    return bool(score.inputs) and not (training and score.inputs == model_hashes(training))
