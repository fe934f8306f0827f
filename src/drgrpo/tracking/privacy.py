"""What may leave for W&B. Metrics, settings and records always do."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from drgrpo.config.data import GENERATED
from drgrpo.data.transcripts import as_text
from drgrpo.records.record import Record

PUBLIC_DATA = (GENERATED, "openai/gsm8k")
GSM8K = "1aac28b2fa4127f8158ac1531f0fc166c86824a77e23e9d81c7a7db0bc8922e2"  # its content_hash
TEXT = frozenset({"problems", "completions"})
TRANSCRIPTS = ("transcript", "before_transcript", "after_transcript")
PROBLEM_COLUMNS = ("question", "answer", "messages", *TRANSCRIPTS)  # tools' results are data
# The page escapes all text, so no completion can pass for a heading.
COMPLETIONS_SECTION = re.compile(r'(<h2 id="completions">.*?</h2>).*?(?=<h2|\Z)', re.DOTALL)
LEFT_OUT = "<p>These stay in the run's folder unless <code>wandb.upload</code> asks for them.</p>"


@dataclass(frozen=True)
class Privacy:
    allowed: frozenset[str]

    @classmethod
    def of(
        cls,
        asked: Collection[str] | None,
        configs: Iterable[Mapping[str, Any]],
        prepared: Record | None,
    ) -> Self:
        """`configs` are those of the stages. A local copy of GSM8K is known by its content."""
        public = set(PUBLIC_DATA)
        if prepared and prepared.details.get("content_hash") == GSM8K:
            public.add(prepared.config["data"])
        default = TEXT if all(c["data"] in public and not _has_tools(c) for c in configs) else ()
        return cls(frozenset(default if asked is None else asked))

    def files(self, record: Record) -> list[str]:
        return [name for name in record.outputs if _held_in(record.stage, name) <= self.allowed]

    def completions(self, rows: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        if "completions" not in self.allowed:
            return []
        hidden = () if "problems" in self.allowed else PROBLEM_COLUMNS
        return [
            {
                name: as_text(row[name]) if name in TRANSCRIPTS else row[name]
                for name in row
                if name not in hidden
            }
            for row in rows
        ]

    def report(self, page: str) -> str:
        return page if self.allowed >= TEXT else COMPLETIONS_SECTION.sub(rf"\1{LEFT_OUT}", page)


def _has_tools(config: Mapping[str, Any]) -> bool:
    return any(config.get("environment", {}).get(name) for name in ("tools", "factory"))


def _held_in(stage: str, name: str) -> frozenset[str]:
    if stage == "prepare_data":
        return frozenset({"problems"})
    if stage == "train" and "/" in name:
        return frozenset({"weights"})
    is_metrics = name in ("metrics.jsonl", "state.json")
    has_text = (stage in ("train", "evaluate") and not is_metrics) or name.endswith(".html")
    return TEXT if has_text else frozenset()
