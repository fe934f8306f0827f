import json
import shutil
from typing import get_args

import pytest

from drgrpo.bench import floors, ladder, processes, stages
from drgrpo.bench.result import Result
from drgrpo.bench.systems import BASELINE, FUSED, MICRO, PEERS, SYSTEMS, Pair, selected
from drgrpo.bench.timing import Task, Timing
from drgrpo.config import Config
from drgrpo.config.bench import BenchConfig, Peer, WorkloadName
from drgrpo.config.load import load_config
from drgrpo.data.prepare import load_split, prepare_data
from drgrpo.errors import UserError
from drgrpo.model.loading import load_tokenizer
from drgrpo.records.outcome import Figure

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


@pytest.fixture
def fake_processes(as_if_on_a_gpu, monkeypatch):
    """Stands in for the processes. Those named in `results` give that, and others a figure."""

    def usual(timing):
        figure = Figure.median("rollout", timing.task.name, timing.system, "ms per step", [1.0])
        return Result(figures=[figure])

    def run(timings, folder):
        return {timing.name: run.results.get(timing.name) or usual(timing) for timing in timings}

    run.results = {}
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


def test_a_system_runs_in_its_process(as_if_on_a_gpu, monkeypatch):
    monkeypatch.setattr(stages, "selected", lambda stage, settings: [Pair("stock_graph", "small")])
    config = Config(bench=BenchConfig(repeats=2))
    outcome = stages.time_baseline(config, config.folder(BASELINE))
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


def test_a_fault_fails_its_stage(fake_processes):
    fake_processes.results["drgrpo-wide"] = Result(faults=["graph break: a raw launch"])
    with pytest.raises(UserError, match="drgrpo-wide: graph break: a raw launch"):
        stages.time_fused(Config(), Config().folder("time_fused"))


def test_a_timing_that_does_not_fit_is_recorded_and_fails_nothing(fake_processes):
    fake_processes.results["drgrpo_step-wide"] = Result(skipped="too large")
    outcome = stages.time_fused(Config(), Config().folder("time_fused"))
    skipped = {"system": "drgrpo_step", "workload": "wide", "reason": "too large"}
    assert outcome.details["skipped_timings"] == [skipped]
    assert len(outcome.figures) == len(selected(FUSED, BenchConfig())) - 1


def test_the_portable_peer_brings_its_training_step():
    assert selected(PEERS, BenchConfig(peers=["drgrpo_portable"], workloads=["wide"])) == [
        ("drgrpo_portable", "wide"),
        ("drgrpo_portable_step", "wide"),
    ]


def test_timing_a_system_alone_changes_no_stage(fake_processes):
    assert list(stages.time_alone(Config(), ["drgrpo:wide", "generate:small"])) == [
        "drgrpo-wide",
        "generate-small",
    ]
    assert [path.name for path in Config().run_folder.iterdir()] == ["logs"]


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


def test_vllm_is_waited_for_in_as_few_waves_as_fit():
    pairs = [("trl", "wide"), ("trl", "small"), ("trl_vllm", "small"), ("vllm", "wide")]
    timings = [Timing(system=system, task=tiny_task(name)) for system, name in pairs]
    waves = [[timing.system for timing in wave] for wave in processes.waves(timings, 78, 16)]
    assert waves == [["trl_vllm", "vllm", "trl"], ["trl"]]


@pytest.mark.parametrize("stage", [MICRO, BASELINE, FUSED])
def test_a_default_stage_warms_in_one_wave_on_an_h200(stage):
    timings = ladder.make_timings(Config(), selected(stage, BenchConfig()))
    assert len(list(processes.waves(timings, 130, 16))) == 1
