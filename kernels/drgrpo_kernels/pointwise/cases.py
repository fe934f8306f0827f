"""Row counts that leave a block part empty, and gates that saturate."""

from typing import Any

from drgrpo_kernels import pointwise
from drgrpo_kernels.library import Variant
from drgrpo_kernels.verify.case import Case, Draw


def cases(variant: Variant, multiprocessors: int) -> list[Case]:
    width = dict(variant.parameters)["width"]
    if variant.kernel == "rms_norm":
        return [rms_norm_case(count, width) for count in (67, 1)]
    return [swiglu_case(19, width, scale=1.5), swiglu_case(1, width, scale=30)]


def rms_norm_case(count: int, width: int) -> Case:
    def arguments(draw: Draw) -> tuple[Any, ...]:
        return draw.normal(count, width, scale=3), draw.normal(width), 0.5

    return Case(f"{count} rows", pointwise.rms_norm, pointwise.rms_norm_reference, arguments)


def swiglu_case(count: int, width: int, scale: float) -> Case:
    def arguments(draw: Draw) -> tuple[Any, ...]:
        return (draw.normal(count, 2 * width, scale=scale),)

    return Case(f"{count} rows", pointwise.swiglu, pointwise.swiglu_reference, arguments)
