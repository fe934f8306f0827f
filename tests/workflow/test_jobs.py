"""Which stages a change makes out of date."""

import ast
import pkgutil
import shutil
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import pytest

from drgrpo.config import Config
from drgrpo.config.load import flatten, merge
from drgrpo.train import identity
from drgrpo.workflow import fingerprints
from drgrpo.workflow.jobs import Run
from drgrpo.workflow.stages import COMPARISONS, STAGES, TIME_ROLLOUTS

LEARNING = {"train", "evaluate", "report"}
DATA = {"prepare_data", *LEARNING}
OUR_TIMINGS = {"microbench", "time_fused", "report"}
KERNELS = {"build_kernels", "verify_kernels", *OUR_TIMINGS, *LEARNING}
LADDER = {*TIME_ROLLOUTS, "report"}
BASE = {
    "gpu": "A10G",
    "model": "model",
    "data": "problems.csv",
    "reward": {"functions": ["mine.py:brief"]},
}
FILES = {
    "model/config.json": "{}",
    "model/tokenizer.json": "{}",
    "model/model.safetensors": "weights",
    "model/README.md": "A model.",
    "problems.csv": "question,answer\n",
    "mine.py": "import helper\n",
    "helper.py": "",
}
# Code that carries results without shaping them.
PLUMBING = (
    "drgrpo/__init__.py",
    "drgrpo/config",
    "drgrpo/errors.py",
    "drgrpo/gpu.py",
    "drgrpo/progress.py",
    "drgrpo/records/outcome.py",
)


@pytest.fixture(autouse=True)
def users_files():
    Path("model").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)


@pytest.fixture
def packages(monkeypatch, copy_checkout, tmp_path):
    """Makes keys from a copy of the source."""
    checkout = copy_checkout(tmp_path / "checkout")
    folders = [str(checkout / "src"), str(checkout / "kernels")]
    monkeypatch.setattr(fingerprints, "find_spec", lambda name: PathFinder.find_spec(name, folders))
    return checkout


def keys(overrides):
    run = Run(merge(BASE, overrides))
    return {name: job.key for name, job in run.items() if name not in COMPARISONS}


def outdated(before, after):
    return {name for name in before if before[name] != after[name]}


def edit(file):
    with Path(file).open("a") as stream:
        stream.write("\n")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"run": "other"}, set()),
        ({"wandb.project": "other"}, set()),
        ({"train.checkpoint_every": 3}, set()),
        ({"bench.timeout_seconds": 5}, set()),
        ({"sweep.seeds": [5]}, set()),
        ({"evaluation.max_new_tokens": 9}, {"evaluate", "report"}),
        ({"steps": 9}, LEARNING),
        ({"seed": 9}, LEARNING),
        ({"update.learning_rate": 0.5}, LEARNING),
        ({"reward.correct": 2}, LEARNING),
        ({"prompt.template": "Solve: {question}"}, DATA),
        ({"data": "generated"}, DATA),
        ({"dataset.validation_size": 9}, DATA),
        ({"model_revision": "v2"}, DATA | KERNELS),
        ({"kernels": "torch"}, KERNELS),
        ({"gpu": "H100"}, KERNELS | LADDER),
        ({"bench.ladder": "full"}, LADDER | OUR_TIMINGS),
        ({"bench.repeats": 9}, LADDER),
        ({"bench.workloads": ["small"]}, LADDER | OUR_TIMINGS),
        ({"bench.peers": ["trl"]}, {"compare_peers"}),
    ],
)
def test_a_setting_outdates_the_stages_that_it_shapes(change, expected):
    assert outdated(keys({}), keys(change)) == expected


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("model/README.md", set()),
        ("model/model.safetensors", LEARNING),
        ("model/tokenizer.json", DATA),
        ("model/config.json", KERNELS),
        ("problems.csv", DATA),
        ("mine.py", LEARNING),
        ("helper.py", LEARNING),
    ],
)
def test_a_users_file_outdates_the_stages_that_read_it(file, expected):
    before = keys({})
    Path(file).touch()
    assert keys({}) == before
    edit(file)
    assert outdated(before, keys({})) == expected


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("src/drgrpo/cli.py", set()),
        ("src/drgrpo/train/.loop.py.swp", set()),
        ("src/drgrpo/report/stage.py", {"report"}),
        ("src/drgrpo/evaluate/scores.py", {"evaluate", "report"}),
        ("src/drgrpo/rewards/scoring.py", LEARNING),
        ("src/drgrpo/train/loop.py", LEARNING),
        ("src/drgrpo/train/update.py", LEARNING | {"time_fused"}),
        ("src/drgrpo/data/prepare.py", DATA),
        ("src/drgrpo/rollout/engine.py", LEARNING | OUR_TIMINGS),
        ("src/drgrpo/bench/micro.py", {"microbench", "report"}),
        ("src/drgrpo/bench/peers.py", {"compare_peers"}),
        ("src/drgrpo/bench/stock_graph.py", LADDER),
        ("kernels/drgrpo_kernels/attention_kernel.py", KERNELS),
    ],
)
def test_an_edit_outdates_the_stages_that_run_it(packages, file, expected):
    before = keys({})
    edit(packages / file)
    assert outdated(before, keys({})) == expected


