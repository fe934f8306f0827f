"""The evaluate stage: the whole test split, answered before and after training."""

import json
import logging
from pathlib import Path
from typing import Any

import torch

from drgrpo.config import Config
from drgrpo.data import Problem
from drgrpo.data.prepare import content_hash, load_split
from drgrpo.errors import UserError
from drgrpo.evaluate.sampling import answer, sample
from drgrpo.evaluate.scores import GRADINGS, summarise
from drgrpo.model.loading import eos_ids, load_model, load_tokenizer
from drgrpo.records.outcome import Figure, Outcome
from drgrpo.rewards.checkers import require_checker
from drgrpo.rollout import Engine

log = logging.getLogger(__name__)

# A score is GSM8K's only on exactly its 1,319 test problems, whatever the source is called.
GSM8K_TEST_HASH = "2e8e4740ebe52e1fdb27c07f75b2957e7bbb4cfe5c73072da7398fd7353e24dd"


def evaluate(config: Config, folder: Path) -> Outcome:
    problems = load_split(config, "test")
    require_checker(config.reward.checker)
    trained = config.folder("train") / "model"
    if not trained.is_dir():
        raise UserError(f"{trained} is missing: run train first, with the same `run`")
    folder.mkdir(parents=True, exist_ok=True)

    # One engine serves both: it reads the model's weights on every call, and keeps its graphs.
    tokenizer = load_tokenizer(config.model, config.model_revision)
    model = load_model(config.model, config.model_revision)
    engine = Engine(
        model, vocab_size=len(tokenizer), eos_ids=eos_ids(model, tokenizer), kernels=config.kernels
    )
    before = _answer_and_keep(engine, tokenizer, problems, config, folder / "before.jsonl")
    _load_weights(model, trained)
    after = _answer_and_keep(engine, tokenizer, problems, config, folder / "after.jsonl")

    summary = summarise(before, after)
    for grading in GRADINGS:
        old, new = (summary[system][grading]["accuracy"] for system in ("before", "after"))
        gain = "{points:+.1f} points ({low:+.1f} to {high:+.1f})".format(**summary["gain"][grading])
        log.info("%s: %.1f%% to %.1f%%, %s", grading, old, new, gain)
    is_gsm8k = content_hash({"test": problems}) == GSM8K_TEST_HASH
    figures = [
        Figure(
            measure="gsm8k_accuracy" if is_gsm8k else "accuracy",
            workload=Path(config.model).name if Path(config.model).is_dir() else config.model,
            system=system,
            value=summary[system]["lenient"]["accuracy"],
            unit="%",
        )
        for system in ("before", "after")
    ]
    return Outcome(figures=figures, details=summary)


def _load_weights(model: Any, folder: Path) -> None:
    trained = load_model(str(folder), device=torch.device("cpu"))
    try:
        model.load_state_dict(trained.state_dict())
    except RuntimeError:
        raise UserError(f"{folder} was trained from another `model`: run train again") from None


def _answer_and_keep(
    engine: Engine, tokenizer: Any, problems: list[Problem], config: Config, path: Path
) -> list[dict[str, Any]]:
    settings = config.evaluation
    log.info("Answering %d test problems %s training", len(problems), path.stem)
    rows = answer(engine, tokenizer, problems, config, settings.max_new_tokens)
    if settings.pass_at:
        for row, samples in zip(rows, sample(engine, tokenizer, problems, config), strict=True):
            row |= {"pass_at": list(settings.pass_at), "samples": samples}
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return rows
