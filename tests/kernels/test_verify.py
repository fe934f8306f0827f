"""The checks of verify_kernels: that the kernels pass them, and that faulty ones would not."""

from dataclasses import replace

import pytest
import torch

from drgrpo.bench.workloads import qwen_shaped_config
from drgrpo.model.shape import Shape
from drgrpo.rollout.backend import needed_variants
from drgrpo_kernels import attention, library
from drgrpo_kernels.verify import check, verify
from drgrpo_kernels.verify.case import Draw, cases

QWEN = Shape.of(qwen_shaped_config())
SMALL = Shape(2, 128, 256, 4, 2, 128, 320, 1e-6, qkv_bias=False)
ATTENTION = attention.variants(14, 2, 64)[0]


def label(variant):
    return "-".join([variant.kernel, *(str(int(value)) for _, value in variant.parameters)])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [QWEN, SMALL], ids=["qwen", "head-128"])
def test_every_kernel_matches_fp64_eagerly_and_from_a_graph(shape):
    for variant in needed_variants(shape, library.card().architecture):
        assert all(c.error <= c.limit for c in verify(variant))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_launch_left_out_of_the_graph_is_caught():
    def skipped_in_capture(qkv, *rest):
        if torch.cuda.is_current_stream_capturing():
            return qkv.new_empty(len(qkv), 896)
        return attention.decode_attention(qkv, *rest)

    case = replace(cases(ATTENTION, 4)[0], op=skipped_in_capture)
    check("attention", case, "eager", "cuda")
    with pytest.raises(library.KernelError, match="graph"):
        check("attention", case, "graph", "cuda")


@pytest.mark.gpu
def test_attention_stays_in_a_compiled_cuda_graph():
    arguments = cases(ATTENTION, 4)[0].arguments(Draw(0, "cuda"))
    for cache in arguments[-2:]:
        torch._dynamo.mark_static_address(cache)
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(
        lambda *a: attention.decode_attention(*a) + 1, fullgraph=True, mode="reduce-overhead"
    )
    for _ in range(4):
        arguments[0].normal_()
        assert torch.equal(compiled(*arguments), attention.decode_attention(*arguments) + 1)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("variant", needed_variants(SMALL, "sm_90a")[3:], ids=label)
def test_each_op_is_declared_truly_and_traces_without_a_break(variant):
    case = cases(variant, 8)[0]
    torch.library.opcheck(
        case.op,
        [x.nan_to_num() if torch.is_tensor(x) else x for x in case.arguments(Draw(0, "cpu"))],
        test_utils=("test_schema", "test_faketensor"),
    )
    torch.compiler.reset()
    traced = torch.compile(lambda *a: case.op(*a), fullgraph=True, backend="aot_eager")
    check(variant.kernel, replace(case, op=traced), "eager", "cpu")


def test_attention_cases_cover_edges_the_cap_nan_and_large_keys():
    *_, rows, _, _, keys, _ = cases(ATTENTION, 8)[1].arguments(Draw(0, "cpu"))
    assert {0, 1, 31, 32, 33, keys.shape[2] - 1} <= set(rows[:, attention.LAST].tolist())
    assert {0, 1, 32, 200} <= set(rows[:, attention.PROMPT_LENGTH].tolist())
    assert keys.isnan().any()
    assert keys.nan_to_num().max() > 300


def forgets_rope(qkv, rope, *rest):
    return attention.reference(qkv, (torch.arange(64) < 32).float().expand_as(rope), *rest)


def forgets_the_cache_write(*arguments):
    return attention.reference(*arguments[:-1], arguments[-1].clone())


def drops_one_prompt_key(qkv, rope, rows, *rest):
    rows = rows.clone()
    rows[:, attention.PROMPT_LENGTH].clamp_(max=199)
    return attention.reference(qkv, rope, rows, *rest)


def reads_an_unused_slot(*arguments):
    return attention.reference(*arguments) + 0 * arguments[-1].sum()


@pytest.mark.parametrize(
    "faulty", [forgets_rope, forgets_the_cache_write, drops_one_prompt_key, reads_an_unused_slot]
)
def test_a_faulty_kernel_is_caught(faulty):
    with pytest.raises(library.KernelError, match="failed its check"):
        check("attention", replace(cases(ATTENTION, 8)[0], op=faulty), "eager", "cpu")
