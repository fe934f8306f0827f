import json
import shutil
import sys
import time
from itertools import combinations
from pathlib import Path
from typing import get_args

import pytest

from drgrpo.bench import due, floors, ladder, processes, stages
from drgrpo.bench.result import Result
from drgrpo.bench.systems import BASELINE, FUSED, MICRO, PEERS, SYSTEMS, Pair, selected
from drgrpo.bench.timing import Task, Timing
from drgrpo.bench.waiting import MEASURING, Waiting
from drgrpo.config import Config
from drgrpo.config.bench import BenchConfig, Peer, WorkloadName
from drgrpo.config.load import load_config
from drgrpo.data.prepare import load_split, prepare_data
from drgrpo.errors import UserError
from drgrpo.model.loading import load_tokenizer
from drgrpo.records import fingerprint
from drgrpo.records.outcome import Figure
from drgrpo.stages.table import STAGES

EVERYTHING = BenchConfig(ladder="full", workloads=get_args(WorkloadName), peers=get_args(Peer))


def tiny_task(name="small", model=None):
    return Task(name=name, prompts=[[5, 6], [7]], group_size=2, new_tokens=6, model=model)


@pytest.fixture
def as_if_on_a_gpu(monkeypatch, tmp_path, tiny_model_folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ladder, "why_not", lambda config: None)
    monkeypatch.setattr(
        ladder, "make_task", lambda _, name: tiny_task(name, str(tiny_model_folder))
    )
    monkeypatch.setattr(floors, "measure_ceilings", lambda: floors.Ceilings(1e12, 1e14))
    monkeypatch.setenv(due.DUE, "another-run 0 microbench time_baseline time_fused")


@pytest.fixture
def fake_processes(as_if_on_a_gpu, monkeypatch):
    """Stands in for the processes. It notes what it ran, and gives those named a fault."""

    def run(timings, folder):
        run.calls += 1
        for timing in timings:
            run.timings.append(timing.name)
            figure = Figure.median("rollout", timing.task.name, timing.system, "ms per step", [1.0])
            result = Result(figures=[figure], faults=run.faults.get(timing.name, []))
            (folder / f"{timing.name}.json").write_text(result.model_dump_json())
        return {}

    run.timings, run.faults, run.calls = [], {}, 0
    monkeypatch.setattr(processes, "run", run)
    return run


def test_no_system_is_measured_by_two_stages():
    pairs = [p for stage in (MICRO, BASELINE, FUSED, PEERS) for p in selected(stage, EVERYTHING)]
    assert len(pairs) == len(set(pairs))
    assert {system for system, _ in pairs} == set(SYSTEMS)


def test_without_a_gpu_a_stage_says_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    for stage in (stages.microbench, stages.time_baseline, stages.time_fused, stages.compare_peers):
        assert stage(Config(), Config().folder("timed")).skipped == "there is no CUDA GPU"


def test_a_system_runs_in_its_process_although_its_neighbour_fails(
    as_if_on_a_gpu, monkeypatch, tiny_model_folder
):
    config = Config(bench=BenchConfig(repeats=2))
    config.folder("train").mkdir(parents=True)
    models = {"small": str(tiny_model_folder), "wide": str(config.folder("train"))}
    monkeypatch.setattr(ladder, "make_task", lambda _, name: tiny_task(name, models[name]))
    with pytest.raises(UserError, match="stock_graph-wide: UserError: Cannot load the model"):
        stages.time_alone(config, ["stock_graph"])

    monkeypatch.setattr(processes, "Worker", None)  # the result that was kept is not measured again
    monkeypatch.setattr(stages, "selected", lambda stage, settings: [Pair("stock_graph", "small")])
    outcome = stages.time_baseline(
        Config(bench=BenchConfig(repeats=2, workloads=("small",))), Config().folder("time_baseline")
    )
    assert [figure.system for figure in outcome.figures] == ["stock_graph", "floor"]
    assert outcome.details["rungs"][0]["startup_seconds"] > 0
    assert outcome.details["ceilings"] == {"bytes_per_second": 1e12, "flops_per_second": 1e14}
    saved = json.loads((config.folder(BASELINE) / "stock_graph-small.json").read_text())
    assert saved["figures"][0]["samples"] == outcome.figures[0].samples
    assert list(saved["seconds"]) == ["imports", "warm", "time", "check", "profile"]


