"""The checks of verify_kernels: that the kernels pass them, and what follows if one does not."""

import shutil
from dataclasses import replace

import pytest
import torch

from drgrpo.bench.workloads import shaped_config
from drgrpo.model.shape import Shape
from drgrpo.rollout.backend import needed_variants
from drgrpo_kernels import attention, library, pointwise
from drgrpo_kernels.build import ensure_all_built
from drgrpo_kernels.verify import _checks_hash, check, stamp, verify
from drgrpo_kernels.verify.case import Draw, cases
from drgrpo_kernels.verify.compare import Expected

QWEN = Shape.of(shaped_config())
SMALL = Shape(2, 128, 256, 4, 2, 128, 320, 1e-6, qkv_bias=False)
ATTENTION = attention.variants(14, 2, 64)[0]


def label(variant):
    return "-".join([variant.kernel, *(str(int(value)) for _, value in variant.parameters)])


def assert_passes_compiled(case, device, backend):
    torch.compiler.reset()
    compiled = torch.compile(lambda *a: case.op(*a), fullgraph=True, dynamic=False, backend=backend)
    expected = Expected(case, device)
    worst = expected.worst(expected.run(compiled))
    assert worst.times_limit <= 1, worst.description


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [QWEN, SMALL], ids=["qwen", "head-128"])
def test_every_kernel_matches_fp64_eagerly_and_from_a_graph(shape):
    variants = needed_variants(shape, library.card().architecture)
    variants += attention.variants(shape.query_heads, shape.kv_heads, shape.head_size, normed=True)
    ensure_all_built(variants, library.card().architecture)
    checks = sorted(verify(variants), key=lambda c: c.error / c.limit)
    print(*{c.kernel: c for c in checks}.values(), sep="\n")  # the closest of each kernel
    assert {c.mode for c in checks} == {"eager", "graph"}
    assert checks[-1].error <= checks[-1].limit


@pytest.mark.gpu
def test_each_op_passes_under_inductor():
    variants = needed_variants(QWEN, library.card().architecture)
    for variant in {variant.kernel: variant for variant in variants}.values():
        assert_passes_compiled(cases(variant, 8)[0], "cuda", "inductor")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_launch_left_out_of_the_graph_is_caught():
    def skipped_in_capture(qkv, *rest):
        if torch.cuda.is_current_stream_capturing():
            return qkv.new_empty(len(qkv), 896)
        return attention.decode_attention(qkv, *rest)

    case = replace(cases(ATTENTION, 4)[0], op=skipped_in_capture)
    passes = {mode: worst.times_limit <= 1 for mode, worst in check(case)}
    assert passes == {"eager": True, "graph": False}


@pytest.mark.gpu
def test_attention_stays_in_a_compiled_cuda_graph():
    arguments = cases(ATTENTION, 4)[0].arguments(Draw(0, "cuda"))
    for cache in arguments[4:6]:
        torch._dynamo.mark_static_address(cache)
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(
        lambda *a: attention.decode_attention(*a) + 1, fullgraph=True, mode="reduce-overhead"
    )
    for _ in range(4):
        arguments[0].normal_()
        assert torch.equal(compiled(*arguments), attention.decode_attention(*arguments) + 1)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize(
    "variant",
    [attention.variants(4, 2, 64, normed=True)[-2], *needed_variants(SMALL, "sm_90a")[4:]],
    ids=label,
)
def test_each_op_is_declared_truly_and_traces_without_a_break(variant):
    case = cases(variant, 8)[0]
    torch.library.opcheck(
        case.op,
        [x.nan_to_num() if torch.is_tensor(x) else x for x in case.arguments(Draw(0, "cpu"))],
        test_utils=("test_schema", "test_faketensor"),
    )
    assert_passes_compiled(case, "cpu", "aot_eager")


def test_attention_cases_cover_edges_shuffled_pages_nan_and_large_keys():
    _, _, rows, table, keys, *_ = cases(ATTENTION, 8)[1].arguments(Draw(0, "cpu"))
    assert {0, 1, 31, 32, 33, 149} <= set(rows[:, attention.LAST].tolist())
    assert {0, 1, 32, 140} <= set(rows[:, attention.PROMPT_LENGTH].tolist())
    assert keys.isnan().any() and (table.diff() < 0).any()
    assert keys.nan_to_num().max() > 300


@pytest.fixture
def gate(monkeypatch, tmp_path):
    """`verify` for a made-up card, with each variant's op run eagerly on the CPU."""
    ops = {}

    def check(case):
        expected = Expected(case, "cpu")
        yield "eager", expected.worst(expected.run(ops.get(case.op, case.op)))

    monkeypatch.setenv("DRGRPO_KERNEL_CACHE", str(tmp_path))
    monkeypatch.setattr(library, "card", lambda: library.Card("Card", "sm_80", 8))
    monkeypatch.setattr(library, "ensure_built", lambda variant, _: {"sha256": str(variant)})
    monkeypatch.setattr("drgrpo_kernels.verify.check", check)
    return ops


def test_only_kernels_that_pass_are_stamped_and_every_failure_is_logged(gate, caplog):
    norm, swiglu = variants = [pointwise.variant(name, 128) for name in ("rms_norm", "swiglu")]
    assert [c.kernel for c in verify([norm])] == ["rms_norm"] * 2
    assert stamp(norm).exists()

    gate[pointwise.rms_norm] = lambda x, weight, eps: pointwise.rms_norm(x, weight, 0.0)
    with pytest.raises(library.KernelError, match=r"rms_norm.*67 rows, eager.*output\[.*2 of 4"):
        verify(variants)
    assert not stamp(norm).exists()
    assert stamp(swiglu).exists()
    assert ["67 rows" in message for message in caplog.messages] == [True, False]


def test_a_library_is_checked_again_when_the_check_changes(gate, monkeypatch, tmp_path):
    variant = pointwise.variant("swiglu", 128)
    verify([variant])
    monkeypatch.setattr(library, "PACKAGE", shutil.copytree(library.PACKAGE, tmp_path / "package"))
    monkeypatch.setattr("drgrpo_kernels.verify._checks_hash", _checks_hash.__wrapped__)
    assert stamp(variant).exists()
    (library.PACKAGE / "pointwise/cases.py").write_text("ROWS = 1")
    assert not stamp(variant).exists()
