import csv
import getpass
import hashlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from drgrpo.config import Config
from drgrpo.errors import UserError
from drgrpo.records import provenance
from drgrpo.records.inputs import Inputs
from drgrpo.records.outcome import Figure, Outcome
from drgrpo.records.record import read_record, read_run, write_record
from drgrpo.report.headline import headline_csv


def test_a_record_holds_hashes_settings_and_versions_and_reads_back(made_up):
    made_up.stage("prepare_data", files={"test.jsonl": "a", "rung.log": "grows", ".done": ""})
    record = made_up.stage("train", files={"model/weights": "b"}, needs=["prepare_data"])

    upstream = Path("results/made-up/prepare_data")
    assert read_record(upstream).outputs == {"test.jsonl": hashlib.sha256(b"a").hexdigest()}
    assert record.outputs == {"model/weights": hashlib.sha256(b"b").hexdigest()}
    expected = hashlib.sha256((upstream / "record.json").read_bytes()).hexdigest()
    assert record.inputs == {"prepare_data/record.json": expected}
    assert Config.model_validate(record.config) == made_up.config
    assert record.versions.keys() >= {"python", "torch", "transformers"}
    assert read_record(made_up.config.folder("train")) == record


def record_training(config, code):
    return write_record(config, "train", config.folder("train"), Inputs(), code, Outcome(), 1)


def test_a_record_names_no_host_user_or_machine_folder(made_up, tmp_path, monkeypatch):
    mine = tmp_path / "mine.yaml"
    mine.write_text("steps: 3")
    arguments = ["train", f"--configfile={mine}", f"data={Path.home()}/sums.csv", "/a/b/c/d.py"]
    monkeypatch.setattr(sys, "argv", [f"{sys.prefix}/bin/drgrpo", *arguments])
    record = record_training(made_up.config, provenance.describe_code())

    assert record.command == [
        "drgrpo",
        "train",
        "--configfile=mine.yaml",
        "data=~/sums.csv",
        ".../c/d.py",
    ]
    text = Path("results/made-up/train/record.json").read_text()
    for private in (
        str(tmp_path),
        sys.prefix,
        f'"{socket.gethostname()}"',
        f'"{getpass.getuser()}"',
    ):
        assert private not in text


def test_a_record_keeps_the_code_that_the_stage_started_with(made_up, monkeypatch):
    started, origin = provenance.source_hash(), provenance.describe_code()
    monkeypatch.setattr(provenance, "source_hash", lambda: "edited since")
    assert record_training(made_up.config, origin).code.source == started


def test_a_failed_write_leaves_the_old_record_whole(made_up, monkeypatch):
    old = made_up.stage("train")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        made_up.stage("train", Outcome(skipped="new"))
    folder = made_up.config.folder("train")
    assert read_record(folder) == old
    assert [path.name for path in folder.iterdir()] == ["record.json"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 3}', "upgrade drgrpo"),
        ('{"format": 1}', "damaged"),
        ('{"form', "damaged"),
        ("[]", "damaged"),
    ],
)
def test_a_newer_or_damaged_record_is_refused_in_one_line(tmp_path, text, message):
    (tmp_path / "record.json").write_text(text)
    with pytest.raises(UserError, match=message):
        read_record(tmp_path)


def test_the_commit_is_that_of_the_repository_that_tracks_the_code(tmp_path, monkeypatch):
    def git(*arguments):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        return subprocess.check_output(["git", "-C", tmp_path, *identity, *arguments], text=True)

    package = tmp_path / "drgrpo"
    package.mkdir()
    (package / "__init__.py").write_text("")
    monkeypatch.setattr(provenance, "PACKAGE", package)
    monkeypatch.delenv("DRGRPO_COMMIT", raising=False)
    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "Someone else's work")
    assert provenance.describe_code().commit is None

    git("add", "drgrpo")
    git("commit", "-q", "-m", "Ours")
    (tmp_path / "results").mkdir()
    (tmp_path / "results" / "headline.csv").write_text("")
    clean = provenance.describe_code()
    assert (clean.commit, clean.dirty) == (git("rev-parse", "HEAD").strip(), False)

    (package / "__init__.py").write_text("edited = True")
    edited = provenance.describe_code()
    assert edited.label == f"{clean.commit[:12]}-dirty"
    assert edited.source != clean.source


def test_with_no_git_the_code_is_named_by_its_hash_or_by_a_stated_commit(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("DRGRPO_COMMIT", raising=False)
    code = provenance.describe_code()
    assert code.label == f"source-{code.source[:12]}"
    monkeypatch.setenv("DRGRPO_COMMIT", "a" * 40 + "-dirty")
    assert provenance.describe_code().label == "a" * 12 + "-dirty"


def test_the_card_in_use_is_described_whatever_its_place(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'Card A, 81920, 580.1'\necho 'Card B, 24576, 580.1'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(provenance, "gpu_name", lambda: "Card B")
    hardware = provenance.describe_hardware()
    assert (hardware.gpu, hardware.gpu_memory_gib, hardware.driver) == ("Card B", 24, "580.1")


def test_a_model_is_pinned_by_its_hub_commit_or_by_its_files(tmp_path, monkeypatch):
    cached = tmp_path / "models--someone--tiny"
    for name, text in {"refs/main": "c0ffee", "snapshots/c0ffee/config.json": "{}"}.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert provenance.model_revision("someone/tiny", None) == "c0ffee"

    local = cached / "snapshots" / "c0ffee"
    before = provenance.model_revision(str(local), None)
    (local / "config.json").write_text(json.dumps({"edited": True}))
    assert provenance.model_revision(str(local), None) != before


def headline_rows():
    return list(csv.reader(headline_csv(read_run(Path("results/made-up"))).splitlines()))


def test_headline_has_a_row_per_figure_and_card(made_up, monkeypatch):
    made_up.timings("time_fused", {"drgrpo": 0.5})
    made_up.timings("time_baseline", {"stock_graph": 2.0})
    made_up.timings("compare_peers", {"vllm": 3.0, "drgrpo": 0.6})
    commit = read_record(Path("results/made-up/time_fused")).code.label
    header, *rows = headline_rows()
    assert ",".join(header) == "measure,workload,system,value,unit,gpu,commit"
    assert rows[1] == ["rollout", "small", "drgrpo", "0.5", "ms per step", "Made-up GPU", commit]
    assert [row[2] for row in rows] == ["stock_graph", "drgrpo", "vllm"]

    monkeypatch.setattr(provenance, "gpu_name", lambda: "Other GPU")
    made_up.timings("compare_peers", {"vllm": 3.0, "drgrpo": 0.6})
    assert headline_rows()[-1][2:6] == ["drgrpo", "0.6", "ms per step", "Other GPU"]


def test_a_name_that_looks_like_a_formula_stays_text_in_the_headline(made_up):
    figure = Figure(measure="accuracy", workload='=SUM(1,"2")', system="after", value=-1, unit="%")
    made_up.stage("evaluate", Outcome(figures=[figure]))
    assert headline_rows()[1][:4] == ["accuracy", '\'=SUM(1,"2")', "after", "-1"]
