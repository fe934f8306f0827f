"""Which stages a change makes out of date, and what a stage refuses to start from."""

import json
import pkgutil
import shutil
from pathlib import Path

import pytest
from idle import BASE, USERS_FILES
from project import drgrpo

from drgrpo.config import Config
from drgrpo.config.load import flatten, load_config, merge
from drgrpo.config.task_files import FILES
from drgrpo.data.problem import Problem, save_split
from drgrpo.errors import UserError
from drgrpo.records import fingerprint
from drgrpo.records.files import locked
from drgrpo.records.outcome import Outcome
from drgrpo.stages import checks, running
from drgrpo.stages.changes import NOTED_CODE, changes, shaping
from drgrpo.stages.logs import last_mistake
from drgrpo.stages.runs import clean, list_runs
from drgrpo.stages.table import SHAPE_NOTHING, STAGES

LEARNING = {"train", "evaluate"}
DATA = {"prepare_data", *LEARNING}
KERNELS = {"build_kernels", "verify_kernels"}
LADDER = {"time_baseline", "time_fused", "compare_peers"}
ALL = [stage for stage in STAGES if stage not in ("sweep", "ablation")]


def outdated(overrides):
    config = load_config(merge(BASE, overrides))
    return {stage for stage in ALL if changes(config, stage)}


def test_a_setting_outdates_the_stages_that_it_shapes(idle):
    idle(*ALL)
    for change, expected in [
        ({"wandb.project": "other", "train.checkpoint_every": 3, "bench.parallel": 1}, set()),
        ({"evaluation.max_new_tokens": 9}, {"evaluate"}),
        ({"steps": 9}, LEARNING),
        ({"reward.correct": 2}, LEARNING),
        ({"prompt.template": "Solve: {question}"}, DATA),
        ({"model_revision": "v2"}, DATA | KERNELS),
        ({"kernels": "torch"}, KERNELS | LEARNING | {"microbench", "time_fused"}),
        ({"gpu": "H100"}, KERNELS | LEARNING | LADDER | {"microbench"}),
        ({"bench.repeats": 9}, LADDER),
        ({"bench.peers": ["trl"]}, {"compare_peers"}),
    ]:
        assert outdated(change) == expected, change


def test_a_users_file_outdates_the_stages_that_read_it(idle):
    idle(*ALL)
    for name, expected in [
        ("model/README.md", set()),
        ("model/model.safetensors", LEARNING),
        ("model/tokenizer.json", DATA),
        ("model/config.json", KERNELS | LEARNING),
        ("problems.csv", DATA),
        ("helper.py", LEARNING),
    ]:
        Path(name).write_text(USERS_FILES[name] + "\nedited = 1")
        assert outdated({}) == expected, name
        Path(name).write_text(USERS_FILES[name])


def test_every_setting_shapes_a_stage_or_is_known_not_to():
    used = {key for stage in STAGES for key in shaping(stage, Config().model_dump())}
    unused = set(dict(flatten(Config().model_dump()))) - used - set(SHAPE_NOTHING)
    assert {key for key in unused if not key.startswith("wandb.")} == {
        *("container", "preset", "run", "bench.parallel", "bench.timeout_seconds")
    }


def test_the_table_names_only_what_exists():
    defaults = Config().model_dump()
    for stage in STAGES.values():
        assert set(stage.shaped_by) <= {*defaults, *dict(flatten(defaults)), *FILES}
        assert callable(pkgutil.resolve_name(stage.function))
    entries = {entry for stage in STAGES.values() for entry in stage.also_runs}
    assert len({fingerprint.of_code(entry) for entry in entries}) == len(entries)


@pytest.mark.parametrize("stage", ["train", "microbench", "time_fused"])
def test_kernels_must_have_been_verified_on_this_gpu(idle, stage):
    idle("prepare_data")
    idle("build_kernels", "verify_kernels", gpu="H100")
    with pytest.raises(UserError, match="not passed verify_kernels on this A10G"):
        idle(stage)
    idle(stage, kernels="torch")
    idle("build_kernels", "verify_kernels", stage)


def test_a_model_can_be_evaluated_on_another_gpu_but_not_with_other_data(idle):
    idle("prepare_data", "train", kernels="torch")
    idle("evaluate", gpu=None, preset="gpu")
    assert "differs in kernels, gpu" in Path("results/r/logs/evaluate.log").read_text()
    Path("problems.csv").write_text("other")
    idle("prepare_data")
    with pytest.raises(UserError, match="train was made with other values of the data's files"):
        idle("evaluate", kernels="torch")


