import json
import shutil
from pathlib import Path

import pytest

from drgrpo.audit.findings import audit, examine
from drgrpo.audit.manifest import read_manifest
from drgrpo.errors import UserError
from drgrpo.records.files import sha256

REFERENCE = Path(__file__).parents[2] / "results" / "reference"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_a_moved_run_passes_without_torch_and_says_what_was_checked(run, python):
    shutil.move(run, "elsewhere")
    script = """
import sys
from drgrpo.audit.findings import examine
findings = examine("elsewhere")
print(findings.faults, *findings.notes, sep="\\n")
assert "torch" not in sys.modules
"""
    faults, *notes = python(script).stdout.splitlines()
    assert faults == "[]"
    assert "verify_kernels: skipped. no CUDA GPU here" in notes
    assert any(
        note.startswith("evaluate") and "2 of 2 figures recomputed" in note for note in notes
    )


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("evaluate/after.jsonl", "Add them.", "Sum them."),
        ("evaluate/record.json", '"value": 50.0', '"value": 60.0'),
        ("time_fused/record.json", "Made-up GPU", "A slower GPU"),
        ("time_fused/drgrpo-small.json", "0.5", "0.4"),
        ("train/model/model.safetensors", "weights", "better weights"),
        ("train/metrics.jsonl", '"step": 3,', "not json"),
        ("report/headline.csv", "drgrpo,0.5", "drgrpo,0.1"),
        ("report/report.html", "50.0", "60.0"),
        ("microbench/record.json", "{", ""),
    ],
)
def test_any_edit_fails_and_names_the_file(run, name, old, new):
    edit(run / name, old, new)
    assert name in audit(run)[0]


def test_missing_files_and_stages_fail(run):
    (run / "evaluate/before.jsonl").unlink()
    shutil.rmtree(run / "prepare_data")
    faults = audit(run)
    assert "evaluate/before.jsonl is missing" in faults
    assert "train read prepare_data/record.json, but prepare_data has no usable record" in faults


def test_a_stage_whose_input_was_made_again_fails(run, made_up):
    made_up.stage("prepare_data", files={"test.jsonl": "other problems"})
    assert [fault.split()[0] for fault in audit(run)] == ["train", "evaluate", "report"]


def test_a_report_that_lacks_a_later_stage_fails(run, made_up):
    made_up.timings("compare_peers", {"vllm": 3.0})
    (fault,) = audit(run)
    assert "headline.csv" in fault and "vllm" in fault


def test_regrading_catches_an_edited_completion_whose_hash_was_mended(run, made_up):
    path = run / "evaluate/after.jsonl"
    edit(path, '#### 1"', '#### 6"')
    made_up.forge(path.parent, lambda record: record["outputs"].update({path.name: sha256(path)}))
    faults = audit(run)
    assert "evaluate: 1 rows of after.jsonl regrade otherwise, from index 1" in faults
    assert "evaluate: after.lenient.accuracy is 50, but regrading gives 55" in faults
    assert "evaluate: accuracy/someone/tiny-model/after is 50, but regrading gives 55" in faults


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"value": 0.1}, "is 0.1, but its samples' median is 0.5"),
        ({"value": 0.1, "samples": [0.1]}, "is not what drgrpo-small.json measured"),
    ],
)
def test_recomputing_catches_an_edited_timing_whose_seal_was_mended(run, made_up, change, fault):
    made_up.forge(run / "time_fused", lambda record: record["figures"][1].update(change))
    assert f"time_fused: rollout/small/drgrpo {fault}" in audit(run)


def test_a_doubled_step_fails(run, made_up):
    path = run / "train/metrics.jsonl"
    path.write_text(path.read_text() + json.dumps({"step": 30}) + "\n")
    made_up.forge(path.parent, lambda record: record["outputs"].update({path.name: sha256(path)}))
    assert "train: metrics.jsonl does not hold steps 1 to 30 once each" in audit(run)


def test_a_file_in_no_record_is_pointed_out(run):
    (run / "train/notes.txt").write_text("mine")
    findings = examine(run)
    assert not findings.faults
    assert "train/notes.txt is in no record, and was not checked" in findings.notes


def test_a_folder_with_no_run_does_not_pass(tmp_path):
    with pytest.raises(UserError, match="holds no finished stage"):
        audit(tmp_path)


def test_the_committed_reference_passes_with_every_export_in_it():
    inside = {path.parent.name for path in REFERENCE.glob("*/export.json")}
    assert set(read_manifest(REFERENCE).included) == inside
    assert audit(REFERENCE) == []
