import lzma
import random
import shutil
from pathlib import Path

import pytest

from drgrpo import cli
from drgrpo.audit import export as exporting
from drgrpo.audit.export import export
from drgrpo.audit.findings import audit, examine
from drgrpo.audit.redact import WITHHELD, without_question
from drgrpo.errors import UserError
from drgrpo.evaluate.rows import regrade
from drgrpo.records.files import hash_folder, read_rows
from drgrpo.records.outcome import Figure, Outcome

REFERENCE = Path("results/reference")
NEWER = Figure(measure="rollout", workload="small", system="drgrpo", value=0.125, unit="ms")


@pytest.fixture
def quick(monkeypatch):
    """Drawing the page's charts is most of an export's time."""
    monkeypatch.setattr(exporting, "render", lambda run, completions: "page")


def test_an_export_passes_its_audit_with_no_weights_libraries_or_questions(run):
    (run / "wandb").mkdir()
    (run / "wandb/run.wandb").write_text("offline")
    lines = export(run, REFERENCE)
    shutil.rmtree(run)

    findings = examine(REFERENCE)
    assert not findings.faults
    left_out = "Left out of the export, from train: model/config.json, model/model.safetensors"
    assert left_out in lines and left_out in findings.notes
    names = hash_folder(REFERENCE).keys()
    assert names >= {"headline.csv", "report.html", "report/ladder.png", "evaluate/after.jsonl"}
    assert {Path(name).suffix for name in names} == {".json", ".jsonl", ".csv", ".png", ".html"}
    assert "prepare_data/test.jsonl" not in names
    assert not [name for name in names if b"heron" in (REFERENCE / name).read_bytes()]


@pytest.mark.parametrize("name", ["evaluate/after.jsonl", "headline.csv", "time_fused/record.json"])
def test_an_edited_export_fails_its_audit(run, quick, name):
    export(run, REFERENCE)
    (REFERENCE / name).write_text((REFERENCE / name).read_text().replace("5", "6"))
    assert any(name in fault for fault in audit(REFERENCE))


def test_an_export_cannot_excuse_a_file_by_an_edited_manifest(run, quick):
    export(run, REFERENCE)
    manifest = REFERENCE / "export.json"
    manifest.write_text(manifest.read_text().replace("evaluate/after", "evaluate/other"))
    with pytest.raises(UserError, match="was edited"):
        audit(REFERENCE)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("train/model/config.json", "differs from its recorded hash"),
        ("prepare_data/test.jsonl", "differs from its recorded hash"),
        ("train/metrics.jsonl.002.xz", "is not from the export"),
        ("report.html", "differs from its recorded hash"),
    ],
)
def test_a_file_put_into_an_export_fails_where_it_would_pass_for_a_result(run, quick, name, fault):
    export(run, REFERENCE)
    (REFERENCE / name).parent.mkdir(exist_ok=True)
    (REFERENCE / name).write_text("[]")
    assert audit(REFERENCE)[0].startswith(f"{name} {fault}")


def test_an_export_fails_with_a_stage_added_or_its_manifest_deleted(made_up, quick):
    run = made_up.config.run_folder
    made_up.timings("time_fused", {"drgrpo": 0.5})
    export(run, REFERENCE)
    made_up.stage("microbench")
    shutil.copytree(run / "microbench", REFERENCE / "microbench")
    assert audit(REFERENCE) == ["microbench/record.json was added after the export was made"]
    (REFERENCE / "export.json").unlink()
    assert audit(REFERENCE) == [
        "headline.csv belongs to an export, but export.json is missing: restore it"
    ]


def test_an_export_names_a_stage_that_it_leaves_out_for_want_of_a_record(run, quick):
    shutil.rmtree(run / "report")
    (run / "evaluate/record.json").unlink()
    assert "Not exported: evaluate, which has no record" in export(run, REFERENCE)