def test_an_input_that_is_replaced_under_a_stage_outdates_it(idle, monkeypatch):
    def meanwhile(*_):
        record = Path("results/r/train/record.json")
        (record.parent / "weights").write_text("other")
        record.write_text(
            json.dumps(json.loads(record.read_text()) | {"outputs": {"weights": "0"}})
        )
        return Outcome()

    idle("prepare_data", "train", kernels="torch")
    monkeypatch.setattr(running.pkgutil, "resolve_name", lambda name: meanwhile)
    idle("evaluate", kernels="torch")
    assert outdated({"kernels": "torch"}) & DATA == {"evaluate"}


def test_verifying_the_kernels_again_outdates_nothing(idle):
    idle(*ALL)
    idle("build_kernels", "verify_kernels")
    assert outdated({}) == set()


@pytest.mark.parametrize("differs", ["output", "file", "record", "skipped"])
def test_a_rerun_that_differs_from_what_the_run_holds_replaces_it(idle, monkeypatch, differs):
    def writing(text, skipped=None):
        def stage(config, folder):
            (folder / "train.jsonl").write_text(text)
            return Outcome(skipped=skipped)

        monkeypatch.setattr(running.pkgutil, "resolve_name", lambda name: stage)
        idle("prepare_data")

    writing("first")
    split, record = (Path("results/r/prepare_data", n) for n in ("train.jsonl", "record.json"))
    if differs == "file":
        split.write_text("edited")
    if differs == "record":
        record.write_text(json.dumps(json.loads(record.read_text()) | {"seconds": 9}))
    text = "second" if differs == "output" else "first"
    writing(text, "no reason" if differs == "skipped" else None)
    assert split.read_text() == text
    assert Path("results/r/replaced/1/prepare_data").exists()


def test_cleaning_leaves_the_data_of_a_model_that_has_not_been_replaced_yet(idle):
    idle("prepare_data", "train", kernels="torch")
    idle("prepare_data", kernels="torch", **{"dataset.seed": 1})
    assert next(clean(Path("results/r"))).startswith("Left results/r/replaced/1")
    idle("train", kernels="torch", **{"dataset.seed": 1})
    assert [*clean(Path("results/r"))] == ["Removed results/r/replaced/1"]


