"""What a value of a Parquet file or a data set stands for, which only its column's type tells."""

import json
from collections.abc import Callable
from typing import Any

Decoders = dict[str, Callable[[Any], Any]]  # by column, with a dot before a nested one


def decoders(schema: Any) -> Decoders:
    """In Python a float32 0.1 is 0.10000000149011612, and the class "A" is 0, or -1 if hidden."""
    found: Decoders = {}
    for field in (field for column in schema for field in column.flatten()):
        if field.type in ("float32", "float16"):
            found[field.name] = _shortest(field.type.to_pandas_dtype())
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    for name, feature in about.get("info", {}).get("features", {}).items():
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            found[name] = dict(enumerate(feature["names"])).get
    return found


def _shortest(kind: type) -> Callable[[Any], float | None]:
    return lambda value: None if value is None else float(str(kind(value)))
