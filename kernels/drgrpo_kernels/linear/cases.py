"""Row counts at both ends of what a variant serves."""

from typing import Any

from drgrpo_kernels import linear
from drgrpo_kernels.library import ARCHITECTURES, HOPPER, Card, Variant
from drgrpo_kernels.linear.tiling import MOST_STREAMED_ROWS
from drgrpo_kernels.verify.case import Case, Draw

PRODUCT = ("inputs", "outputs", "normed", "biased", "gated", "residual")


def cases(variant: Variant, multiprocessors: int) -> list[Case]:
    product = [dict(variant.parameters)[name] for name in PRODUCT]
    cards = [Card("", architecture, multiprocessors) for architecture in ARCHITECTURES]
    # The most and the fewest rows that select this variant, and more than any was tuned for.
    edges = [rows + past for rows in linear.TUNED_ROWS for past in (0, 1)]
    return [
        case(count, *product)
        for count in (*edges, 9, 1, 1000)
        if any(
            linear.variant(card, count, *product) == variant
            and (count <= MOST_STREAMED_ROWS or card.architecture == HOPPER)
            for card in cards
        )
    ]


def case(
    count: int, inputs: int, outputs: int, normed: int, biased: int, gated: int, residual: int
) -> Case:
    def arguments(draw: Draw) -> tuple[Any, ...]:
        return (
            draw.normal(count, inputs, scale=3),
            draw.normal(outputs * (1 + gated), inputs, scale=inputs**-0.5),
            draw.normal(inputs) if normed else None,
            draw.normal(outputs) if biased else None,
            draw.normal(count, outputs) if residual else None,
            0.5,  # an epsilon large enough to be missed
            gated,
        )

    name = f"{inputs} to {outputs}, {count} rows"
    return Case(name, linear.fused_linear, linear.reference, arguments)