def test_an_adapters_base_is_watched_and_is_not_cleaned(idle):
    base, adapted = Path("results/a/replaced/1/train/model"), {"model": "lora", "kernels": "torch"}
    base.mkdir(parents=True)
    (base / "model.safetensors").write_text("weights")
    Path("lora").mkdir()
    Path("lora/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    idle("prepare_data", "train", "evaluate", **adapted)
    assert next(clean(Path("results/a"))).endswith("the run r starts from its model")
    (base / "model.safetensors").write_text("other weights")
    assert outdated(adapted) & DATA == LEARNING


@pytest.mark.parametrize("row", ["{}", "[]", "{"])
def test_a_damaged_run_hides_no_other(idle, row):
    idle("prepare_data")
    Path("results/odd/train").mkdir(parents=True)
    Path("results/odd/train/metrics.jsonl").write_text(row)
    assert [row[3] for row in list_runs()] == ["damaged: see drgrpo audit odd", "not trained"]


def test_the_reference_and_a_mistyped_name_are_not_listed_as_runs(idle):
    idle("prepare_data")
    Path("results/reference/train").mkdir(parents=True)
    with pytest.raises(UserError, match="has not finished"):
        idle("evaluate", run="typo")
    assert [row[0] for row in list_runs()] == ["r"]


def test_a_stopped_reruns_checkpoints_are_listed_and_outlast_cleaning(idle):
    idle("prepare_data", "train", kernels="torch")
    assert [row[3] for row in list_runs()] == ["trained"]
    (checkpoint := Path("results/r/checkpoints/abc/step-00000002")).mkdir(parents=True)
    assert [row[3] for row in list_runs()] == ["trained, and another training stopped"]
    assert next(clean(Path("results/r"))).startswith("Left results/r/checkpoints")
    assert checkpoint.exists()


def test_ctrl_c_is_a_stages_last_line(idle, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(running.pkgutil, "resolve_name", lambda name: interrupted)
    with pytest.raises(UserError, match="run the same command again"):
        idle("prepare_data")
    assert last_mistake(Path("results/r/logs/prepare_data.log"), 0).startswith("Stopped")


def test_a_running_stage_is_listed_and_cannot_be_started_again(idle, monkeypatch):
    def start_again(*_):
        assert "already running in results/r" in drgrpo("prepare_data", "run=r", succeeds=False)
        assert "running" in drgrpo("runs")
        assert "is running in results/r" in drgrpo("clean", "r", succeeds=False)
        return Outcome()

    monkeypatch.setattr(running.pkgutil, "resolve_name", lambda name: start_again)
    idle("prepare_data")
    assert "prepare_data" not in outdated({})


@pytest.mark.parametrize(
    ("planned", "found", "message"),
    [
        ("A100", None, "sees no GPU"),
        ("A100", "NVIDIA H100", "sees NVIDIA H100"),
        (None, "NVIDIA H100", "sees NVIDIA H100"),
        ("h100", "NVIDIA H100", "(?i)cannot use the .*H100"),
    ],
)
@pytest.mark.parametrize("stage", ["time_baseline", "build_kernels"])
def test_a_stage_never_runs_quietly_on_another_device(monkeypatch, planned, found, message, stage):
    monkeypatch.setattr(checks, "gpu_name", lambda: found)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(UserError, match=message):
        running.run_stage(load_config({"gpu": planned}), stage)


def test_a_path_is_no_part_of_what_a_stage_is_made_from(idle):
    idle(*ALL)
    spelled = {"model": "model/", "data": "./problems.csv", "reward.functions": ["./mine.py:brief"]}
    assert outdated(spelled) == outdated({"model": str(Path("model").absolute())}) == set()
    for old, new in {"model": "tiny", "problems.csv": "sums.csv", "mine.py": "ours.py"}.items():
        Path(old).rename(new)
    renamed = {"model": "tiny", "data": "sums.csv", "reward.functions": ["ours.py:brief"]}
    assert outdated(renamed) == outdated({}) == set()
    idle("evaluate", **renamed)
    assert outdated(renamed | {"reward.functions": ["ours.py:other"]}) >= LEARNING
    assert outdated({"model": "someone/else"}) >= DATA | KERNELS


def test_the_splits_of_a_folder_count_with_their_names(idle):
    Path("splits").mkdir()
    for name in ("test.csv", "train.csv"):
        Path("splits", name).write_text(name)
    idle("prepare_data", data="splits")
    Path("splits/test.csv").rename("splits/dev.csv")
    assert "prepare_data" in outdated({"data": "splits"})


def test_data_that_is_prepared_anew_retrains_only_if_its_splits_differ(idle):
    idle(*ALL)
    shutil.rmtree("results/r/prepare_data")
    idle("prepare_data")
    assert outdated({}) <= {"report"}
    Path("results/r/prepare_data/train.jsonl").unlink()
    assert "prepare_data" in outdated({})


def test_an_upgrade_reruns_nothing_and_edits_count_from_the_first_stage_after_it(idle, monkeypatch):
    def code_is(text):
        monkeypatch.setattr(fingerprint, "of_code", lambda *entries: text)

    with monkeypatch.context() as earlier:
        earlier.setattr("drgrpo.records.provenance.describe_versions", lambda: {"drgrpo": "0.2.9"})
        idle(*ALL)
    Path("results/r", NOTED_CODE).unlink()  # which that version would not have written
    code_is("upgraded")
    assert outdated({}) == set()
    idle("report")
    assert outdated({}) == set()
    code_is("edited")
    assert outdated({}) == set(ALL)


@pytest.mark.parametrize(
    ("busy", "refused"),
    [("train", "prepare_data"), ("prepare_data", "train"), ("evaluate", "train")],
)
def test_a_stage_does_not_run_beside_one_that_shares_its_files(idle, busy, refused):
    idle("prepare_data", "train", kernels="torch")
    with locked(Path(f"results/r/logs/.{busy}.lock")):
        with pytest.raises(UserError, match=f"{busy} is already running"):
            idle(refused, kernels="torch")
        idle("build_kernels", "report", kernels="torch")


def test_a_fits_folder_outlasts_the_next_fit_until_it_is_cleaned(idle):
    def fit(problems):
        def work(config, folder, tracker, inputs):
            trained.append(problems)
            (folder / "weights").write_text(problems)
            return Outcome()

        return running.run_fit(BASE, work, {"the problems": problems}, {}, None)

    trained = []
    first, second = fit("sums"), fit("products")
    assert (fit("sums"), fit("products")) == (first, second)
    assert trained == ["sums", "products"]
    assert [(folder / "weights").read_text() for folder in (first, second)] == trained
    assert changes(load_config(BASE), "train") == []
    list(clean(Path("results/r")))
    assert (first.exists(), second.exists()) == (False, True)


def test_a_model_is_not_evaluated_on_other_splits_than_it_was_trained_beside(idle, monkeypatch):
    def other_split(config, folder):
        (folder / "train.jsonl").write_text("other")
        return Outcome()

    idle("prepare_data", "train", kernels="torch")
    with monkeypatch.context() as patch:
        patch.setattr(running.pkgutil, "resolve_name", lambda name: other_split)
        idle("prepare_data", kernels="torch")
    with pytest.raises(UserError, match=r"other values of prepare_data/train\.jsonl"):
        idle("evaluate", kernels="torch")
    idle("report", kernels="torch")


def test_formulas_in_the_test_split_alone_stop_training(idle):
    idle("prepare_data")
    config = load_config(BASE | {"kernels": "torch"})
    save_split(config.folder("prepare_data") / "test.jsonl", [Problem("Simplify.", "2x+1")])
    with pytest.raises(UserError, match=r"are formulas: set reward\.checker"):
        checks.check_inputs(config, "train")
