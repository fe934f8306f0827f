import logging
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from drgrpo.errors import UserError
from drgrpo.stages.logs import logging_to
from drgrpo.stages.terminal import Terminal


def test_snakemake_says_nothing_more_once_a_running_stage_has_named_a_mistake(monkeypatch):
    monkeypatch.setattr("drgrpo.stages.terminal.time.time", lambda: 0)
    running = [SimpleNamespace(log=["train.log"])]
    terminal = Terminal(Mock(**{"scheduler.running": running}), "a")
    chatter = logging.makeLogRecord({"levelno": logging.INFO})
    assert terminal.filter(chatter)
    with pytest.raises(UserError), logging_to(Path("train.log")):
        raise UserError("there is no file")
    assert not terminal.filter(chatter)
    running.clear()
    assert not terminal.filter(chatter)
