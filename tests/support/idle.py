"""The real running of stages, around functions that do next to nothing."""

from pathlib import Path

import pytest

from drgrpo.config.load import flatten, load_config, merge
from drgrpo.records.outcome import Outcome
from drgrpo.records.provenance import VERSION
from drgrpo.stages import running

BASE = {"gpu": "A10G", "run": "r", "model": "model", "data": "problems.csv"}
BASE |= {"reward": {"functions": ["mine.py:brief"]}}
USERS_FILES = {
    "model/config.json": "{}",
    "model/tokenizer.json": "{}",
    "model/model.safetensors": "weights",
    "model/README.md": "A model.",
    "problems.csv": "question,answer\n",
    "mine.py": "import helper\n",
    "helper.py": "",
}


@pytest.fixture
def idle(monkeypatch):
    """Runs stages that do next to no work, on whichever GPU the config names."""
    Path("model").mkdir()
    for name, text in USERS_FILES.items():
        Path(name).write_text(text)
    monkeypatch.setattr(running, "check_gpu", lambda config, who: None)
    monkeypatch.setattr(running.pkgutil, "resolve_name", lambda name: _work)
    monkeypatch.setattr("drgrpo.records.provenance._output", lambda *command: None)
    monkeypatch.setattr("drgrpo.records.provenance.source_hash", lambda: "")
    monkeypatch.setattr("drgrpo.records.provenance.describe_versions", lambda: {"drgrpo": VERSION})

    def stages(*names, **overrides):
        for name in names:
            given = dict(flatten(merge(BASE, overrides)))
            running.run_stage(load_config(given), name, given=given.keys() - {"run", "preset"})

    return stages


def _work(config, folder, *_):
    if "prepare_data" in folder.name:
        (folder / "train.jsonl").write_text(str(config.dataset.seed))
    return Outcome()
