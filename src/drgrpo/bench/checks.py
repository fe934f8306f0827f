"""Checks a timed rollout against a teacher-forced forward of the transformers model.

A kernel left out of a graph, or a stray top-k, is fast and gives tokens that look fine. Limits are
multiples of the error that transformers itself makes in the system's precision, against fp32.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from drgrpo.bench.timing import Sample, Task

ROWS = 8
CHUNK = 512  # tokens scored at once; a long row's logits would fill the card
ERROR_MULTIPLE = 3
ROUNDING = 1e-4  # nats; the least limit, for fp32 systems
SIGMAS = 6
# cuDNN would spend longer planning for each new length than the whole check takes.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@torch.no_grad()
def check(task: Task, sampled: Sample, greedy: Sample | None = None) -> dict[str, Any]:
    """Maps each check's name to its error and its limit."""
    count = min(ROWS, task.rows)
    spread = torch.linspace(0, task.rows - 1, count).round().long().tolist()
    rows = sorted({*spread, int(sampled.lengths.argmax())})
    model = task.load()
    rounded = [_chosen(*pair) for pair in _score(model, task, sampled, rows)]
    rounded_greedy = [scores for scores, _ in _score(model, task, greedy, rows)] if greedy else []
    model.float()

    exact, surprise, variance = [], 0.0, 0.0
    for scores, tokens in _score(model, task, sampled, rows):
        exact.append(_chosen(scores, tokens))
        # A token drawn from this softmax has a log-prob of known mean and variance.
        mean = (scores.exp() * scores).sum(1, keepdim=True)
        surprise += float((exact[-1] - mean[:, 0]).sum())
        variance += float((scores.exp() * (scores - mean) ** 2).sum())
    truth = torch.cat(exact)
    own_error = float((torch.cat(rounded) - truth).abs().mean())
    limit = ERROR_MULTIPLE * own_error + ROUNDING

    found = {
        "wrong_lengths": (_wrong_lengths(task, sampled), 0.0),
        "likelihood": (abs(surprise) / len(truth), SIGMAS * variance**0.5 / len(truth) + own_error),
    }
    if sampled.logprobs is not None:
        given = torch.cat([sampled.logprobs[row, : sampled.lengths[row]] for row in rows])
        found["logprobs"] = (float((given - truth).abs().mean()), limit)
    if greedy:
        found["greedy"] = _regret(list(_score(model, task, greedy, rows)), rounded_greedy)
    return {name: {"error": error, "limit": most} for name, (error, most) in found.items()}


def failures(checks: dict[str, Any]) -> list[str]:
    return [
        f"wrong output: {name} is off by {found['error']:.3g}, over the limit {found['limit']:.3g}"
        for name, found in checks.items()
        if not found["error"] <= found["limit"]  # so that NaN fails
    ]


def _score(
    model: Any, task: Task, sample: Sample, rows: list[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Chunk by chunk, the teacher-forced log-probs [length, vocabulary] and the tokens [length]."""
    for row in rows:
        unseen = torch.tensor(task.prompts[row // task.group_size], device=model.device)
        cache = None
        for tokens in sample.tokens[row, : sample.lengths[row]].to(model.device).split(CHUNK):
            ids = torch.cat([unseen, tokens[:-1]])[None]
            with sdpa_kernel(WITHOUT_CUDNN):
                out = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=len(tokens))
            unseen, cache = tokens[-1:], out.past_key_values
            logits = out.logits[0, :, : task.vocab_size]
            yield (logits.float() / task.temperature).log_softmax(1), tokens


def _chosen(scores: Tensor, tokens: Tensor) -> Tensor:
    return scores.gather(1, tokens[:, None])[:, 0]


def _regret(scored: list[tuple[Tensor, Tensor]], rounded: list[Tensor]) -> tuple[float, float]:
    """How far the worst greedy token is below the best one. Within the limit, that is a tie."""
    scores, tokens = (torch.cat(part) for part in zip(*scored, strict=True))
    best, where = scores.max(1)
    own_error = float((_chosen(torch.cat(rounded), where) - best).abs().max())
    return float((best - _chosen(scores, tokens)).max()), ERROR_MULTIPLE * own_error + ROUNDING


def _wrong_lengths(task: Task, sample: Sample) -> float:
    """The number of rows that are missing, or did not end at their first EOS or their limit."""
    stops = torch.isin(sample.tokens.cpu(), torch.tensor(task.eos_ids, dtype=torch.long))
    limits = torch.tensor(task.lengths or task.new_tokens)
    expected = torch.where(stops.any(1), stops.int().argmax(1) + 1, limits)
    return float((sample.lengths.cpu() != expected).sum() + abs(task.rows - len(expected)))
