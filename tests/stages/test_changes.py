"""Which stages a change makes out of date, and what a stage refuses to start from."""

import json
import pkgutil
from pathlib import Path

import pytest
from drgrpo.stages.remembered import member_of, remembered, with_remembered
from project import drgrpo

from drgrpo.config import Config
from drgrpo.config.load import flatten, load_config, merge
from drgrpo.errors import UserError
from drgrpo.records import fingerprint
from drgrpo.records.outcome import Outcome
from drgrpo.stages import checks, running
from drgrpo.stages.changes import changes, settings
from drgrpo.stages.logs import last_mistake
from drgrpo.stages.runs import clean, list_runs
from drgrpo.stages.table import FILES, SHAPE_NOTHING, STAGES

LEARNING = {"train", "evaluate"}
DATA = {"prepare_data", *LEARNING}
KERNELS = {"build_kernels", "verify_kernels"}
LADDER = {"time_baseline", "time_fused", "compare_peers"}
ALL = [stage for stage in STAGES if stage not in ("sweep", "ablation")]
BASE = {"gpu": "A10G", "run": "r", "model": "model", "data": "problems.csv"}
BASE |= {"reward": {"functions": ["mine.py:brief"]}}
USERS_FILES = {
    "model/config.json": "{}",
    "model/tokenizer.json": "{}",
    "model/model.safetensors": "weights",
    "model/README.md": "A model.",
    "problems.csv": "question,answer\n",
    "mine.py": "import helper\n",
    "helper.py": "",
}


@pytest.fixture
def run(monkeypatch):
    """Runs stages that do no work, on whichever GPU the config names."""
    Path("model").mkdir()
    for name, text in USERS_FILES.items():
        Path(name).write_text(text)
    monkeypatch.setattr(running, "check_gpu", lambda config, who: None)
    monkeypatch.setattr(running.pkgutil, "resolve_name", lambda name: lambda *_: Outcome())
    monkeypatch.setattr("drgrpo.records.provenance._output", lambda *command: None)
    monkeypatch.setattr("drgrpo.records.provenance.source_hash", lambda: "")
    monkeypatch.setattr("drgrpo.records.provenance.describe_versions", dict)

    def stages(*names, **overrides):
        for name in names:
            running.run_stage(load_config(merge(BASE, overrides)), name)

    return stages


def outdated(overrides):
    config = load_config(merge(BASE, overrides))
    return {stage for stage in ALL if changes(config, stage)}


def test_a_setting_outdates_the_stages_that_it_shapes(run):
    run(*ALL)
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


def test_a_users_file_outdates_the_stages_that_read_it(run):
    run(*ALL)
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
    used = {key for stage in STAGES for key in settings(Config(), stage)}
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
def test_kernels_must_have_been_verified_on_this_gpu(run, stage):
    run("prepare_data")
    run("build_kernels", "verify_kernels", gpu="H100")
    with pytest.raises(UserError, match="not passed verify_kernels on this A10G"):
        run(stage)
    run(stage, kernels="torch")
    run("build_kernels", "verify_kernels", stage)


def test_a_model_can_be_evaluated_on_another_gpu_but_not_with_other_data(run):
    run("prepare_data", "train", kernels="torch")
    run("evaluate", gpu=None, preset="gpu")
    assert "differs in kernels, gpu" in Path("results/r/logs/evaluate.log").read_text()
    Path("problems.csv").write_text("other")
    run("prepare_data")
    with pytest.raises(UserError, match="train was made with other values of the data's files"):
        run("evaluate", kernels="torch")


def test_a_setting_that_is_newer_than_a_runs_file_retrains_nothing(run):
    run("prepare_data", "train", kernels="torch", **{"update.entropy_target": None})
    file = Path("results/r/config.yaml")
    file.write_text(file.read_text().replace("  entropy_target: null\n", ""))
    assert "entropy_target" not in file.read_text()
    assert changes(load_config(with_remembered({"run": "r", "gpu": "A10G"})), "train") == []


def test_a_run_that_is_named_remembers_unless_the_command_describes_a_whole_one(run):
    run("prepare_data", "train", kernels="torch", seed=5)
    run("time_baseline", seed=6, **{"bench.repeats": 2})
    config = load_config(with_remembered({"run": "r", "steps": 3}))
    assert (config.seed, config.steps, config.bench.repeats, config.gpu) == (5, 3, 2, "A10G")
    assert load_config(with_remembered({"run": "r"}, afresh=True)).seed == 0
    assert load_config(with_remembered({"run": "r", "model": "model"})).seed == 0


@pytest.mark.parametrize(("rate", "with_lora"), [({}, 3e-5), ({"learning_rate": 0.01}, 0.01)])
def test_switching_to_lora_changes_a_remembered_rate_only_if_it_was_the_default(
    run, rate, with_lora
):
    run("prepare_data", update=rate)
    config = load_config(with_remembered({"run": "r", "gpu": "A10G", "update.lora_rank": 2}))
    assert config.update.learning_rate == with_lora


