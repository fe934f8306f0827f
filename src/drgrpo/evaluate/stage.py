"""The evaluate stage: the whole test split, answered before and after training."""

import json
import logging
from pathlib import Path

from drgrpo.config import Config
from drgrpo.data.prepare import content_hash, load_split
from drgrpo.episodes.environments import Environments
from drgrpo.errors import UserError
from drgrpo.evaluate.answering import Answerer
from drgrpo.evaluate.scores import headline_values, summarise
from drgrpo.evaluate.wording import in_words
from drgrpo.records.outcome import Figure, Outcome
from drgrpo.records.record import read_record, require_intact
from drgrpo.rewards.scoring import Rewards

log = logging.getLogger(__name__)

# A score is GSM8K's only on exactly its 1,319 test problems, whatever the source is called.
GSM8K_TEST_HASH = "2e8e4740ebe52e1fdb27c07f75b2957e7bbb4cfe5c73072da7398fd7353e24dd"


def evaluate(config: Config, folder: Path) -> Outcome:
    trained = config.folder("train") / "model"
    require_intact(config.folder("prepare_data"), "test.jsonl")
    require_intact(trained.parent, "model/")
    problems = load_split(config, "test")
    folder.mkdir(parents=True, exist_ok=True)

    # The hub's model may have changed since training.
    revision = None if Path(config.model).is_dir() else read_record(trained.parent).model_revision
    if revision and revision.startswith("sha256:"):
        raise UserError(
            f"the start model's folder {config.model} is gone: give its new path as `model`"
        )
    with Environments(config.environment) as environments:
        rewards = Rewards(config.reward, environments.rewards, config.prompt)
        answerer = Answerer(config, rewards, problems, revision, environments)
        log.info("Answering %d test problems before training", len(problems))
        before = after = answerer.rows(problems)
        if config.steps:
            answerer.load(trained)
            log.info("Answering them after training")
            after = answerer.rows(problems)
    for name, rows in (("before", before), ("after", after)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    summary = summarise(before, after)
    for score in in_words(summary, trained=bool(config.steps)):
        log.info("Test %s", score)
    if "strict" in summary["before"]:
        strict = (summary[model]["strict"]["accuracy"] for model in ("before", "after"))
        log.info("In the strict format: %.1f%% before and %.1f%% after", *strict)
    is_gsm8k = not rewards.scorer and content_hash({"test": problems}) == GSM8K_TEST_HASH
    figures = [
        Figure(
            measure="gsm8k_accuracy" if is_gsm8k and measure == "accuracy" else measure,
            workload=Path(config.model).name if Path(config.model).is_dir() else config.model,
            system=system,
            value=value,
            unit="%" if measure == "accuracy" else "mean",
        )
        for (measure, system), value in headline_values(summary).items()
    ]
    return Outcome(figures=figures, details=summary)
