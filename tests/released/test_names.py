"""The names that the first release made public, with their arguments."""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest
from project import ROOT, snakemake
from typer.main import get_command

from drgrpo.cli import app
from drgrpo.config.load import flatten, load_config

RELEASED = json.loads(Path(__file__).with_name("names.json").read_text())


@pytest.mark.parametrize("name", RELEASED["python"])
def test_a_python_name_takes_the_arguments_that_it_took(name):
    found, released = pkgutil.resolve_name(name), RELEASED["python"][name]
    if released is None:
        return
    now = [
        [p.name, p.kind.name, repr(p.default)] for p in inspect.signature(found).parameters.values()
    ]
    assert all(each in now for each in released)
    positional = [each for each in released if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(positional)] == positional
    required = repr(inspect.Parameter.empty)
    assert not [each for each in now if each not in released and each[2] == required]


def test_commands_keep_their_flags():
    commands = get_command(app).commands
    for name, flags in RELEASED["commands"].items():
        assert set(flags) <= {
            flag for parameter in commands[name].params for flag in parameter.opts
        }


def test_rules_and_make_targets_keep_their_names():
    rules = re.findall(r"^(\w+) ", snakemake("--list-rules"), re.MULTILINE)
    assert set(RELEASED["rules"]) <= set(rules)
    targets = re.findall(r"^([\w./-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {"reproduce", "test", "lint", "docker", "sif", "lock", ".venv/installed"} <= set(targets)


@pytest.mark.parametrize("preset", ["gpu", "cpu", "article"])
def test_every_setting_is_still_taken(preset):
    released = RELEASED["presets"][preset]
    same = dict(flatten(load_config(released).model_dump(mode="json")))
    assert released.items() <= same.items()
    if preset != "gpu":  # whose recipe has been tuned since
        assert load_config({"preset": preset, "gpu": None}) == load_config(released)