def test_ragged_takes_the_trained_model_and_validation_prompts(
    tmp_path, monkeypatch, tiny_model_folder
):
    monkeypatch.chdir(tmp_path)
    config = load_config({"preset": "cpu", "model": str(tiny_model_folder)})
    with pytest.raises(UserError, match="run `train`"):
        ladder.make_task(config, "ragged")
    config.folder("prepare_data").mkdir(parents=True)
    prepare_data(config, config.folder("prepare_data"))
    shutil.copytree(tiny_model_folder, config.folder("train") / "model")
    task = ladder.make_task(config, "ragged")
    assert (task.rows, task.new_tokens, task.eos_ids) == (512, 512, [0, 2])
    first = load_tokenizer(task.model).decode(task.prompts[0])
    assert load_split(config, "validation")[0].question in first


def test_article_is_small_with_the_articles_settings():
    article, small = (ladder.make_task(Config(), name) for name in ("article", "small"))
    assert article.prompts == small.prompts
    assert (article.top_p, article.update.epochs, article.update.kl) == (0.95, 2, 0.04)
    assert (small.top_p, small.update.epochs, small.update.kl) == (1, 1, 0)


def test_capped_and_tight_are_the_gpu_presets_step_under_two_limits():
    pairs = selected(FUSED, BenchConfig(workloads=["capped", "tight"]))
    assert pairs == [("drgrpo_step", "capped"), ("drgrpo_step", "tight")]
    capped, tight = (ladder.make_task(Config(), name) for _, name in pairs)
    assert (capped.memory_cap_gib, capped.rows, capped.new_tokens) == (20, 512, 512)
    assert tight == capped.model_copy(update={"name": "tight", "memory_cap_gib": 14})


def test_only_the_portable_system_asks_for_older_kernels(tmp_path, monkeypatch):
    program = tmp_path / "stand_in"
    program.write_text("#!/bin/sh\necho $DRGRPO_ARCHITECTURE\n")
    program.chmod(0o755)
    monkeypatch.setattr(processes, "_python", lambda timing: program)
    timings = [Timing(system=system, task=tiny_task()) for system in ("drgrpo", "drgrpo_portable")]
    processes.run(timings, tmp_path)
    assert [(tmp_path / f"{each.name}.log").read_text() for each in timings] == ["\n", "sm_80\n"]


def test_a_system_that_hangs_is_stopped(tmp_path):
    timing = Timing(system="drgrpo", task=tiny_task(), settings=BenchConfig(timeout_seconds=0.01))
    assert "bench.timeout_seconds" in processes.run([timing], tmp_path)["drgrpo-small"]


def test_time_fused_fails_on_a_guards_fault_and_then_measures_only_that_system(fake_processes):
    fake_processes.faults["drgrpo-wide"] = ["graph break: a raw launch"]
    with pytest.raises(UserError, match="drgrpo-wide: graph break: a raw launch"):
        stages.time_fused(Config(), Config().folder("time_fused"))
    fake_processes.timings, fake_processes.faults = [], {}
    stages.time_fused(Config(), Config().folder("time_fused"))
    assert fake_processes.timings == ["drgrpo-wide"]


def test_a_stage_takes_a_system_timed_alone_once(fake_processes):
    config = Config(bench=BenchConfig(workloads=("wide",)))
    stages.time_alone(config, ["stock_graph:wide"])
    stages.time_baseline(config, config.folder(BASELINE))
    assert fake_processes.timings == ["stock_graph-wide"]
    stages.time_baseline(config, config.folder(BASELINE))
    assert fake_processes.timings == ["stock_graph-wide"] * 2
    assert (config.folder(BASELINE) / "stock_graph-wide.json").exists()


