"""Makes train, validation and test disjoint, and cuts those that the source lacks from train."""

import hashlib
import logging
from collections.abc import Callable

from drgrpo.config.data import DatasetConfig
from drgrpo.data.problem import Problem
from drgrpo.data.sources import Splits
from drgrpo.errors import UserError

log = logging.getLogger(__name__)

SPLITS = ("train", "validation", "test")
LARGEST_CUT = 0.1  # of the training problems, so that a small file keeps most of its own


def separate(splits: Splits, key: Callable[[Problem], str]) -> tuple[Splits, dict[str, dict]]:
    """Drops what repeats or overlaps a held-out split, and counts it. Test is left whole."""
    kept: Splits = {}
    counts: dict[str, dict] = {"duplicates": {}, "conflicts": {}, "overlap": {}}
    held_out: set[str] = set()
    for name in [name for name in reversed(SPLITS) if name in splits]:
        first: dict[str, Problem] = {}
        found: dict[str, list[Problem]] = {kind: [] for kind in counts}
        for problem in splits[name]:
            text = key(problem)
            if text in held_out:
                found["overlap"].append(problem)
            elif text in first:
                same = first[text].answer == problem.answer
                found["duplicates" if same else "conflicts"].append(problem)
            else:
                first[text] = problem
        held_out.update(first)
        kept[name] = splits[name] if name == "test" else list(first.values())
        for kind, problems in found.items():
            counts[kind][name] = len(problems)
            if problems:
                _warn(kind, name, problems)
    return kept, counts


def complete(splits: Splits, config: DatasetConfig, key: Callable[[Problem], str]) -> Splits:
    """Ranks by a hash, so a problem's split depends on neither row order nor Python's version."""
    train = splits["train"]
    sizes = {"test": config.test_size, "validation": config.validation_size}
    largest = max(1, int(len(train) * LARGEST_CUT))

    def rank(row: int) -> bytes:
        return hashlib.sha256(f"{config.seed}:{key(train[row])}".encode()).digest()

    left = sorted(range(len(train)), key=rank)
    rows = {}
    for name in [name for name in sizes if name not in splits]:
        size = min(sizes[name], largest)
        rows[name], left = left[:size], left[size:]
    if not left:
        raise UserError(
            f"only {len(train)} distinct problems are left to train on, too few to hold any out: "
            "set `data` to a larger source"
        )
    rows["train"] = left
    return splits | {name: [train[row] for row in sorted(rows[name])] for name in rows}


def _warn(kind: str, split: str, problems: list[Problem]) -> None:
    what = {
        "duplicates": "repeat an earlier one",
        "conflicts": "repeat an earlier one with another answer",
        "overlap": "are also in a held-out split",
    }[kind]
    fate = "kept" if split == "test" else "dropped"
    example = problems[0].question[:80]
    log.warning("%d %s problems %s (%s), such as %r", len(problems), split, what, fate, example)
