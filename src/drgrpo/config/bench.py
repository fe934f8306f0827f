"""Settings of the timing stages."""

from typing import Literal

from pydantic import PositiveInt

from drgrpo.config.section import Section


class BenchConfig(Section):
    workloads: tuple[Literal["small", "wide", "ragged"], ...] = ("small", "wide")
    ladder: Literal["short", "full"] = "short"
    repeats: PositiveInt = 3
