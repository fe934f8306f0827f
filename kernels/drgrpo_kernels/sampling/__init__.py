"""Sampling: draw each row's next token, record it with its log-prob, and stop or advance the row.

The draw has two levels, which together are exactly the softmax: a Gumbel arg-max over segments of
the vocabulary, weighted by their mass, and another inside the winning segment. So the logits are
read once, and noise is made for a few thousand candidates instead of all of them.

    logits     [N, V]
    cutoffs    [N] fp32          logits below this are never drawn (top-k, top-p)
    stop_ids   [E] int32
    rows       [N, 5] int32      as in attention; the draw is the row's token number `last`
    lanes      [N, 4] int64      token, live, stream, limit
    tokens     [N, C] int64      and logprobs, fp32, under the whole tempered softmax: a draw is
                                 recorded in column `last` % C

A row stops at a stop id, or once it has `limit` tokens. It then gets live = 0, and its attention
shrinks to one key. Stopped rows are left alone.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from drgrpo_kernels import library
from drgrpo_kernels.device.columns import FIRST, LAST, LIMIT, LIVE, PROMPT_LENGTH, STREAM, TOKEN
from drgrpo_kernels.library import Variant

SEGMENT = 2048
MAX_SEGMENTS = 256
DRAWS_PER_POSITION = SEGMENT + MAX_SEGMENTS

# SplitMix64 (Steele, Lea and Flood, 2014), with its constants as signed integers.
GAMMA = 0x9E3779B97F4A7C15 - (1 << 64)
MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)), (31, 1))
LARGEST_UNIFORM = 1 - 2**-24


def splitmix(stream: Tensor, index: Tensor | int) -> Tensor:
    """Number `index` of a stream, with no state to carry."""
    z = stream + index * GAMMA
    for shift, factor in MIX_ROUNDS:
        z = (z ^ ((z >> shift) & ((1 << 64 - shift) - 1))) * factor
    return z


def row_streams(seed: int, row_ids: Tensor) -> Tensor:
    return splitmix(splitmix(torch.tensor(seed), 1), row_ids)


def gumbel(stream: Tensor, index: Tensor) -> Tensor:
    uniform = ((splitmix(stream, index) & 0xFFFFFFFF).float() + 0.5) * 2**-32
    # Winning draws come from uniforms near 0, where floats are dense.
    return -torch.log(-torch.log1p(-uniform.clamp(max=LARGEST_UNIFORM)))


def reference(
    logits: Tensor,
    cutoffs: Tensor,
    stop_ids: Tensor,
    rows: Tensor,
    lanes: Tensor,
    tokens: Tensor,
    logprobs: Tensor,
    vocab_size: int,
    temperature: float,
) -> None:
    logits = logits[:, :vocab_size]
    scaled = logits.to(torch.promote_types(logits.dtype, torch.float32)) / (temperature or 1.0)
    last = rows[:, LAST].long()
    if temperature:
        allowed = scaled.masked_fill(logits < cutoffs[:, None], -torch.inf)
        token = _draw(allowed, lanes[:, STREAM, None], last[:, None] * DRAWS_PER_POSITION)
    else:
        token = scaled.argmax(1)
    logprob = scaled.gather(1, token[:, None])[:, 0] - scaled.logsumexp(1)

    live = lanes[:, LIVE] != 0
    stops = live & ((token[:, None] == stop_ids).any(1) | (last + 1 >= lanes[:, LIMIT]))
    place = torch.arange(len(rows), device=rows.device), last % tokens.shape[1]
    tokens[place] = token.where(live, tokens[place])
    logprobs[place] = logprob.to(logprobs.dtype).where(live, logprobs[place])
    lanes[:, TOKEN] = token.where(live, lanes[:, TOKEN])
    lanes[:, LIVE] = live & ~stops
    rows[:, PROMPT_LENGTH] *= ~stops
    rows[:, FIRST] = last.where(stops, rows[:, FIRST])
    rows[:, LAST] += live & ~stops


def _draw(scaled: Tensor, stream: Tensor, counter: Tensor) -> Tensor:
    padded = F.pad(scaled, (0, -scaled.shape[1] % SEGMENT), value=-torch.inf)
    segments = padded.unflatten(1, (-1, SEGMENT))
    index = torch.arange(SEGMENT + segments.shape[1], device=scaled.device)
    noise = gumbel(stream, counter + index)
    segment = (segments.logsumexp(2) + noise[:, SEGMENT:]).argmax(1)
    inside = segments[torch.arange(len(scaled), device=scaled.device), segment]
    return segment * SEGMENT + (inside + noise[:, :SEGMENT]).argmax(1)


def variant(vocab_rows: int) -> Variant:
    if vocab_rows % 8 or vocab_rows > SEGMENT * MAX_SEGMENTS:
        raise library.KernelError(
            "The sampling kernel serves vocabularies that are a multiple of 8, up to "
            f"{SEGMENT * MAX_SEGMENTS}, not {vocab_rows}"
        )
    return Variant.of("sampling", vocab_rows=vocab_rows)


@torch.library.custom_op(
    "drgrpo::sample", mutates_args=("rows", "lanes", "tokens", "logprobs"), device_types="cuda"
)
def sample(
    logits: Tensor,
    cutoffs: Tensor,
    stop_ids: Tensor,
    rows: Tensor,
    lanes: Tensor,
    tokens: Tensor,
    logprobs: Tensor,
    vocab_size: int,
    temperature: float,
) -> None:
    count, vocab_rows = logits.shape
    summaries = logits.new_empty(count, -(-vocab_rows // SEGMENT), 3, dtype=torch.float32)
    state = (rows, lanes, tokens, logprobs)
    kernel = library.load(variant(vocab_rows))
    kernel(logits, cutoffs, stop_ids, *state, summaries, vocab_size, temperature)


sample.register_kernel("cpu")(reference)
