"""The check must pass any correct kernel, so it is tried on PyTorch code that rounds as ours do."""

import math

import pytest
import torch
import torch.nn.functional as F

from drgrpo_kernels import attention, sampling
from drgrpo_kernels.attention import cases as attention_cases
from drgrpo_kernels.attention.cases import PAGE
from drgrpo_kernels.device.columns import LAST, LIVE, TOKEN
from drgrpo_kernels.linear import cases as linear_cases
from drgrpo_kernels.pointwise import cases as pointwise_cases
from drgrpo_kernels.sampling import cases as sampling_cases
from drgrpo_kernels.verify.compare import Expected

LOG2_E = math.log2(math.e)
TANH_ERROR = 2**-11  # the most that PTX allows tanh.approx, relatively


def rounded(x):
    return x.bfloat16().float()


def attend(qkv, rope, rows, table, keys, values, *norms, warps=2):
    """Warps take tiles in turn with an online softmax, and round P but not its sum."""
    _, kv_heads, _, size = keys.shape
    heads = qkv.unflatten(1, (-1, size)).float()
    query_norm, key_norm, eps = norms
    if query_norm is not None:
        q, k, _ = heads.tensor_split([-2 * kv_heads, -kv_heads], 1)
        q[:], k[:] = normalise(q, query_norm, eps), normalise(k, key_norm, eps)
    rotated = attention.rotate(heads[:, :-kv_heads].double(), rope.double()).float()  # as an FMA
    queries, new_keys = rounded(rotated).tensor_split([-kv_heads], 1)
    out = []
    for row, (prompt, length, slot, first, last) in enumerate(rows.tolist()):
        page, place = table[slot, last // PAGE], last % PAGE
        keys[page, :, place], values[page, :, place] = new_keys[row], heads[row, -kv_heads:]
        runs = (prompt, slice(length)), (slot, slice(first, last + 1))
        k, v = (
            torch.cat(
                [x[table[s]].transpose(0, 1).flatten(1, 2)[:, at] for s, at in runs], 1
            ).float()
            for x in (keys, values)
        )
        scores = queries[row].unflatten(0, (kv_heads, -1)) @ k.mT * (LOG2_E * size**-0.5)
        new = length + last - first
        tiles = [t for p in torch.arange(new).tensor_split([length]) for t in p.split(2048 // size)]
        tiles = [tile for tile in tiles if len(tile)]
        turns = [
            [torch.tensor([new]), *tiles[::warps]],
            *(tiles[i::warps] for i in range(1, warps)),
        ]
        peaks = torch.empty_like(scores)  # the running maximum under which each weight is rounded
        for turn in turns:
            peak = torch.tensor(-torch.inf)
            for tile in turn:
                peaks[..., tile] = peak = scores[..., tile].amax(-1, True).maximum(peak)
        weights, decays = (scores - peaks).exp2(), (peaks - scores.amax(-1, True)).exp2()
        out.append(rounded(weights) * decays @ v / (weights * decays).sum(-1, True))
    return torch.stack(out).flatten(1).bfloat16()


def approximate_swiglu(gate_up):
    """Every tanh is as far off as it may be."""
    half, up = gate_up.float().chunk(2, -1)
    half = half / 2
    return ((half * half.tanh() * (1 - TANH_ERROR) + half) * up).bfloat16()


def multiply(x, weight, norm, bias, residual, eps, gated):
    """The norm's weights are applied in bf16 and its scale last, and four splits are summed."""
    a = x if norm is None else x * norm
    y = sum(map(F.linear, a.float().chunk(4, 1), weight.float().chunk(4, 1)))
    if norm is not None:
        y = y * (x.float().square().mean(1, True) + eps).rsqrt()
    if gated:
        return approximate_swiglu(y)
    return (y + sum(addend.float() for addend in (bias, residual) if addend is not None)).bfloat16()


def normalise(x, weight, eps):
    return (x * (x.float().square().mean(-1, True) + eps).rsqrt() * weight).bfloat16()


def sample(logits, cutoffs, stop_ids, rows, lanes, tokens, logprobs, vocab, temperature):
    """The reference's draw, with the log-prob taken from each segment's log mass in fp32."""
    live = lanes[:, LIVE] != 0
    place = live.nonzero()[:, 0], rows[live, LAST] % tokens.shape[1]
    state = rows, lanes, tokens, logprobs
    sampling.reference(logits, cutoffs, stop_ids, *state, vocab, temperature)
    used, inverse = logits[live, :vocab].float(), 1 / torch.tensor(temperature or 1.0)
    masses = []
    for segment in used.split(sampling.SEGMENT, 1):
        peak = segment.amax(1, True)
        mass = ((segment - peak) * (inverse * LOG2_E)).exp2().sum(1, True)
        masses.append(peak * inverse + mass.log())
    chosen = used.gather(1, lanes[live, TOKEN, None])[:, 0]
    logprobs[place] = chosen * inverse - torch.cat(masses, 1).logsumexp(1)


EMULATIONS = [
    (attend, attention_cases.case(257, 0, 14, 2, 64, warps=2)),
    (attend, attention_cases.case(129, 400, 15, 5, 64, warps=2)),
    (attend, attention_cases.case(129, 400, 4, 2, 128, warps=2)),
    (attend, attention_cases.case(129, 400, 4, 2, 128, warps=2, normed=True)),
    (attend, attention_cases.case(3, 0, 4, 2, 64, warps=2)),
    (multiply, linear_cases.case(512, 896, 1152, 1, 1, 0, 0)),
    (multiply, linear_cases.case(512, 128, 512, 1, 0, 0, 0)),
    (multiply, linear_cases.case(512, 128, 4864, 1, 0, 1, 0)),
    (multiply, linear_cases.case(64, 4864, 896, 0, 0, 0, 1)),
    (multiply, linear_cases.case(1, 128, 128, 1, 0, 1, 0)),
    (normalise, pointwise_cases.rms_norm_case(512, 960)),
    (approximate_swiglu, pointwise_cases.swiglu_case(128, 4864, scale=1.5)),
    (approximate_swiglu, pointwise_cases.swiglu_case(128, 264, scale=30)),
    (sample, sampling_cases.case(33, 1.0, -torch.inf, 49152)),
    (sample, sampling_cases.case(512, 1.5, 2.0, 4104)),
]


@pytest.mark.parametrize(
    ("emulation", "case"),
    EMULATIONS,
    ids=[f"{op.__name__}, {case.name}" for op, case in EMULATIONS],
)
def test_the_kernels_rounding_passes_in_every_block_with_room_to_spare(emulation, case):
    expected = Expected(case, "cpu")
    worst = expected.worst(expected.run(emulation))
    assert 0 < worst.times_limit < 0.8, worst.description
