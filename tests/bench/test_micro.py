import pytest

from drgrpo.bench import floors, shapes, workloads
from drgrpo.bench.micro import attention_forms
from drgrpo.bench.step_profile import attribute
from drgrpo.bench.timing import Task, Timing
from drgrpo.bench.workloads import WORKLOADS, Workload, shaped_config
from drgrpo.model.shape import Shape


def test_the_timed_forms_of_attention_compute_the_same():
    shape = Shape(2, 896, 4864, 14, 2, 64, 320, 1e-6, qkv_bias=True)
    forms = attention_forms(shape, Workload("tiny", 2, 3, 5, 7), "cpu")
    assert (forms["sdpa_hf"](0).flatten(1) - forms["drgrpo"](0)).abs().max() < 0.02


def test_overlapping_kernels_are_charged_so_that_they_add_up_to_the_step():
    names = ["gather", "nvjet_a", "decode_attention", "nvjet_a", "splitKreduce", "tiled_linear"]
    names += ["streamed_linear", "nvjet_b", "summarise_logits", "draw_token"]
    kernels = [(1000 * i - 2500, 1000 * i, name) for i, name in enumerate(names * 3)]
    charged = {row["kernel"]: row["microseconds"] for row in attribute(kernels, layers=1)}
    ones = dict.fromkeys(["other", "qkv", "attention", "gate_up", "down", "head"], 1)
    assert charged == ones | {"out": 2, "sampling": 2}


def test_floors_count_qwens_bytes_and_operations():
    config, card = shaped_config(), floors.Ceilings(1e12, 1e14)
    assert floors.rollout_floor_ms(config, WORKLOADS["small"], card) == pytest.approx(0.988, 1e-3)
    assert floors.rollout_floor_ms(config, WORKLOADS["wide"], card) == pytest.approx(5.06, 1e-3)
    assert floors.update_floor_seconds(config, WORKLOADS["wide"], card) == pytest.approx(3.97, 1e-2)


@pytest.mark.parametrize(
    ("model", "billions"),
    {
        "Qwen2.5-0.5B": 0.494,
        "Qwen2.5-1.5B": 1.544,
        "Qwen2.5-3B": 3.086,
        "Qwen2.5-7B": 7.616,
        "Qwen3-0.6B": 0.596,
        "Qwen3-1.7B": 1.721,
        "SmolLM2-360M": 0.362,
        "SmolLM2-1.7B": 1.711,
    }.items(),
)
def test_each_shape_has_its_models_size(model, billions):
    assert round(workloads.shaped_model(model, None, "meta").num_parameters() / 1e9, 3) == billions


def test_a_shapes_floor_adds_the_cache_to_the_weights():
    shape, card = Shape.of(workloads.shaped_config("Qwen3-0.6B")), floors.Ceilings(4.28e12, 793e12)
    found = [shapes.floor_ms(shape, size, card) for size in shapes.SIZES]
    assert found == pytest.approx([0.34, 0.53, 2.63], abs=0.01)


def test_every_shape_that_fits_is_timed_checked_and_profiled(monkeypatch):
    tiny = workloads.Architecture("qwen3", 1, 64, 64, 2, 1, 64, 96)
    monkeypatch.setitem(workloads.ARCHITECTURES, "tiny", tiny)
    monkeypatch.setattr(shapes, "MODELS", ("tiny", "Qwen2.5-7B"))
    monkeypatch.setattr(shapes, "SIZES", [Workload(f"{n} rows", 1, n, 3, 4) for n in (2, 3)])
    monkeypatch.setattr(shapes, "CELL_SECONDS", 1e-9)
    monkeypatch.setattr(shapes, "memory_bytes", lambda device: 2**30)
    monkeypatch.setattr(shapes, "_free", lambda: None)
    monkeypatch.setattr(shapes, "profile_step", lambda run, *_: [{"rows": len(run().lengths)}])
    task, card = Task.of(shapes.SIZES[0]), floors.Ceilings(1e12, 1e14)
    result = shapes.shapes(Timing(system="shapes", task=task, ceilings=card))
    assert result.faults == []
    assert "logprobs of tiny at 3 rows" in result.checks
    # 43,008 weights in bf16, and 128 cached values for each of 3 + 1.5 × rows tokens a step.
    for row, rows in zip(result.tables["shapes"], (2, 3), strict=True):
        assert row["floor_ms"] == pytest.approx(2e-9 * (43_008 + 128 * (3 + 1.5 * rows)))
        assert row["times_floor"] == row["samples"][0] / row["floor_ms"]
    assert result.tables["shape_profiles"] == [{"model": "tiny", "rows": n} for n in (2, 3)]
    assert result.summary().splitlines()[-1].split() == ["Qwen2.5-7B", *["too", "large"] * 2]