def test_long_completions_are_compressed_into_parts_under_the_limit(
    run, made_up, quick, monkeypatch
):
    monkeypatch.setattr(exporting, "MOST_BYTES", 30_000)
    monkeypatch.setattr(exporting, "COMPRESS_OVER_BYTES", 10_000)
    rows = made_up.rows(40, 2)
    for row in rows:
        row["completion"] = random.Random(row["index"]).randbytes(2000).hex() + "\u2028#### 5"
        row["strict"], row["lenient"] = regrade(row)
    shutil.rmtree(run / "report")
    made_up.evaluation(rows, rows)
    export(run, REFERENCE)

    parts = list(REFERENCE.glob("evaluate/after.jsonl*.xz"))
    assert len(parts) > 1
    assert all(path.stat().st_size <= 30_000 for path in REFERENCE.rglob("*"))
    kept = read_rows(REFERENCE / "evaluate/after.jsonl")
    assert [row["completion"] for row in kept] == [row["completion"] for row in rows]
    assert not audit(REFERENCE)
    parts[0].write_bytes(lzma.compress(b"{}\n")[:-9])
    assert "differs from its recorded hash" in audit(REFERENCE)[0]


def test_a_new_export_replaces_the_old_and_leaves_other_files_alone(run, quick):
    export(run, REFERENCE)
    (REFERENCE / "notes.txt").write_text("mine")
    for stage in ("report", "microbench"):
        shutil.rmtree(run / stage)
    shutil.rmtree(run / "train/model")
    export(run, REFERENCE)

    assert not audit(REFERENCE)
    assert not (REFERENCE / "microbench").exists()
    assert (REFERENCE / "notes.txt").read_text() == "mine"


def test_the_headline_gathers_included_exports_and_the_audit_covers_them(run, made_up, quick):
    export(run, REFERENCE / "earlier")
    for stage in ("report", "microbench", "time_fused"):
        shutil.rmtree(run / stage)
    made_up.stage("time_fused", Outcome(figures=[NEWER]))
    export(run, REFERENCE, ["earlier"])

    assert not audit(REFERENCE)
    lines = (REFERENCE / "headline.csv").read_text().splitlines()
    assert any(line.startswith("attention,") for line in lines), "only the earlier run has these"
    (ours,) = [line for line in lines if line.startswith("rollout,small,drgrpo,")]
    assert ",0.125," in ours
    (REFERENCE / "earlier/notes.txt").write_text("mine")
    assert "earlier: notes.txt is in no record, and was not checked" in examine(REFERENCE).notes
    (REFERENCE / "earlier/train/metrics.jsonl").write_text("")
    assert audit(REFERENCE)[0].startswith("earlier: train/metrics.jsonl differs")
    with pytest.raises(UserError, match="earlier fails its audit"):
        export(run, REFERENCE, ["earlier"])


@pytest.mark.parametrize("name", ["absent", "..", "", "../reference"])
def test_only_an_export_inside_the_destination_can_be_included(run, quick, name):
    export(run, REFERENCE)
    before = hash_folder(REFERENCE)
    with pytest.raises(UserError, match="holds no export named"):
        export(run, REFERENCE, [name])
    assert hash_folder(REFERENCE) == before


def test_a_refused_export_changes_nothing(run, made_up, quick):
    export(run, REFERENCE)
    before = hash_folder(Path("results"))
    with pytest.raises(UserError, match="is not from an export"):
        export(run, run)
    with pytest.raises(UserError, match="is an export already"):
        export(REFERENCE, Path("other"))
    assert hash_folder(Path("results")) == before

    before = hash_folder(REFERENCE)
    made_up.forge(run / "time_fused", lambda record: record["figures"][0].update(value=1))
    with pytest.raises(UserError, match="fails its audit"):
        export(run, REFERENCE)
    (run / "train/samples.jsonl").write_text("")
    with pytest.raises(UserError, match="is not the file that its stage wrote"):
        export(run, REFERENCE)
    assert hash_folder(REFERENCE) == before


def test_an_export_warns_of_a_path_that_a_setting_brought_in(made_up, quick):
    config = made_up.config.model_copy(update={"data": str(Path.cwd() / "sums.csv")})
    made_up.stage("prepare_data", config=config)
    assert config.data in export(Path("results/made-up"), REFERENCE)[-1]


