"""Project and entity names that W&B would refuse."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import ValidationError

from drgrpo.config import Config
from drgrpo.config.load import load_config
from drgrpo.config.tracking import WandbConfig
from drgrpo.errors import UserError
from drgrpo.tracking.live import WandbTracker
from drgrpo.tracking.publish import upload


def accepts(settings, name):
    from wandb.errors import UsageError

    try:
        settings(project=name)
    except (UsageError, ValidationError):
        return False
    return True


@given(st.text("ab-_. é/\\#?%:", max_size=3))
@example("a" * 128)
@example("a" * 129)
def test_a_project_is_refused_exactly_when_wandb_refuses_it(name):
    from wandb import Settings

    assert accepts(WandbConfig, name) == accepts(Settings, name)


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("wandb.project", "team/grpo", "wandb.entity=team and wandb.project=grpo"),
        ("wandb.project", "50%", "wandb.project='50%'.* none of"),
        ("wandb.entity", "https://team", "wandb.entity='https://team'"),
    ],
)
def test_a_refused_setting_is_named(key, name, message):
    with pytest.raises(UserError, match=message):
        load_config({"gpu": None, key: name})
    load_config({"gpu": None, key: name, "wandb.mode": "disabled"})


def test_a_refused_variable_stops_the_first_stage(monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "team/grpo")
    advice = "WANDB_PROJECT='team/grpo'.* WANDB_ENTITY=team and WANDB_PROJECT=grpo"
    with pytest.raises(UserError, match=advice), WandbTracker(Config(), "prepare_data"):
        pytest.fail("the stage started")


def test_publish_names_a_refused_project_in_an_old_record(made_up):
    made_up.stage("train")
    folder = made_up.config.folder("train")
    made_up.forge(folder, lambda stored: stored["config"]["wandb"].update(project="team/grpo"))
    with pytest.raises(UserError, match="WANDB_ENTITY=team and WANDB_PROJECT=grpo"):
        upload(folder.parent)
