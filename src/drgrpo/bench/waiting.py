"""Results wait in results/<run>/rungs/ until their stage has succeeded and taken them.

So a failed stage measures only what is missing when it runs again, and a forced rerun measures
everything.
"""

import logging
import os
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

from drgrpo.bench.result import Result
from drgrpo.bench.systems import SYSTEMS, Pair, entries
from drgrpo.config import Config
from drgrpo.config.load import PRESETS
from drgrpo.config.task_files import data_files
from drgrpo.errors import UserError
from drgrpo.gpu import gpu_name
from drgrpo.records import fingerprint
from drgrpo.records.files import digest

MEASURING = "drgrpo.bench.ladder:measure"
log = logging.getLogger(__name__)


class Waiting:
    """Beside each NAME.json, NAME.key hashes the card, code and workload that it is valid for."""

    def __init__(self, config: Config) -> None:
        self.config, self.folder = config, config.folder("rungs")

    def has(self, pair: Pair) -> bool:
        result, key = self._read(pair), self.folder / f"{pair.name}.key"
        if result is None or result.faults or not key.exists():
            return False
        return key.read_text() == _key(self.config, pair)

    def expect(self, pair: Pair) -> None:
        """Call it before measuring: it removes the old files, and writes the key."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for stale in self.folder.glob(f"{pair.name}.*"):
            stale.unlink()
        (self.folder / f"{pair.name}.key").write_text(_key(self.config, pair))

    def results(self, pairs: Sequence[Pair], errors: Mapping[str, str]) -> list[Result]:
        """Logs each, and raises if any has a fault or is named in `errors`."""
        results, causes = [], []
        for pair in pairs:
            if result := self._read(pair):
                log.info("%s: %s", pair.name, result.summary())
                results.append(result)
            if cause := "; ".join(result.faults) if result else errors.get(pair.name, "no result"):
                causes.append(f"{pair.name}: {cause}")
        if causes:
            kept = f"logs and the other systems' results are kept in {self.folder}"
            raise UserError(f"{' | '.join(causes)} ({kept})")
        return results

    def move(self, pair: Pair, folder: Path) -> None:
        (self.folder / f"{pair.name}.key").unlink()
        for file in self.folder.glob(f"{pair.name}.*"):
            file.replace(folder / file.name)

    def _read(self, pair: Pair) -> Result | None:
        """A file from another version is only a result that has to be measured again."""
        try:
            return Result.model_validate_json((self.folder / f"{pair.name}.json").read_text())
        except (FileNotFoundError, ValueError):
            return None


def _key(config: Config, pair: Pair) -> str:
    settings, files = _sources(config, pair.workload)
    return digest(
        {
            "card": [platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"), gpu_name()],
            "versions": [version("torch"), version("transformers")],
            "code": fingerprint.of_code(MEASURING, *entries(SYSTEMS[pair.system].stage)),
            "samples": [config.bench.repeats, config.bench.repeat_seconds, config.bench.traces],
            "workload": [settings, {str(file): file.stat().st_mtime_ns for file in files}],
        }
    )


def _sources(config: Config, workload: str) -> tuple[object, list[Path]]:
    """The settings and files that `ladder.make_task` makes the workload from."""
    if workload == "ragged":
        model, splits = config.folder("train") / "model", config.folder("prepare_data")
        return config.prompt.model_dump(mode="json"), [*model.glob("*"), *splits.glob("*")]
    if workload == "real":
        names = config.bench.real_model, config.bench.real_data
        return names, [*Path(names[0]).expanduser().glob("*"), *data_files(names[1])]
    return None, [*PRESETS.rglob("*.yaml")]
