"""An episode as a person reads it."""

from collections.abc import Iterable, Mapping


def as_text(turns: Iterable[Mapping[str, str]]) -> str:
    return "\n\n".join(f"[{turn['role']}]\n{turn['content']}" for turn in turns)
