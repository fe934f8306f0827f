import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from drgrpo import cli, fit
from drgrpo.config.load import load_config
from drgrpo.records.provenance import VERSION


@pytest.fixture
def drgrpo(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["drgrpo", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code

    return call


def test_planning_and_running_a_stage_import_nothing_heavy():
    code = (
        "import sys, drgrpo.cli, drgrpo.stages.running, drgrpo.stages.scheduling;"
        "print({'torch', 'transformers', 'datasets', 'wandb', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "stpes=3"], "did you mean steps?"),
        (["train", "steps"], "write KEY=VALUE"),
        (["train", "--configfile", "absent.yaml"], "absent.yaml"),
        (["train"], "train needs prepare_data"),
        (["prepare_data", "data=./absent.csv"], "absent.csv"),
        (["time", "warp_drive", "run=r"], "no system 'warp_drive'"),
        (["reproduce", "=3"], "unknown setting"),
        (["config", "--configfile", "on.yaml"], "update.kl=True: this is not a switch"),
        (["train", "run=file"], "Not a directory"),
        (["audit", "absent"], "neither a folder nor a run"),
    ],
)
def test_a_users_mistake_ends_with_one_line(drgrpo, arguments, message):
    Path("on.yaml").write_text("update: {kl: on}")
    Path("results").mkdir()
    Path("results/file").touch()
    line = drgrpo(*arguments)
    assert line.startswith("drgrpo: ")
    assert message in line
    assert "\n" not in line


@pytest.mark.parametrize("flags", [[], ["--explain"]])
def test_the_printed_config_is_a_config_file(drgrpo, capsys, flags):
    settings = {"preset": "article", "update.kl": 0.5, "prompt.system": "One.\n\n  # Two: é"}
    Path("mine.yaml").write_text(yaml.safe_dump(settings))
    assert drgrpo("config", "--configfile", "mine.yaml", *flags) == 0
    assert load_config(yaml.safe_load(capsys.readouterr().out)) == load_config(settings)


def test_a_setting_is_explained_on_the_line_above_it(drgrpo, capsys):
    assert drgrpo("config", "--explain", "rollout.group_size=4") == 0
    assert "  # Completions of each problem.\n  group_size: 4\n" in capsys.readouterr().out


def test_the_version_needs_no_command(drgrpo, capsys):
    assert drgrpo("--version") == 0
    assert capsys.readouterr().out == f"drgrpo {VERSION}\n"


def test_fit_leaves_a_run_that_the_commands_and_wandb_know(
    drgrpo, tiny_model_folder, monkeypatch, capsys
):
    monkeypatch.setenv("WANDB_MODE", "offline")
    problems = [{"question": "Name a wading bird."}]
    settings = {"model": str(tiny_model_folder), "steps": 1, "rollout.max_new_tokens": 2}
    settings["wandb.upload"] = ["problems", "completions"]
    rewards = [lambda completions: [0.25] * len(completions)]
    fit(problems, rewards=rewards, validation=problems, **settings, reward={"cut_off": None})

    assert drgrpo("audit", "python") == drgrpo("runs") == drgrpo("compare", "python", "python") == 0
    printed = capsys.readouterr().out
    assert "trained  validation reward 0.25" in printed
    assert "Their settings are the same." in printed
    (logged,) = Path("results/python").rglob("*.wandb")
    table = max(logged.parent.rglob("samples*.table.json"), key=lambda file: file.stat().st_size)
    assert "Name a wading bird." in table.read_text()
    assert table.name.encode() in logged.read_bytes()


def test_publish_uploads_what_is_asked_for(drgrpo, run, monkeypatch):
    asked = []
    monkeypatch.setattr("drgrpo.stages.publish.upload", lambda _, it: asked.append(it) or [])
    for words in ([], ["wandb.upload=[weights]"], ["wandb.upload=null"], ["wandb.upload=[]"]):
        assert drgrpo("publish", "made-up", *words) == 0
    assert asked == [None, ["weights"], None, []]
    assert "no setting but wandb.upload" in drgrpo("publish", "made-up", "steps=1")
