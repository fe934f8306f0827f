"""Which stages a change makes out of date, and what a stage refuses to start from."""

import pkgutil
from pathlib import Path

import pytest
from project import drgrpo

from drgrpo.config import Config
from drgrpo.config.load import flatten, load_config, merge
from drgrpo.errors import UserError
from drgrpo.records import fingerprint
from drgrpo.records.outcome import Outcome
from drgrpo.stages import checks, running
from drgrpo.stages.changes import changes, settings
from drgrpo.stages.remembered import with_remembered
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


def test_a_run_that_is_named_remembers_unless_the_command_describes_a_whole_one(run):
    run("prepare_data", "train", kernels="torch", seed=5)
    run("time_baseline", seed=6, **{"bench.repeats": 2})
    config = load_config(with_remembered({"run": "r", "steps": 3}))
    assert (config.seed, config.steps, config.bench.repeats, config.gpu) == (5, 3, 2, "A10G")
    assert load_config(with_remembered({"run": "r"}, afresh=True)).seed == 0
    assert load_config(with_remembered({"run": "r", "model": "model"})).seed == 0


def test_a_running_stage_is_listed_and_cannot_be_started_again(run, monkeypatch):
    def start_again(*_):
        assert "already running in results/r" in drgrpo("prepare_data", "run=r", succeeds=False)
        assert "running" in drgrpo("runs")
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
        ("h100", "NVIDIA H100", "cannot use the NVIDIA H100"),
    ],
)
def test_a_stage_never_runs_quietly_on_another_device(monkeypatch, planned, found, message):
    monkeypatch.setattr(checks, "gpu_name", lambda: found)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(UserError, match=message):
        running.run_stage(load_config({"gpu": planned}), "time_baseline")