def test_an_edit_of_the_runs_file_lasts_and_does_not_reach_the_run_that_it_replaces(run):
    run("prepare_data", "train", kernels="torch", steps=4)
    file = Path("results/r/config.yaml")
    before = file.read_text()
    file.write_text(before.replace("steps: 4", "steps: 6").replace("  seed: 0", "  seed: 2"))
    running.run_stage(load_config(with_remembered({"run": "r", "seed": 9})), "prepare_data")
    own = remembered(file.parent)
    assert (own["steps"], own["dataset"]["seed"], own["seed"]) == (6, 2, 0)
    assert Path("results/r/replaced/1/config.yaml").read_text() == before


@pytest.mark.parametrize(
    ("varied", "rate"),
    [({"model": "smollm2"}, 3e-6), ({"update.lora_rank": 2}, 3e-6), ({"preset": "cpu"}, 2e-5)],
)
def test_a_sweeps_member_is_the_same_when_the_sweep_is_remembered(run, varied, rate):
    run("prepare_data")
    first, later = (
        member_of(load_config(with_remembered(given)), given, varied | {"run": "r.seed0"})
        for given in (BASE, {"run": "r"})
    )
    assert first == later
    assert (first.update.learning_rate, first.data) == (rate, "problems.csv")


def test_an_input_that_is_replaced_under_a_stage_outdates_it(run, monkeypatch):
    def meanwhile(*_):
        record = Path("results/r/train/record.json")
        record.write_text(record.read_text() + "\n")
        return Outcome()

    run("prepare_data", "train", kernels="torch")
    monkeypatch.setattr(running.pkgutil, "resolve_name", lambda name: meanwhile)
    run("evaluate", kernels="torch")
    assert outdated({"kernels": "torch"}) & DATA == {"evaluate"}


def test_verifying_the_kernels_again_outdates_nothing(run):
    run(*ALL)
    run("build_kernels", "verify_kernels")
    assert outdated({}) == set()


@pytest.mark.parametrize("differs", ["output", "file", "record", "skipped"])
def test_a_rerun_that_differs_from_what_the_run_holds_replaces_it(run, monkeypatch, differs):
    def writing(text, skipped=None):
        def stage(config, folder):
            (folder / "train.jsonl").write_text(text)
            return Outcome(skipped=skipped)

        monkeypatch.setattr(running.pkgutil, "resolve_name", lambda name: stage)
        run("prepare_data")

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


def test_cleaning_leaves_the_data_of_a_model_that_has_not_been_replaced_yet(run):
    run("prepare_data", "train", kernels="torch")
    run("prepare_data", kernels="torch", **{"dataset.seed": 1})
    assert next(clean(Path("results/r"))).startswith("Left results/r/replaced/1")
    run("train", kernels="torch", **{"dataset.seed": 1})
    assert [*clean(Path("results/r"))] == ["Removed results/r/replaced/1"]


def test_an_adapters_base_is_watched_and_is_not_cleaned(run):
    base, adapted = Path("results/a/replaced/1/train/model"), {"model": "lora", "kernels": "torch"}
    base.mkdir(parents=True)
    (base / "model.safetensors").write_text("weights")
    Path("lora").mkdir()
    Path("lora/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    run("prepare_data", "train", "evaluate", **adapted)
    assert next(clean(Path("results/a"))).endswith("the run r starts from its model")
    (base / "model.safetensors").write_text("other weights")
    assert outdated(adapted) & DATA == LEARNING


@pytest.mark.parametrize("row", ["{}", "[]", "{"])
def test_a_damaged_run_hides_no_other(run, row):
    run("prepare_data")
    Path("results/odd/train").mkdir(parents=True)
    Path("results/odd/train/metrics.jsonl").write_text(row)
    assert [row[3] for row in list_runs()] == ["damaged: see drgrpo audit odd", "not trained"]


def test_the_reference_and_a_mistyped_name_are_not_listed_as_runs(run):
    run("prepare_data")
    Path("results/reference/train").mkdir(parents=True)
    with pytest.raises(UserError, match="has not finished"):
        run("evaluate", run="typo")
    assert [row[0] for row in list_runs()] == ["r"]


def test_a_stopped_reruns_checkpoints_are_listed_and_outlast_cleaning(run):
    run("prepare_data", "train", kernels="torch")
    assert [row[3] for row in list_runs()] == ["trained"]
    (checkpoint := Path("results/r/checkpoints/abc/step-00000002")).mkdir(parents=True)
    assert [row[3] for row in list_runs()] == ["trained, and another training stopped"]
    assert next(clean(Path("results/r"))).startswith("Left results/r/checkpoints")
    assert checkpoint.exists()


def test_ctrl_c_is_a_stages_last_line(run, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(running.pkgutil, "resolve_name", lambda name: interrupted)
    with pytest.raises(UserError, match="run the same command again"):
        run("prepare_data")
    assert last_mistake(Path("results/r/logs/prepare_data.log"), 0).startswith("Stopped")


def test_a_running_stage_is_listed_and_cannot_be_started_again(run, monkeypatch):
    def start_again(*_):
        assert "already running in results/r" in drgrpo("prepare_data", "run=r", succeeds=False)
        assert "running" in drgrpo("runs")
        assert "is running in results/r" in drgrpo("clean", "r", succeeds=False)
        return Outcome()

    monkeypatch.setattr(running.pkgutil, "resolve_name", lambda name: start_again)
    run("prepare_data")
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
