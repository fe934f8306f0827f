"""Rows of evaluations and of metrics as earlier releases wrote them."""

from collections.abc import Mapping
from typing import Any

from drgrpo.records.migrate import first_grader, second_grader

EARLIER_GRADERS: dict[int, Any] = {1: first_grader, 2: second_grader}


def evaluation_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """0.1 had one grader, and did not name it."""
    return {"format": 1, "grader": 1, "checker": "builtin", "marker": "hashes", **row}


def metrics_row(row: dict[str, Any]) -> dict[str, Any]:
    """0.2 counted an ungraded completion's length as a wrong one's."""
    ungraded = "length_wrong" in row and "accuracy" not in row
    return {"length": row["length_wrong"]} | row if ungraded else row