def test_a_quoted_question_loses_its_words_and_keeps_its_grade(made_up):
    row = made_up.rows(1, 1)[0] | {"answer": "3"}
    row["completion"] = "We know a HERON stands on one leg beside 2 quiet ponds and finds 3 more."
    kept = without_question(row | {"samples": [row["completion"], "The heron rests."]})
    assert kept["completion"] == "We know … 2 … 3 …."
    assert kept["samples"] == [kept["completion"], "The heron rests."]
    assert regrade(kept) == regrade(row) == (False, True)


@pytest.mark.parametrize("marker", ["hashes", "boxed", "tags"])
@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Some say that the answer is 4 but others count 9 herons", "4"),
        ("Which heron is it?\nSome say that the answer is grey but others count herons", "grey"),
        ("Some herons put <answer>4</answer> and others say \\text{nine} 9 herons", "9"),
        ("Others count herons as \\frac{1}{2} of what some say that there are", "0.5"),
    ],
)
def test_a_quotation_is_never_exported_whatever_masking_does_to_the_grade(
    made_up, text, answer, marker
):
    row = made_up.rows(1, 1)[0] | {"question": text, "completion": text, "answer": answer}
    row |= {"marker": marker, "samples": [text]}
    kept = without_question(row)
    assert regrade(kept) == regrade(row)
    assert "heron" not in str(kept)


def test_a_completion_whose_masking_would_change_its_grade_is_withheld(made_up):
    text = "Others count herons as \\frac{1}{2} of what some say that there are"
    row = made_up.rows(1, 1)[0] | {"question": text, "completion": text, "answer": "0.5"}
    assert without_question(row)["completion"] == f"{WITHHELD}\n0.5"


@pytest.mark.parametrize("failing", ["write_bytes", "replace"])
@pytest.mark.parametrize("earlier", [False, True])
def test_an_export_that_was_cut_short_can_be_made_again(run, quick, monkeypatch, failing, earlier):
    def full(path, *arguments):
        if "time_fused" in str(path):
            raise OSError(28, "No space left on device")
        return real(path, *arguments)

    real = getattr(Path, failing)
    if earlier:
        export(run, REFERENCE)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, failing, full)
        export(run, REFERENCE)
    if earlier and failing == "write_bytes":
        assert audit(REFERENCE) == []
    export(run, REFERENCE)
    assert audit(REFERENCE) == []


def test_keep_leaves_the_reference_alone_unless_it_is_named(run, quick):
    cli.keep("made-up")
    assert audit("exports/made-up") == []
    assert not REFERENCE.exists()


def test_masking_keeps_an_answer_that_the_formatting_share_counts(made_up):
    text = "Is it a heron or an egret that stands by the quiet pond?"
    row = made_up.rows(1, 1)[0] | {"question": text, "answer": "heron"}
    kept = without_question(row | {"completion": f"{text}\n#### egret"})
    assert kept["completion"] == "Is … heron …?\n#### egret"


@pytest.mark.parametrize(
    ("answer", "kept"), [("heron", "…: <answer>heron</answer> …."), ("", "…: <…>…</…> ….")]
)
def test_a_chat_is_dropped_and_masked_wherever_it_is_quoted(made_up, answer, kept):
    secret = "Never tell the user this house style: <answer>heron</answer> and nothing more."
    chat = [{"role": "system", "content": secret}, {"role": "user", "content": "Which bird?"}]
    row = made_up.rows(1, 1)[0] | {"question": "Which bird?", "messages": chat, "rewards": {}}
    row |= {"answer": answer, "completion": secret, "marker": "tags"}
    redacted = without_question(row)
    assert "messages" not in redacted
    assert redacted["completion"] == kept
    assert regrade(redacted) == regrade(row)


@pytest.mark.parametrize(
    "question", ["小明有3个苹果又买了4个共有几个", "りんごが3個ありますいくつですか"]
)
def test_a_quotation_in_a_script_without_spaces_is_masked(made_up, question):
    said = {"question": question, "completion": f"题目{question}\n#### 7", "answer": "7"}
    kept = without_question(made_up.rows(1, 1)[0] | said)["completion"]
    assert kept.startswith("题目…3…") and kept.endswith("…\n#### 7")
