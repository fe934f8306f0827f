"""Row counts that leave a block part empty, and gates that saturate."""

from functools import partial
from typing import Any

from drgrpo_kernels import pointwise
from drgrpo_kernels.library import Variant
from drgrpo_kernels.verify.case import Case, Draw


def cases(variant: Variant, multiprocessors: int) -> list[Case]:
    return (_rms_norm_cases if variant.kernel == "rms_norm" else _swiglu_cases)(
        **dict(variant.parameters)
    )


def _rms_norm_cases(width: int) -> list[Case]:
    def arguments(draw: Draw, count: int) -> tuple[Any, ...]:
        return draw.normal(count, width, scale=3), draw.normal(width), 0.5

    op, reference = pointwise.rms_norm, pointwise.rms_norm_reference
    return [Case(f"{n} rows", op, reference, partial(arguments, count=n)) for n in (67, 1)]


def _swiglu_cases(width: int) -> list[Case]:
    def arguments(draw: Draw, count: int) -> tuple[Any, ...]:
        return (draw.normal(count, 2 * width, scale=30 / count),)

    op, reference = pointwise.swiglu, pointwise.swiglu_reference
    return [Case(f"{n} rows", op, reference, partial(arguments, count=n)) for n in (19, 1)]
