"""A made-up run: invented figures in the shapes that the stages write, recorded for real."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from drgrpo.config import Config
from drgrpo.evaluate.rows import regrade
from drgrpo.evaluate.scores import summarise
from drgrpo.records import provenance
from drgrpo.records.files import sha256
from drgrpo.records.inputs import Inputs
from drgrpo.records.outcome import Figure, Outcome
from drgrpo.records.record import RECORD, seal_of, write_record
from drgrpo.report.stage import report
from drgrpo.rewards.checkers import GRADER

CONFIG = Config(run="made-up", model="someone/tiny-model", data="generated", steps=30)
SCRIPT = "<script>document.title = 'ran'</script>"


def question(index):
    return f"A heron stands on one leg beside {index + 2} quiet ponds and finds 3 more. How many?"


def record_stage(stage, outcome=None, files=None, needs=(), config=CONFIG):
    for name, content in (files or {}).items():
        path = config.folder(stage) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        rows = content if isinstance(content, list) else None
        path.write_text(content if rows is None else "".join(json.dumps(r) + "\n" for r in rows))
    read = {f"{need}/{RECORD}": sha256(config.folder(need) / RECORD) for need in needs}
    origin = Inputs(settings={"seed": config.seed}, read=read), provenance.describe_code()
    return write_record(config, stage, config.folder(stage), *origin, outcome or Outcome(), 1.5)


def graded_rows(count, right_every):
    rows = []
    for index in range(count):
        given = index + 5 if index % right_every == 0 else 1
        opening = {0: SCRIPT, 1: question(index)}.get(index, "Add them.")
        row = {"index": index, "question": question(index), "answer": str(index + 5)}
        row |= {"completion": f"{opening}\n#### {given}", "tokens": 20, "finished": True}
        row["grader"] = GRADER
        row["strict"], row["lenient"] = regrade(row)
        rows.append(row)
    return rows


def record_timings(stage, milliseconds, needs=()):
    figures, rungs, files = [], [], {}
    for system, value in milliseconds.items():
        figure = Figure.median(
            "rollout", "small", system, "ms per step", [value, value + 1, 0.9 * value]
        )
        figures.append(figure)
        files[f"{system}-small.json"] = json.dumps({"figures": [figure.model_dump()]})
        breaks = ["cannot trace <raw launch>"] if system.endswith("naive") else []
        rung = {"system": system, "workload": "small", "ms_per_step": value, "graph_breaks": breaks}
        rungs.append(rung | {"kernel_launches": 9.0, "graph_launches": 1.0, "gpu_busy": 0.5})
    step = {"system": "drgrpo", "workload": "small", "rollout": 2, "reward": 0.1, "update": 1}
    details = {"rungs": rungs, "phases": [step] if "drgrpo" in milliseconds else []}
    record_stage(stage, Outcome(figures=figures, details=details), files, needs)


def record_evaluation(before, after):
    scores = summarise(before, after)
    figures = [
        Figure(measure="accuracy", workload=CONFIG.model, system=system, value=value, unit="%")
        for system in ("before", "after")
        for value in [scores[system]["lenient"]["accuracy"]]
    ]
    files = {"before.jsonl": before, "after.jsonl": after}
    outcome = Outcome(figures=figures, details=scores)
    record_stage("evaluate", outcome, files, ("prepare_data", "train"))


def record_report():
    outcome = report(CONFIG, CONFIG.folder("report"))
    record_stage("report", outcome, needs=outcome.details["stages"])


def record_run():
    record_stage("prepare_data", files={"test.jsonl": [{"question": question(0)}]})
    record_stage("build_kernels", files={"manifest.json": "{}", "attention.so": "library"})
    record_stage("verify_kernels", Outcome(skipped="no CUDA GPU here"), needs=["build_kernels"])
    profile = {"workload": "small", "kernel": "gate_up", "launches": 24, "microseconds": 150.0}
    attention = [Figure.median("attention", "small", "drgrpo", "µs per layer", [4.0, 4.5])]
    details = {"step_profile": [profile | {"floor_microseconds": 100.0}]}
    record_stage("microbench", Outcome(figures=attention, details=details))
    record_timings("time_baseline", {"generate": 30.0, "stock_graph": 2.0})
    record_timings("time_fused", {"generate_kernel_naive": 40.0, "drgrpo": 0.5})

    noise = random.Random(0)
    metrics = [{"step": 0, "validation_accuracy": 0.25}] + [
        {"step": step, "seconds": 2.0 * step, "reward": step / 50 + noise.random() / 5}
        for step in range(1, CONFIG.steps + 1)
    ]
    sample = {"question": question(7), "answer": "12", "completion": SCRIPT, "reward": 0.0}
    files = {"metrics.jsonl": metrics, "samples.jsonl": [{"step": 1} | sample]}
    files |= {"model/model.safetensors": "weights", "model/config.json": "{}"}
    details = {"steps": CONFIG.steps, "reward_first_fifth": 0.17, "reward_last_fifth": 0.65}
    record_stage("train", Outcome(details=details), files, ["prepare_data"])
    record_evaluation(graded_rows(20, 4), graded_rows(20, 2))
    record_report()


class MadeUp:
    """Hands the builders above to the tests."""

    config, script = CONFIG, SCRIPT
    question, stage, rows = map(staticmethod, (question, record_stage, graded_rows))
    timings, evaluation, report = map(
        staticmethod, (record_timings, record_evaluation, record_report)
    )

    @staticmethod
    def forge(folder, change):
        """Edits a record and seals it again, so that only recomputing can tell."""
        stored = json.loads((folder / RECORD).read_text())
        change(stored)
        (folder / RECORD).write_text(json.dumps(stored | {"seal": seal_of(stored)}))


@pytest.fixture
def made_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(provenance, "gpu_name", lambda: "Made-up GPU")
    return MadeUp


@pytest.fixture(scope="session")
def recorded_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(provenance, "gpu_name", lambda: "Made-up GPU")
        record_run()
    return folder


@pytest.fixture
def run(recorded_once, made_up):
    """A copy of the made-up run, in the working folder."""
    shutil.copytree(recorded_once / "results", "results")
    return Path("results") / CONFIG.run


@pytest.fixture
def python(tmp_path):
    """Runs a script in a new process, as a stage runs, with none of the user's W&B settings."""
    home = tmp_path / "home"
    home.mkdir()
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("WANDB", "NETRC", "XDG"))}
    clean |= {"HOME": str(home), "WANDB_ERROR_REPORTING": "false"}

    def run(script, **variables):
        done = subprocess.run(
            [sys.executable, "-c", script],
            env=clean | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert done.returncode == 0, done.stderr
        return done

    return run
