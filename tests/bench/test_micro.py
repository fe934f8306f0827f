import pytest

from drgrpo.bench import floors
from drgrpo.bench.micro import attention_forms
from drgrpo.bench.step_profile import attribute
from drgrpo.bench.workloads import WORKLOADS, Workload, qwen_shaped_config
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
    config, card = qwen_shaped_config(), floors.Ceilings(1e12, 1e14)
    assert floors.rollout_floor_ms(config, WORKLOADS["small"], card) == pytest.approx(0.988, 1e-3)
    assert floors.rollout_floor_ms(config, WORKLOADS["wide"], card) == pytest.approx(5.06, 1e-3)
    assert floors.update_floor_seconds(config, WORKLOADS["wide"], card) == pytest.approx(3.97, 1e-2)