def test_a_waiting_result_from_other_code_is_not_used(fake_processes, monkeypatch):
    stages.time_alone(Config(), ["stock_graph"])
    monkeypatch.setattr(fingerprint, "of_code", lambda *entries: "edited")
    stages.time_baseline(Config(), Config().folder("time_baseline"))
    assert fake_processes.timings.count("stock_graph-small") == 2


@pytest.mark.parametrize(
    ("workload", "change"),
    [
        ("small", {"bench.repeats": 2}),
        ("small", {"bench.repeat_seconds": 2}),
        ("ragged", {"prompt.template": "Solve: {question}"}),
        ("ragged", "results/gpu/train/model/model.safetensors"),
        ("ragged", "results/gpu/prepare_data/validation.jsonl"),
        ("real", {"bench.real_model": "someone/another"}),
        ("real", "weights/model.safetensors"),
        ("real", "problems.jsonl"),
    ],
)
def test_a_waiting_result_is_not_used_once_its_workload_changes(fake_processes, workload, change):
    given = {"preset": "gpu", "bench.real_model": "weights", "bench.real_data": "problems.jsonl"}
    pair = Pair("drgrpo_trainer" if workload == "real" else "drgrpo", workload)
    ladder.measure(load_config(given), [pair])
    assert Waiting(load_config(given | {"seed": 1})).has(pair)
    if isinstance(change, dict):
        given |= change
    else:
        Path(change).parent.mkdir(parents=True, exist_ok=True)
        Path(change).write_text("new")
    assert not Waiting(load_config(given)).has(pair)


def test_a_waiting_result_from_another_card_is_not_used(fake_processes, monkeypatch):
    pair = Pair("drgrpo", "small")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    ladder.measure(Config(), [pair])
    assert Waiting(Config()).has(pair)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert not Waiting(Config()).has(pair)


def test_a_stages_hash_covers_the_measuring_code_that_it_imports_late():
    measuring = ("ladder:make_task", "floors:measure_ceilings", "processes:run")
    named = [f"drgrpo.bench.{name}" for name in measuring]
    for entry in (MEASURING, *(STAGES[stage].function for stage in (*stages.TOGETHER, PEERS))):
        assert fingerprint.of_code(entry) == fingerprint.of_code(entry, *named)


TAKING = """
import sys
from drgrpo.bench import stages
from drgrpo.config import Config

config = Config.model_validate_json({config!r})
for name in stages.TOGETHER:
    print(len(getattr(stages, name)(config, config.folder(name)).figures))
print(*{{"torch", "transformers"}} & set(sys.modules))
"""


def test_taking_waiting_results_imports_neither_torch_nor_transformers(fake_processes, python):
    config = Config(bench=EVERYTHING)
    pairs = [selected(stage, config.bench) for stage in stages.TOGETHER]
    ladder.measure(config, [pair for own in pairs for pair in own])
    printed = python(TAKING.format(config=config.model_dump_json())).stdout
    assert printed.split() == [str(len(own)) for own in pairs]


def run_as_snakemake_would(config, names):
    for name in names:
        outcome = getattr(stages, name)(config, config.folder(name))
        (config.folder(name) / "record.json").write_text("")
        assert len(outcome.figures) == len(selected(name, config.bench))


def test_the_first_of_the_stages_that_are_due_measures_for_all(fake_processes):
    config = Config()
    for reruns in (1, 2):
        time.sleep(0.02)
        due.announce(config, [*stages.TOGETHER, "report"])
        time.sleep(0.02)
        run_as_snakemake_would(config, stages.TOGETHER)
        assert fake_processes.calls == reruns
        assert len(fake_processes.timings) == reruns * len(set(fake_processes.timings))
        assert not list(config.folder("rungs").iterdir())


