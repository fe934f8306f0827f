"""Faults planted around each op: its reference on a CPU, and the real kernel on a GPU.

A fault takes the op and its arguments. Nearly all touch a single row.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch

from drgrpo_kernels.attention import cases as attention_cases
from drgrpo_kernels.attention.cases import PAGE
from drgrpo_kernels.device.columns import FIRST, LAST, LIMIT, LIVE, PROMPT_LENGTH, SLOT, STREAM
from drgrpo_kernels.linear import cases as linear_cases
from drgrpo_kernels.lookup import cases as lookup_cases
from drgrpo_kernels.pointwise import cases as pointwise_cases
from drgrpo_kernels.sampling import cases as sampling_cases
from drgrpo_kernels.verify.compare import Expected


def changed(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def nudge(tensor, *index):
    """Flips the lowest bit of one value. A NaN stays a NaN."""
    tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int32)[index] ^= 1


def a_stale_row(op, x, *rest):
    """The output of an earlier step, whose input was a little different."""
    return op(changed(x, -1, x[-1] + x[0].flip(0) / 8), *rest)


def an_unwritten_value(op, *arguments):
    return changed(op(*arguments), (-1, -1), torch.nan)


def eight_features_of_the_row_above(op, *arguments):
    out = op(*arguments)
    return changed(out, (-1, slice(-8, None)), out[-2, -8:])


def a_write_to_the_input(op, x, *rest):
    out = op(x, *rest)
    nudge(x, -1, -1)
    return out


def longest(rows):
    """Of the rows with a prompt and cached keys, the one in which a key counts least."""
    prompt, own = rows[:, PROMPT_LENGTH], rows[:, LAST] - rows[:, FIRST]
    return int(((prompt + own) * (prompt > 0) * (own > PAGE)).argmax())


def one_wrong_head(op, qkv, rope, rows, *cache):
    out, row = op(qkv, rope, rows, *cache), longest(rows)
    return changed(out, (row, slice(64)), out[row, 64:128])


def one_head_two_percent_too_large(op, qkv, rope, rows, *cache):
    out, row = op(qkv, rope, rows, *cache), longest(rows)
    return changed(out, (row, slice(64)), out[row, :64] * 1.02)


def a_dropped_last_prompt_key(op, qkv, rope, rows, *cache):
    place = longest(rows), PROMPT_LENGTH
    return op(qkv, rope, changed(rows, place, rows[place] - 1), *cache)


def cached(rows, table, row, token=None):
    """Where a row's own token lies in the cache: by default the new one."""
    token = int(rows[row, LAST]) if token is None else token
    return int(table[rows[row, SLOT], token // PAGE]), slice(None), token % PAGE


def a_wrong_page(op, qkv, rope, rows, table, *cache):
    """The row's second, in place of its first."""
    slot = rows[longest(rows), SLOT]
    return op(qkv, rope, rows, changed(table, (slot, 0), table[slot, 1]), *cache)


def a_page_freed_early(op, qkv, rope, rows, table, *cache):
    """So another row writes its new token there, while this one still reads it."""
    page, other = table[rows[longest(rows), SLOT], 0], int(rows[:, LAST].argmin())
    return op(qkv, rope, rows, changed(table, (rows[other, SLOT], 0), page), *cache)


def a_key_lost_at_a_pages_edge(op, qkv, rope, rows, table, keys, values, *_):
    """The second page's first token is read as the first page's last."""
    before, after = (cached(rows, table, longest(rows), token) for token in (PAGE - 1, PAGE))
    op(qkv, rope, rows, table, keys, values)
    return op(qkv, rope, rows, table, *(changed(x, after, x[before]) for x in (keys, values)))


def a_write_at_a_pages_edge_to_the_page_before(op, qkv, rope, rows, table, *cache):
    slot = rows[int((rows[:, LAST] == PAGE).int().argmax()), SLOT]
    return op(qkv, rope, rows, changed(table, (slot, 1), table[slot, 0]), *cache)


def rope_one_position_late(op, qkv, rope, rows, *cache):
    row = longest(rows)
    step = 1e6 ** (-torch.arange(32, device=rope.device) / 32)
    angles = rope[row, 32:].atan2(rope[row, :32]) + step
    return op(qkv, changed(rope, row, torch.cat([angles.cos(), angles.sin()])), rows, *cache)


def a_cache_write_one_position_late(op, qkv, rope, rows, table, keys, values, *rest):
    out = op(qkv, rope, rows, table, keys, values, *rest)
    page, _, place = cached(rows, table, rows[:, LAST].argmin())
    values[page, :, place : place + 2] = values[page, :, place : place + 2].flip(1)
    return out


def a_stale_cache_row(op, qkv, rope, rows, table, keys, *rest):
    before, place = keys.clone(), cached(rows, table, -1)
    out = op(qkv, rope, rows, table, keys, *rest)
    keys[place] = before[place]
    return out


def one_stray_bit_in_a_cached_key(op, qkv, rope, rows, table, keys, *rest):
    out = op(qkv, rope, rows, table, keys, *rest)
    nudge(keys, cached(rows, table, longest(rows), 0)[0], 0, 0, 0)
    return out


def one_stray_bit_in_an_unused_place(op, qkv, rope, rows, table, keys, values, *rest):
    out = op(qkv, rope, rows, table, keys, values, *rest)
    nudge(values, 0, 0, -1, 0)
    return out


def a_read_of_an_unused_place(op, qkv, rope, rows, table, keys, values, *rest):
    out = op(qkv, rope, rows, table, keys, values, *rest)
    out[0, :64] += 0 * values[0, 0, -1]
    return out


def the_norms_swapped(op, *arguments):
    *rest, query_norm, key_norm, eps = arguments
    return op(*rest, key_norm, query_norm, eps)


def no_epsilon_in_the_heads(op, *arguments):
    *rest, _ = arguments
    return op(*rest, 0.0)


def eight_dropped_inputs(op, x, *rest):
    return op(changed(x, (-1, slice(-8, None)), 0), *rest)


def no_epsilon_in_one_row(op, *arguments):
    without = op(*(0.0 if isinstance(x, float) else x for x in arguments))
    return changed(op(*arguments), -1, without[-1])


def eight_dropped_biases(op, x, weight, norm, bias, *rest):
    return op(x, weight, norm, changed(bias, slice(-8, None), 0), *rest)


def the_residual_of_the_row_above(op, x, weight, norm, bias, residual, *rest):
    return op(x, weight, norm, bias, changed(residual, -1, residual[-2]), *rest)


def one_gate_swapped_with_its_up(op, x, weight, *rest):
    pair = [0, len(weight) // 2]
    return op(x, changed(weight, pair, weight[pair].flip(0)), *rest)


def a_position_off_by_one(op, embedding, table, rows, *rest):
    place = int(rows[:, LAST].argmax()), LAST
    return op(embedding, table, changed(rows, place, rows[place] - 1), *rest)


def one_bit_lost_in_the_copy(op, *arguments):
    out = op(*arguments)
    nudge(out, -1, int(out[-1].abs().argmax()))
    return out


def open_row(lanes):
    """A live row with no planted stop token or tie."""
    return 4 * int(lanes[2::4, LIVE].argmax()) + 2


def the_wrong_noise(op, logits, cutoffs, stop_ids, rows, lanes, *rest):
    row = open_row(lanes)
    lanes[row, STREAM] += 1
    op(logits, cutoffs, stop_ids, rows, lanes, *rest)
    lanes[row, STREAM] -= 1


def a_log_prob_that_misses_the_last_segment(op, logits, cutoffs, stop_ids, rows, lanes, *rest):
    (_, logprobs, vocab, temperature), row = rest, open_row(lanes)
    column = int(rows[row, LAST]) % logprobs.shape[1]
    op(logits, cutoffs, stop_ids, rows, lanes, *rest)
    chances = (logits[row, :vocab].float() / temperature).softmax(0)
    logprobs[row, column] -= (-chances[vocab // 2048 * 2048 :].sum()).log1p()


def a_record_one_column_off(op, logits, cutoffs, stop_ids, rows, lanes, tokens, logprobs, *rest):
    op(logits, cutoffs, stop_ids, rows, lanes, tokens, logprobs, *rest)
    slot = int(logprobs.isfinite().any(1).nonzero()[0])
    logprobs[slot] = logprobs[slot].roll(1)


def a_stopped_row_that_goes_on(op, logits, cutoffs, stop_ids, rows, lanes, *rest):
    row = int(lanes[:, LIVE].argmin())
    lanes[row, LIVE] = 1
    op(logits, cutoffs, stop_ids, rows, lanes, *rest)
    lanes[row, LIVE] = 0


def a_missed_limit(op, logits, cutoffs, stop_ids, rows, lanes, *rest):
    lanes[:, LIMIT] += 1
    op(logits, cutoffs, stop_ids, rows, lanes, *rest)
    lanes[:, LIMIT] -= 1


def a_missed_stop_token(op, logits, cutoffs, stop_ids, *rest):
    op(logits, cutoffs, stop_ids[:1], *rest)


def an_ignored_cutoff(op, logits, cutoffs, *rest):
    op(logits, cutoffs - 100, *rest)


ANY = [a_stale_row, an_unwritten_value, eight_features_of_the_row_above, a_write_to_the_input]
PAGING = [
    a_wrong_page,
    a_page_freed_early,
    a_key_lost_at_a_pages_edge,
    a_write_at_a_pages_edge_to_the_page_before,
]
ATTENTION = [
    *ANY,
    one_wrong_head,
    one_head_two_percent_too_large,
    a_dropped_last_prompt_key,
    *PAGING,
    rope_one_position_late,
    a_cache_write_one_position_late,
    a_stale_cache_row,
    one_stray_bit_in_a_cached_key,
    one_stray_bit_in_an_unused_place,
    a_read_of_an_unused_place,
]
PRODUCT = [*ANY, eight_dropped_inputs]
SAMPLER = [
    a_write_to_the_input,
    the_wrong_noise,
    a_log_prob_that_misses_the_last_segment,
    a_record_one_column_off,
    a_stopped_row_that_goes_on,
    a_missed_limit,
    a_missed_stop_token,
    an_ignored_cutoff,
]


def planted(rows, device):
    """Qwen2.5-0.5B's shapes, with less of the slowest parts on a CPU."""
    kv_heads, mlp_width, vocab = (2, 4864, 151936) if device == "cuda" else (1, 256, 4904)
    return {
        "attention": (
            attention_cases.case(rows, 0, 7 * kv_heads, kv_heads, 64, warps=2),
            ATTENTION,
        ),
        "attention in pieces": (
            attention_cases.case(min(rows, 25), 0, 4, 2, 128, warps=4, split=True),
            [one_wrong_head, a_wrong_page, a_page_freed_early],
        ),
        "head norms": (
            attention_cases.case(min(rows, 64), 0, 4, 2, 128, warps=2, normed=True),
            [the_norms_swapped, no_epsilon_in_the_heads, one_head_two_percent_too_large],
        ),
        "qkv": (
            linear_cases.case(rows, 896, 1152, 1, 1, 0, 0),
            [*PRODUCT, no_epsilon_in_one_row, eight_dropped_biases],
        ),
        "gate_up": (
            linear_cases.case(rows, 896, mlp_width, 1, 0, 1, 0),
            [*PRODUCT, no_epsilon_in_one_row, one_gate_swapped_with_its_up],
        ),
        "out": (
            linear_cases.case(rows, 896, 896, 0, 0, 0, 1),
            [*PRODUCT, the_residual_of_the_row_above],
        ),
        "rms_norm": (pointwise_cases.rms_norm_case(rows, 896), [*ANY, no_epsilon_in_one_row]),
        "swiglu": (pointwise_cases.swiglu_case(rows, mlp_width, scale=1.5), ANY),
        "lookup": (
            lookup_cases.case(rows, 896, 64),
            [*ANY, a_position_off_by_one, one_bit_lost_in_the_copy],
        ),
        "sampling": (sampling_cases.case(max(rows, 33), 1.5, 2.0, vocab), SAMPLER),
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rows", [16, 512])
@pytest.mark.parametrize("name", planted(16, "cpu"))
def test_an_op_passes_and_every_fault_planted_in_it_fails(name, rows, device):
    case, faults = planted(rows, device)[name]
    expected = Expected(case, device)
    sound = expected.worst(expected.run(case.op))
    assert sound.times_limit <= 1, sound.description

    found = {f.__name__: expected.worst(expected.run(partial(f, case.op))) for f in faults}
    print({fault: f"{worst.times_limit:.3g}" for fault, worst in found.items()})
    assert not {fault: worst for fault, worst in found.items() if worst.times_limit <= 1}


def test_a_failure_names_the_place_the_error_and_the_limit():
    case = attention_cases.case(16, 0, 14, 2, 64, warps=2)
    expected = Expected(case, "cpu")
    row = longest(expected.arguments[2])
    head = expected.worst(expected.run(partial(one_wrong_head, case.op)))
    assert head.description.startswith(f"output[{row}, 0:64] has an error")
    assert f"against fp64 of {head.error:.3g}" in head.description
    assert head.description.endswith(f"the limit is {head.limit:.3g}; blocks over theirs: 1")

    page = cached(*expected.arguments[2:4], row, 0)[0]
    stray = expected.worst(expected.run(partial(one_stray_bit_in_a_cached_key, case.op)))
    assert stray.description.startswith(f"keys[{page}, 0, 0, 0] is ")
    assert stray.description.endswith("values that differ: 1")


@pytest.mark.parametrize("factor", [torch.nan, 2.0])
def test_a_reference_that_is_itself_far_off_passes_nothing(factor):
    case = pointwise_cases.rms_norm_case(3, 128)

    def reference(x, weight, eps):
        return case.reference(x, weight, eps) * (1 if x.dtype == torch.float64 else factor)

    expected = Expected(replace(case, reference=reference), "cpu")
    assert expected.worst(expected.run(case.op)).times_limit > 1
