"""Row counts at both ends of what a variant serves."""

from functools import partial
from typing import Any

from drgrpo_kernels import linear
from drgrpo_kernels.library import Variant
from drgrpo_kernels.verify.case import Case, Draw


def cases(variant: Variant, multiprocessors: int) -> list[Case]:
    return _linear_cases(variant, **dict(variant.parameters))


def _linear_cases(
    variant: Variant,
    inputs: int,
    outputs: int,
    normed: int,
    biased: int,
    gated: int,
    residual: int,
    **_: int,
) -> list[Case]:
    def arguments(draw: Draw, count: int) -> tuple[Any, ...]:
        return (
            draw.normal(count, inputs, scale=3),
            draw.normal(outputs * (1 + gated), inputs, scale=inputs**-0.5),
            draw.normal(inputs) if normed else None,
            draw.normal(outputs) if biased else None,
            draw.normal(count, outputs) if residual else None,
            0.5,  # an epsilon large enough to be missed
            gated,
        )

    # The most and the fewest rows that select this variant, and more than any was tuned for.
    edges = [rows + past for rows in linear.TUNED_ROWS for past in (0, 1)]
    product = inputs, outputs, normed, biased, gated, residual
    counts = [n for n in (*edges, 9, 1, 1000) if linear.variant(n, *product) == variant]
    op, name = linear.fused_linear, f"{inputs} to {outputs}"
    return [
        Case(f"{name}, {count} rows", op, linear.reference, partial(arguments, count=count))
        for count in counts
    ]
