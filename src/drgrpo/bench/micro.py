"""Our kernels alone: attention against SDPA, and a decode step kernel by kernel."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from drgrpo.bench.floors import attention_bytes
from drgrpo.bench.result import Ceilings, Result
from drgrpo.bench.rollouts import begin_profile
from drgrpo.bench.step_profile import profile_step
from drgrpo.bench.timer import graph_microseconds
from drgrpo.bench.timing import Timing
from drgrpo.bench.workloads import WORKLOADS, Workload
from drgrpo.errors import UserError
from drgrpo.model.shape import Shape
from drgrpo.records.outcome import Figure
from drgrpo.rollout import Engine
from drgrpo.rollout.pages import PAGE, pages_for
from drgrpo_kernels.attention import PROMPT_SLOT, SLOT, decode_attention

AGREEMENT = 0.02  # relative; bf16 rounding alone gives about 0.003
Forms = dict[str, Callable[[int], Tensor]]  # by system; each takes a layer's number


def kernels(timing: Timing) -> Result:
    task, ceilings, workload = timing.task, timing.ceilings, WORKLOADS[timing.task.name]
    assert ceilings
    model = task.load()
    shape = Shape.of(model.config)
    request = task.prompts, task.group_size, task.new_tokens
    roll_out = partial(Engine(model).generate, *request, ignore_eos=True)
    roll_out()
    forms = attention_forms(shape, workload, "cuda")

    timing.begin("time")
    figures = time_attention(forms, shape, workload, ceilings)
    timing.begin("check")
    begin_profile(timing)
    profile = profile_step(roll_out, shape, workload, ceilings)
    return Result(figures=figures, tables={"step_profile": profile})


def time_attention(
    forms: Forms, shape: Shape, workload: Workload, ceilings: Ceilings
) -> list[Figure]:
    """The workload's last step, over every layer's own cache so that L2 cannot hold the keys."""

    def per_layer(attend: Callable[[int], Tensor]) -> list[float]:
        samples = graph_microseconds(lambda: [attend(layer) for layer in range(shape.layers)])
        return [sample / shape.layers for sample in samples]

    times = {system: per_layer(attend) for system, attend in forms.items()}
    # sdpa_best gets the faster of PyTorch's own choice and FlashAttention.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        times["sdpa_best"] = min(times["sdpa_best"], per_layer(forms["sdpa_best"]), key=sum)
    times["floor"] = [1e6 * ceilings.seconds(attention_bytes(shape, workload, workload.new_tokens))]
    return [
        Figure.median("attention", workload.name, s, "µs per layer", t) for s, t in times.items()
    ]


def attention_forms(shape: Shape, workload: Workload, device: str) -> Forms:
    """Three ways to the same result. Only ours also pays for RoPE and the cache write."""
    count, prompt, own = workload.rows, workload.prompt_tokens, workload.new_tokens
    heads, size = shape.kv_heads, shape.head_size

    def random(*sizes: int) -> Tensor:
        return torch.randn(sizes, dtype=torch.bfloat16, device=device)

    qkv = random(count, shape.qkv_width)
    # The first slots are the prompts', and the others the rows' own.
    pages = [pages_for(prompt)] * workload.prompts + [pages_for(own)] * count
    slots = torch.arange(sum(pages), dtype=torch.int32, device=device).split(pages)
    table = pad_sequence(list(slots), batch_first=True)
    cache = random(shape.layers, 2, sum(pages), heads, PAGE, size)
    rope = torch.zeros(count, size, device=device)
    rope[:, : size // 2] = 1  # angle 0, so that SDPA needs no rotation to agree
    places = [
        [row // workload.group_size, prompt, workload.prompts + row, 0, own - 1]
        for row in range(count)
    ]
    rows = torch.tensor(places, dtype=torch.int32, device=device)

    def ours(layer: int) -> Tensor:
        return decode_attention(qkv, rope, rows, table, *cache[layer])

    expected = [ours(layer) for layer in range(shape.layers)][-1].float()
    whole = torch.cat(
        [
            cache[:, :, table[slot, : pages_for(n)]].transpose(3, 4).flatten(4, 5)[..., :n, :]
            for slot, n in ((rows[:, PROMPT_SLOT], prompt), (rows[:, SLOT], own))
        ],
        4,
    )
    q = qkv[:, : shape.attention_width].reshape(count, -1, 1, size).contiguous()
    mask = torch.ones(count, 1, 1, prompt + own, dtype=torch.bool, device=device)

    def sdpa_hf(layer: int) -> Tensor:
        repeats = shape.query_heads // heads
        k, v = (x[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for x in whole[layer])
        return F.scaled_dot_product_attention(q, k, v, mask)

    def sdpa_best(layer: int) -> Tensor:
        return F.scaled_dot_product_attention(q, whole[layer, 0], whole[layer, 1], enable_gqa=True)

    for form in (sdpa_hf, sdpa_best):
        if not (form(-1).flatten(1) - expected).norm() < AGREEMENT * expected.norm():
            raise UserError(f"Our attention and {form.__name__} disagree: run verify_kernels.")
    return {"drgrpo": ours, "sdpa_hf": sdpa_hf, "sdpa_best": sdpa_best}
