"""The Triton kernels of a training pass: compiled everywhere, and checked where there is a GPU."""

from types import SimpleNamespace

import pytest
import torch

from drgrpo_kernels.training import reference
from drgrpo_kernels.training.cases import cases
from drgrpo_kernels.training.check import verify
from drgrpo_kernels.verify.case import Draw
from drgrpo_kernels.verify.compare import Expected

QWEN = 896, 4864, (14, 2, 64), 151_936
HEAD_128 = 1024, 1000, (4, 2, 128), 4000
SMALL = 128, 72, (4, 2, 64), 320
SHARED_BYTES = {86: 99 << 10, 90: 227 << 10}


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [QWEN, HEAD_128], ids=["qwen", "head-128"])
def test_each_kernel_matches_fp64_and_gives_the_same_bits_twice(sizes):
    from drgrpo_kernels.training import fused

    every = cases(fused, *sizes)
    print(*verify(every), sep="\n")
    for case in every:
        assert torch.equal(*(case.op(*case.arguments(Draw(0, "cuda"))) for _ in range(2)))


@pytest.mark.parametrize(("capability", "sizes"), [(86, HEAD_128), (90, QWEN)])
def test_each_kernel_compiles_within_its_cards_shared_memory(monkeypatch, capability, sizes):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from drgrpo_kernels.training import fused

    card = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    monkeypatch.setattr("drgrpo_kernels.training.launch._compiled", {})
    monkeypatch.setattr(
        "drgrpo_kernels.training.gated_triton._card", lambda: (capability == 90, 80)
    )
    run, compiled = triton.JITFunction.run, []

    def compile_only(kernel, *arguments, **options):
        compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    for case in cases(fused, *sizes):
        case.op(*case.arguments(Draw(0, "cpu")))
    assert len({kernel.hash for kernel in compiled}) == 13
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_BYTES[capability]


def forgets_a_completion(d_out, *rest):
    return reference.attend_backward(d_out * (torch.arange(len(d_out)) != 300)[:, None], *rest)


def keeps_unused_rows(logits, targets, vocab, *rest):
    return reference.score_backward_(logits, targets, vocab + 1, *rest)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("attention, backward", {"attend_backward": forgets_a_completion}),
        ("softmax, backward", {"score_backward_": keeps_unused_rows}),
        (
            "RoPE",
            {"rotate_": lambda qkv, rope, heads: reference.rotate_(qkv, rope, heads - 1)},
        ),
    ],
)
def test_a_planted_fault_fails_the_check(name, fault):
    (case,) = [
        c for c in cases(SimpleNamespace(**vars(reference) | fault), *SMALL) if c.name == name
    ]
    expected = Expected(case, "cpu")
    assert expected.worst(expected.run(case.reference)).times_limit < 1
    assert expected.worst(expected.run(case.op)).times_limit > 1
