import json
import shutil

import pytest

from drgrpo.bench import floors, ladder, processes, stages
from drgrpo.bench.systems import BASELINE, FUSED, PEERS, SYSTEMS, selected
from drgrpo.bench.timing import Result, Task, Timing
from drgrpo.config import Config
from drgrpo.config.bench import BenchConfig
from drgrpo.config.load import load_config
from drgrpo.data.prepare import load_split, prepare_data
from drgrpo.errors import UserError
from drgrpo.model.loading import load_tokenizer
from drgrpo.records.outcome import Figure

EVERYTHING = BenchConfig(ladder="full", workloads=("small", "wide", "ragged"))


def tiny_task(name="small", model=None, group_size=2):
    return Task(name=name, prompts=[[5, 6], [7]], group_size=group_size, new_tokens=6, model=model)


@pytest.fixture
def as_if_on_a_gpu(monkeypatch, tmp_path, tiny_model_folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ladder, "why_not", lambda config, ours: None)
    monkeypatch.setattr(
        ladder, "make_task", lambda _, name: tiny_task(name, str(tiny_model_folder))
    )
    monkeypatch.setattr(floors, "measure_ceilings", lambda: floors.Ceilings(1e12, 1e14))
    monkeypatch.setattr(ladder, "_code_and_machine", lambda: "the same")


@pytest.fixture
def fake_processes(as_if_on_a_gpu, monkeypatch):
    """Stands in for the processes. It notes what it ran, and gives those named a fault."""

    def run(timings, folder):
        for timing in timings:
            run.timings.append(timing.name)
            figure = Figure.median("rollout", timing.task.name, timing.system, "ms per step", [1.0])
            result = Result(figures=[figure], faults=run.faults.get(timing.name, []))
            (folder / f"{timing.name}.json").write_text(result.model_dump_json())
        return {}

    run.timings, run.faults = [], {}
    monkeypatch.setattr(processes, "run", run)
    return run


def test_no_system_is_measured_by_two_stages():
    pairs = [pair for stage in (BASELINE, FUSED, PEERS) for pair in selected(stage, EVERYTHING)]
    assert len(pairs) == len(set(pairs))
    assert {system for system, _ in pairs} == set(SYSTEMS)


def test_without_a_gpu_a_stage_says_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    for stage in (stages.time_baseline, stages.time_fused, stages.compare_peers):
        assert stage(Config(), Config().folder("timed")).skipped == "there is no CUDA GPU"


def test_a_system_runs_in_its_process_although_its_neighbour_fails(as_if_on_a_gpu, monkeypatch):
    config = Config(bench=BenchConfig(repeats=2))
    good, broken = ladder.make_timings(config, selected(BASELINE, config.bench))
    broken.task.model = str(config.folder("train"))
    config.folder("train").mkdir(parents=True)
    with pytest.raises(UserError, match="stock_graph-wide: UserError: Cannot load the model"):
        ladder.measure([broken, good], config.folder("rungs"))

    monkeypatch.setattr(processes, "Worker", None)  # the result that was kept is not measured again
    outcome = stages.time_baseline(
        Config(bench=BenchConfig(repeats=2, workloads=("small",))), Config().folder("time_baseline")
    )
    assert [figure.system for figure in outcome.figures] == ["stock_graph", "floor"]
    assert outcome.details["rungs"][0]["startup_seconds"] > 0
    saved = json.loads((config.folder(BASELINE) / "stock_graph-small.json").read_text())
    assert saved["figures"][0]["samples"] == outcome.figures[0].samples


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
    assert (capped.memory_cap_gib, capped.rows, capped.new_tokens) == (20, 512, 384)
    assert tight == capped.model_copy(update={"name": "tight", "memory_cap_gib": 14})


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
    config = Config()
    stages.time_alone(config, ["stock_graph:wide"])
    stages.time_baseline(config, config.folder("time_baseline"))
    assert fake_processes.timings == ["stock_graph-wide", "stock_graph-small"]
    stages.time_baseline(
        Config(bench=BenchConfig(workloads=("wide",))), Config().folder("time_baseline")
    )
    assert fake_processes.timings[2:] == ["stock_graph-wide"]
    assert (config.folder(BASELINE) / "stock_graph-wide.json").exists()


def test_a_waiting_result_from_other_code_is_not_used(fake_processes, monkeypatch):
    stages.time_alone(Config(), ["stock_graph"])
    monkeypatch.setattr(ladder.fingerprint, "of_code", lambda *entries: "edited")
    stages.time_baseline(Config(), Config().folder("time_baseline"))
    assert fake_processes.timings == ["stock_graph-small", "stock_graph-wide"] * 2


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
    timings = [
        Timing(system="stock_graph", task=tiny_task(group_size=size)) for size in (2, 2, 256)
    ]
    assert [len(wave) for wave in processes.waves(timings, free_gib, most)] == sizes
