"""The Triton kernels of a training pass: compiled everywhere, and checked where there is a GPU."""

import re
from types import SimpleNamespace

import pytest
import torch

from drgrpo_kernels import library
from drgrpo_kernels.training import reference
from drgrpo_kernels.training.cases import cases
from drgrpo_kernels.training.check import verify
from drgrpo_kernels.verify.case import Draw
from drgrpo_kernels.verify.compare import Expected

QWEN = 896, 4864, (14, 2, 64), 151_936
HEAD_128 = 1024, 1040, (4, 2, 128), 4000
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


@pytest.fixture
def compiled_for(monkeypatch):
    """Makes the kernels compile for a card and not launch. Returns the list that they go to."""
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    def start(architecture, present):
        card = SimpleNamespace(
            get_current_device=lambda: present,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", present, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", card)
        monkeypatch.setattr("drgrpo_kernels.training.launch._compiled", {})
        monkeypatch.setattr(library, "card", lambda: library.Card("Card", architecture, 80))
        run, compiled = triton.JITFunction.run, []

        def compile_only(kernel, *arguments, **options):
            compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

        monkeypatch.setattr(triton.JITFunction, "run", compile_only)
        return compiled

    return start


def slow_habits(kernel):
    """What makes a kernel many times slower while its results stay right."""
    ptx = kernel.asm["ptx"]
    found = {
        "2-byte loads": len(re.findall(r"ld\.global[.\w:]*\.[bu]16", ptx)) > 1,
        "2-byte stores": len(re.findall(r"st\.global[.\w:]*\.[bu]16", ptx)) > 1,
        "a product that waits for its loads": "mma" in ptx and "cp.async" not in ptx,
    }
    return [habit for habit, seen in found.items() if seen]


@pytest.mark.parametrize(("architecture", "sizes"), [("sm_86", HEAD_128), ("sm_90a", QWEN)])
def test_each_kernel_fits_its_card_and_has_no_slow_habit(compiled_for, architecture, sizes):
    capability = library.capability(architecture)
    compiled = compiled_for(architecture, capability)
    from drgrpo_kernels.training import fused

    for case in cases(fused, *sizes):
        case.op(*case.arguments(Draw(0, "cpu")))
    assert len({kernel.hash for kernel in compiled}) == 13
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_BYTES[capability]
    assert {each.name: slow_habits(each) for each in compiled if slow_habits(each)} == {}


def test_hoppers_product_would_be_slow_as_an_older_cards_code(compiled_for):
    compiled = compiled_for("sm_86_on_sm_90a", present=90)
    from drgrpo_kernels.training import gated_triton

    gated_triton.gated(*(torch.zeros(256, 128, dtype=torch.bfloat16) for _ in range(2)))
    assert "wgmma" not in compiled[0].asm["ptx"]
    assert slow_habits(compiled[0])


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