def test_no_kernel_is_timed_for_a_later_stage_before_it_is_verified(fake_processes):
    due.announce(Config(), ["verify_kernels", *stages.TOGETHER])
    run_as_snakemake_would(Config(), [BASELINE])
    assert {SYSTEMS[name.partition("-")[0]].stage for name in fake_processes.timings} == {BASELINE}


def test_a_fault_found_for_a_later_stage_fails_that_stage_alone(fake_processes):
    fake_processes.faults["drgrpo-wide"] = ["graph break: a raw launch"]
    due.announce(Config(), [BASELINE, FUSED])
    run_as_snakemake_would(Config(), [BASELINE])
    with pytest.raises(UserError, match="drgrpo-wide: graph break"):
        run_as_snakemake_would(Config(), [FUSED])


STAND_IN = """#!{python}
import sys, time
from pathlib import Path

timing, result = map(Path, sys.argv[-2:])
for phase in ("time", "check", "profile")[: 1 if "step" in timing.name else 3]:
    timing.with_suffix("." + phase).touch()
    sys.stdin.readline()
    started = time.time()
    time.sleep(0.3 if phase == "check" else 0.1)
    print(phase, started, time.time(), flush=True)
result.touch()
sys.stdin.readline()
"""


def test_only_checks_run_side_by_side_and_after_every_timing(tmp_path, monkeypatch):
    program = tmp_path / "stand_in"
    program.write_text(STAND_IN.format(python=sys.executable))
    program.chmod(0o755)
    monkeypatch.setattr(processes, "_python", lambda timing: program)
    monkeypatch.setattr(processes, "_most_processes", lambda: 3)
    systems = ("stock_graph", "drgrpo_step", "drgrpo")
    assert not processes.run([Timing(system=s, task=tiny_task()) for s in systems], tmp_path)

    lines = map(str.split, "".join(log.read_text() for log in tmp_path.glob("*.log")).splitlines())
    turns = sorted((float(start), float(end), phase) for phase, start, end in lines)
    assert [turn[2] for turn in turns] == ["time"] * 3 + ["check"] * 2 + ["profile"] * 2
    assert [(a[2], b[2]) for a, b in combinations(turns, 2) if b[0] < a[1]] == [("check", "check")]


@pytest.mark.parametrize("name", ["stock", "generate:ragged"])
def test_a_wrong_name_lists_the_choices(name):
    with pytest.raises(UserError, match="choose from"):
        stages.time_alone(Config(), [name])


def test_absent_peers_are_recorded_with_their_remedy(fake_processes, monkeypatch):
    monkeypatch.setattr(stages, "find_spec", lambda package: None)
    outcome = stages.compare_peers(Config(), Config().folder("compare_peers"))
    assert {figure.system for figure in outcome.figures} == {"generate_batch"}
    assert ".[trl]" in outcome.details["skipped_peers"]["trl"]
    assert "bench.vllm_python" in outcome.details["skipped_peers"]["vllm"]


@pytest.mark.parametrize(
    ("free_gib", "most", "sizes"), [(80, 8, [3]), (14, 8, [2, 1]), (80, 2, [2, 1]), (1, 8, [1] * 3)]
)
def test_systems_warm_together_only_as_far_as_they_fit(free_gib, most, sizes):
    timings = [Timing(system="stock_graph", task=tiny_task(n)) for n in ("small", "small", "wide")]
    assert [len(wave) for wave in processes.waves(timings, free_gib, most)] == sizes


def test_the_default_runs_systems_warm_in_one_wave_on_an_h200():
    config = Config(bench=BenchConfig(parallel=16))
    pairs = [pair for stage in stages.TOGETHER for pair in selected(stage, config.bench)]
    assert len(list(processes.waves(ladder.make_timings(config, pairs), 130, 16))) == 1
