"""The evaluate stage: the whole test split, answered before and after training."""

import json
import logging
from pathlib import Path
from typing import Any

from drgrpo.config import Config
from drgrpo.data import Problem
from drgrpo.data.prepare import content_hash, load_split
from drgrpo.data.prompts import encode_prompts
from drgrpo.episodes.task import Draw, Task
from drgrpo.evaluate.rows import as_row
from drgrpo.evaluate.scores import headline_values, summarise
from drgrpo.evaluate.wording import in_words
from drgrpo.model.loading import (
    default_device,
    eos_ids,
    load_architecture,
    load_model,
    load_tokenizer,
)
from drgrpo.records.outcome import Figure, Outcome
from drgrpo.records.record import read_record, require_intact
from drgrpo.rewards.scoring import Rewards
from drgrpo.update.plan import Demand, plan_memory
from drgrpo.update.start import engine_alone

log = logging.getLogger(__name__)

# A score is GSM8K's only on exactly its 1,319 test problems, whatever the source is called.
GSM8K_TEST_HASH = "2e8e4740ebe52e1fdb27c07f75b2957e7bbb4cfe5c73072da7398fd7353e24dd"


def evaluate(config: Config, folder: Path) -> Outcome:
    trained = config.folder("train") / "model"
    require_intact(config.folder("prepare_data"), "test.jsonl")
    require_intact(trained.parent, "model/")
    problems, rewards = load_split(config, "test"), Rewards(config.reward, prompt=config.prompt)
    folder.mkdir(parents=True, exist_ok=True)

    # The hub's model may have changed since training.
    revision = None if Path(config.model).is_dir() else read_record(trained.parent).model_revision
    # One engine serves both models, and keeps its graphs. The GPU holds only the packed weights.
    tokenizer, device = load_tokenizer(config.model, revision), default_device()
    samples, cap = max(config.evaluation.pass_at, default=1), config.evaluation.max_new_tokens
    longest = max(map(len, encode_prompts(problems, tokenizer, config.prompt)))
    demand = Demand(len(problems), len(problems) * samples, longest, cap, None, config.kernels)
    plan = plan_memory(load_architecture(config.model, revision), demand, device)
    model = load_model(config.model, revision, device="cpu")
    tokens = {"vocab_size": len(tokenizer), "eos_ids": eos_ids(model, tokenizer)}
    engine, decoder = engine_alone(model, plan, device, kernels=config.kernels, **tokens)
    task = Task(config, engine, tokenizer, rewards)
    log.info("Answering %d test problems before training", len(problems))
    before = after = _answer(task, problems)
    if config.steps:
        decoder.load(load_model(str(trained), device="cpu"))
        log.info("Answering them after training")
        after = _answer(task, problems)
    for name, rows in (("before", before), ("after", after)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    summary = summarise(before, after)
    for score in in_words(summary, trained=bool(config.steps)):
        log.info("Test %s", score)
    if "gain" in summary:
        strict = (summary[model]["strict"]["accuracy"] for model in ("before", "after"))
        log.info("In the strict format: %.1f%% before and %.1f%% after", *strict)
    is_gsm8k = content_hash({"test": problems}) == GSM8K_TEST_HASH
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


def _answer(task: Task, problems: list[Problem]) -> list[dict[str, Any]]:
    config, settings = task.config, task.config.evaluation
    # Both models are judged as at the last step, or a reward's own schedule would pass for a gain.
    episodes = task.answer(problems, settings.max_new_tokens, config.steps)
    rows = [as_row(index, episode, task.rewards) for index, episode in enumerate(episodes)]
    if (ks := list(settings.pass_at)) and any(each.right is not None for each in episodes):
        draw = Draw(max(ks), settings.max_new_tokens, settings.pass_at_temperature, config.seed)
        for row, group in zip(rows, task.sample(problems, draw), strict=True):
            row |= {"pass_at": ks, "samples": [episode.completion for episode in group]}
    return rows