def test_keys_do_not_depend_on_where_the_code_lies(packages, monkeypatch):
    copied = keys({})
    monkeypatch.setattr(fingerprints, "find_spec", find_spec)
    shutil.rmtree(packages)
    assert keys({}) == copied


def test_the_ragged_workload_makes_timings_follow_training():
    ragged = {"bench.workloads": ["ragged"]}
    assert outdated(keys(ragged), keys(ragged | {"steps": 9})) == LEARNING | LADDER


def test_a_report_waits_for_an_optional_stage_that_is_asked_for_with_it():
    def needs(targets):
        return {job.name for job in Run(BASE, targets)["report"].needs}

    assert needs(["compare_peers", "reproduce"]) - needs(["reproduce"]) == {"compare_peers"}


def test_every_setting_belongs_to_a_stage_or_is_known_to_change_nothing():
    used = {key for job in Run({}).values() for key in job.own_settings}
    excused = {key for stage in STAGES.values() for key in stage.except_for}
    unused = set(dict(flatten(Config().model_dump()))) - used - excused
    assert {key.partition(".")[0] for key in unused} == {"container", "preset", "run", "wandb"}


def test_the_table_names_only_what_exists():
    defaults = Config().model_dump()
    settings = {*defaults, *dict(flatten(defaults))}
    for stage in STAGES.values():
        assert callable(pkgutil.resolve_name(stage.function))
        for name in (*stage.settings, *stage.sources, *stage.except_for):
            assert name in settings or fingerprints.source_files([name]), name


# The ladder's modules import every rung, of which each stage runs only its own.
@pytest.mark.parametrize(
    "stage", ["prepare_data", "build_kernels", "microbench", *sorted(LEARNING)]
)
def test_a_stages_key_covers_all_the_code_that_it_imports(stage):
    covered = {file for job in Run({})[stage].with_upstream() for file in job.sources}
    plumbing = set(fingerprints.source_files(PLUMBING))
    seen, waiting = set(), [STAGES[stage].function.partition(":")[0]]
    while waiting:
        path = waiting.pop().replace(".", "/")
        for file in fingerprints.source_files([f"{path}.py", f"{path}/__init__.py"]):
            if file not in seen | plumbing:
                seen.add(file)
                waiting += [name for name in imports(file) if name.startswith("drgrpo")]
    missing = {file for file in seen - covered if file.name != "__init__.py"}
    assert not missing, "add these to the stage's sources in workflow/stages.py"


def test_an_edit_that_reruns_training_never_resumes_the_old_codes_checkpoint():
    assert set(Run({})["train"].sources) <= set(identity.sources())


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
            yield node.module + ("" if "." in node.module else ".__init__")
