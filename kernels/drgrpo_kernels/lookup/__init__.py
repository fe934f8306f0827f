"""A decode step's inputs: each row's embedding, and the RoPE angles of its position.

    embedding [V, width]    table [positions, D] fp32    rows and lanes as in sampling
    →  [N, width], and rope [N, D] is filled

The launch waits for all before it. So whatever wrote the weights, `rows` or the cache has finished,
and the step's other launches may overlap.
"""

import torch
from torch import Tensor

from drgrpo_kernels import library
from drgrpo_kernels.device.columns import LAST, PROMPT_LENGTH, TOKEN
from drgrpo_kernels.library import Variant


def reference(
    embedding: Tensor, table: Tensor, rows: Tensor, lanes: Tensor, rope: Tensor
) -> Tensor:
    rope.copy_(table.index_select(0, rows[:, PROMPT_LENGTH] + rows[:, LAST]))
    return embedding[lanes[:, TOKEN]]


def variant(width: int, head_size: int) -> Variant:
    return Variant.of("lookup", width=width, head_size=head_size)


@torch.library.custom_op("drgrpo::look_up", mutates_args=("rope",), device_types="cuda")
def look_up(embedding: Tensor, table: Tensor, rows: Tensor, lanes: Tensor, rope: Tensor) -> Tensor:
    out = _output(embedding, table, rows)
    library.load(variant(embedding.shape[1], table.shape[1]))(
        embedding, table, rows, lanes, rope, out
    )
    return out


@look_up.register_fake
def _output(embedding: Tensor, table: Tensor, rows: Tensor, *_: Tensor) -> Tensor:
    return embedding.new_empty(rows.shape[0], embedding.shape[1])


look_up.register_kernel("cpu")(reference)
