import json
import shutil
from pathlib import Path

import pytest
from project import unpack_stored

from drgrpo.audit.findings import audit, examine
from drgrpo.audit.manifest import read_manifest
from drgrpo.errors import UserError
from drgrpo.records.files import sha256
from drgrpo.records.outcome import Outcome
from drgrpo.records.record import STAGE_ORDER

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


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("name", ["train/notes.txt", "verify_kernels/a.json", "notes.txt", "old/a"])
def test_a_file_in_no_record_is_pointed_out(run, name):
    put(run / name)
    findings = examine(run)
    assert not findings.faults
    assert f"{name.removesuffix('/a')} is in no record, and was not checked" in findings.notes


def test_working_files_are_no_stages_and_are_named_as_unchecked(run):
    shutil.copytree(run, "kept")
    shutil.copytree("kept", run / "replaced/1")
    shutil.copytree(run / "train", run / ".train.draft")
    for name in ("logs/a.log", "wandb/a", "checkpoints/a/b"):
        put(run / name)
    (run / "config.yaml").write_text("steps: 30")
    for name in ("train/model/.hidden", "evaluate/more.log"):
        put(run / name)
    findings = examine(run)
    assert findings.faults == audit(run / "replaced/1") == []
    assert findings.notes[-2].startswith("replaced/ was not checked")
    assert findings.notes[-1].endswith(
        "were not checked: .train.draft, checkpoints, config.yaml, evaluate/more.log, logs, "
        "train/model/.hidden, wandb"
    )


@pytest.mark.parametrize("stage", ["prepare_data", "time_fused", "train", "evaluate", "report"])
def test_results_whose_record_was_deleted_fail_even_if_no_stage_read_them(run, made_up, stage):
    for later in STAGE_ORDER[STAGE_ORDER.index(stage) + 1 :]:
        shutil.rmtree(run / later, ignore_errors=True)
    made_up.stage("compare_peers")
    (run / stage / "record.json").unlink()
    assert any(fault.startswith(f"{stage} has results but no record") for fault in audit(run))


@pytest.mark.parametrize("linked", [False, True])
def test_a_file_added_to_the_model_fails(run, linked):
    if linked:
        (run / "train/model").rename("elsewhere")
        (run / "train/model").symlink_to(Path("elsewhere").absolute())
    assert audit(run) == []
    put(run / "train/model/adapter_config.json")
    (run / "train/model/chat_template.jinja").symlink_to("nowhere")
    assert [fault.split()[0] for fault in audit(run)] == [
        "train/model/adapter_config.json",
        "train/model/chat_template.jinja",
    ]


def test_a_link_is_judged_by_what_it_leads_to(run):
    (run / "evaluate/before.jsonl").unlink()
    (run / "evaluate/before.jsonl").symlink_to("after.jsonl")
    (run / "evaluate/loop").symlink_to(".")
    findings = examine(run)
    assert findings.faults[0] == "evaluate/before.jsonl differs from its recorded hash"
    assert "evaluate/loop is in no record, and was not checked" in findings.notes


def test_swapped_completions_fail_even_with_their_hashes_swapped(run, made_up):
    before, after = (run / "evaluate" / name for name in ("before.jsonl", "after.jsonl"))
    texts = before.read_text(), after.read_text()
    after.write_text(texts[0]), before.write_text(texts[1])
    hashes = {path.name: sha256(path) for path in (before, after)}
    made_up.forge(run / "evaluate", lambda record: record["outputs"].update(hashes))
    assert "evaluate: after.lenient.accuracy is 50, but regrading gives 25" in audit(run)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda rows: rows, None),
        (lambda rows: rows[:-1], "its rows are not the 4 test problems, once each"),
        (lambda rows: rows[::2] * 2, "its rows are not the 4 test problems, once each"),
        (
            lambda rows: [*rows[:3], rows[3] | {"answer": "1", "strict": True, "lenient": True}],
            "its rows have other reference answers than the test split",
        ),
    ],
)
def test_an_evaluation_must_be_of_the_whole_test_split(made_up, change, fault):
    rows = made_up.rows(4, 2)
    made_up.stage("prepare_data", Outcome(details={"counts": {"test": 4}}), {"test.jsonl": rows})
    made_up.stage("train", Outcome(details={"steps": 0}))
    made_up.evaluation(change(rows), change(rows))
    assert audit(made_up.config.run_folder) == ([f"evaluate: {fault}"] if fault else [])


def test_what_the_first_release_stored_passes_or_says_why_not():
    unpack_stored()
    for folder in ("results/finished", "results/gpu", "results/stopped", "export"):
        assert audit(folder) == []
    unfinished = "train: has no record, as it has not finished, and was not checked"
    assert unfinished in examine("results/stopped").notes
    (fault,) = audit("results/python")
    assert "never written" in fault


def test_a_folder_with_no_run_does_not_pass(tmp_path):
    with pytest.raises(UserError, match="holds no finished stage"):
        audit(tmp_path)


def test_the_committed_reference_passes_with_every_export_in_it():
    inside = {path.parent.name for path in REFERENCE.glob("*/export.json")}
    assert set(read_manifest(REFERENCE).included) == inside
    assert audit(REFERENCE) == []
