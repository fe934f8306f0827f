"""A chat task with no answers, from the data to the export."""

import csv
import json
import os
import re
import shutil
from contextlib import chdir
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import pytest

from drgrpo.audit.export import export
from drgrpo.audit.findings import audit
from drgrpo.config.load import load_config
from drgrpo.episodes.task import Task
from drgrpo.records.files import read_rows
from drgrpo.records.record import read_record
from drgrpo.report.summary import summary
from drgrpo.stages.running import run_stage
from drgrpo.stages.runs import list_runs

RUN = Path("results/chat")
PROVENANCE = '<h2 id="provenance">'  # from where a report lists every setting
SYSTEM = {"role": "system", "content": "Herons."}
REWARDS = """
def mean_id(prompts, completions, completion_ids):
    assert (prompts[0][0]["role"], completions[0][0]["role"]) == ("system", "assistant")
    return [sum(ids) / len(ids) for ids in completion_ids]

def odd_only(number):
    return [value if value % 2 else None for value in number]
"""


def reproduce(
    model, stages=("prepare_data", "train", "evaluate", "report"), answers=False, **changes
):
    Path("mine.py").write_text(REWARDS)
    chats = [[SYSTEM, {"role": "user", "content": "?" * n}] for n in range(1, 41)]
    answer = {"answer": "2x+1"} if answers else {}
    lines = [json.dumps({"prompt": chat, "number": n} | answer) for n, chat in enumerate(chats)]
    Path("chats.jsonl").write_text("\n".join(lines))
    functions = ["mine.py:mean_id", {"function": "mine.py:odd_only", "weight": 2}]
    settings = {"run": "chat", "model": str(model), "data": "chats.jsonl", "steps": 2}
    settings |= {"preset": "cpu", "kernels": "torch", "update.learning_rate": 0.01}
    settings |= {"reward": {"cut_off": None, "functions": functions}}
    settings |= {"rollout.max_new_tokens": 3, "evaluation.max_new_tokens": 3}
    for name in stages:
        run_stage(load_config(settings | changes), name)


@pytest.fixture(scope="module")
def made_once(tiny_model_folder, tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("chat")):
        reproduce(tiny_model_folder)
        return Path.cwd()


@pytest.fixture
def chat_run(made_once):
    """Without the user's code, which nothing here may need."""
    shutil.copytree(made_once / "results", "results")


def test_every_place_gives_each_reward_and_none_gives_an_accuracy(chat_run):
    before, after = (read_rows(RUN / f"evaluate/{name}.jsonl") for name in ("before", "after"))
    for row in after:
        parts = row["rewards"]
        assert row["reward"] == pytest.approx(parts["mean_id"] + 2 * (parts["odd_only"] or 0))
        assert row["lenient"] is parts["answer"] is None
    old, new = (fmean(row["rewards"]["mean_id"] for row in rows) for rows in (before, after))
    gain = read_record(RUN / "evaluate").details["rewards"]["reward/mean_id"]["gain"]
    assert gain["low"] <= gain["mean"] == pytest.approx(new - old)
    assert old != new

    words = f"{new - old:+.3f} (95%: {gain['low']:+.3f} to {gain['high']:+.3f})"
    page, headline = (
        (RUN / "report" / name).read_text() for name in ("report.html", "headline.csv")
    )
    listed = "\n".join(row[-1] for row in list_runs())
    for text in (summary(RUN), listed):
        assert f"reward/mean_id: {old:.3f} to {new:.3f}, {words}" in text
    assert words in page
    for text in (summary(RUN), listed, page, headline):
        assert "reward/odd_only" in text
        assert "accuracy" not in text.lower().partition(PROVENANCE)[0]
    values = {(row[0], row[2]): row[3] for row in csv.reader(headline.splitlines())}
    assert values["reward/mean_id", "gain_low"] == f"{gain['low']:.5g}"


def test_the_audit_recomputes_the_means_and_the_export_holds_no_chat(chat_run, made_up):
    assert audit(RUN) == []
    export(RUN, Path("kept"))
    assert "Herons" in (RUN / "evaluate/after.jsonl").read_text()
    assert not [file for file in Path("kept").rglob("*.*") if b"Herons" in file.read_bytes()]

    def flatter(record):
        record["details"]["rewards"]["reward/odd_only"]["after"]["mean"] += 1
        record["figures"][3]["value"] += 1

    made_up.forge(RUN / "evaluate", flatter)
    faults = "\n".join(audit(RUN))
    assert "rewards.reward/odd_only.after.mean is" in faults
    assert "/gain_low is" in faults


def test_no_steps_score_the_start_model_in_one_pass(tiny_model_folder, made_once):
    with patch.object(Task, "answer", autospec=True, side_effect=Task.answer) as answer:
        reproduce(tiny_model_folder, steps=0)
    assert answer.call_count == 2  # the validation, and the test split
    assert read_rows(RUN / "evaluate/after.jsonl") == read_rows(
        made_once / RUN / "evaluate/before.jsonl"
    )
    assert ", untrained (95%: " in summary(RUN)
    assert (RUN / "report/learning.png").exists()
    assert audit(RUN) == []


def test_a_grader_that_is_off_gives_no_accuracy_anywhere(tiny_model_folder):
    passing = {"train.pass_at": 2, "evaluation.pass_at": [2]}
    reproduce(tiny_model_folder, answers=True, **{"reward.correct": 0}, **passing)
    files = [
        *RUN.glob("logs/*.log"),
        *RUN.glob("report/*.[ch][st][vm]*"),
        RUN / "train/metrics.jsonl",
    ]
    for text in (summary(RUN), str(list_runs()), *map(Path.read_text, files)):
        assert not {"accuracy", "length_wrong", "pass_at_k"} & {
            *re.split(r"\W|validation_", text.lower().partition(PROVENANCE)[0])
        }
    assert "reward/mean_id" in summary(RUN)
    assert audit(RUN) == []


def test_a_reward_file_that_changes_folder_keeps_it_and_moves_no_result(tiny_model_folder):
    Path("task").mkdir()
    Path("task/scale").write_text("3")
    Path("moves.py").write_text(
        "import os\nos.chdir('task')\n"
        "def f(completions):\n"
        "    return [int(open('scale').read())] * len(completions)\n"
    )
    model = os.path.relpath(tiny_model_folder)
    stages = ("prepare_data", "train", "evaluate")
    reproduce(model, stages, reward={"cut_off": None, "functions": ["moves.py:f"]})
    assert {row["reward"] for row in read_rows(RUN / "evaluate/after.jsonl")} == {3}
    assert (RUN / "train/model/config.json").exists()
    assert not Path("task/results").exists()


def test_intervals_from_the_series_that_0_2_used_pass_their_audit(chat_run, made_up):
    def by_the_series(record, version):
        gain = record["details"]["rewards"]["reward/mean_id"]["before"]
        gain["high"] = gain["mean"] + (gain["high"] - gain["mean"]) * 0.9995
        record["format"] = version

    shutil.rmtree(RUN / "report")
    made_up.forge(RUN / "evaluate", lambda record: by_the_series(record, 2))
    assert "before.high is" in "".join(audit(RUN))
    made_up.forge(RUN / "evaluate", lambda record: by_the_series(record, 1))
    assert "before.high is" not in "".join(audit(RUN))
