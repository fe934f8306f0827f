"""What reaches the server of a run on the user's own data."""

import json

import pytest

from drgrpo.config.tracking import WandbConfig
from drgrpo.data.prepare import content_hash
from drgrpo.data.sources import read_source
from drgrpo.records.outcome import Outcome
from drgrpo.tracking.contents import Contents
from drgrpo.tracking.privacy import GSM8K
from drgrpo.tracking.publish import upload

SIGNS = {"problems": b"heron", "completions": b"Add them.", "weights": b"the trained numbers"}


@pytest.fixture
def own(run, made_up):
    """The made-up run again, as if from a file."""
    config = made_up.config.model_copy(update={"data": "mine.jsonl"})
    made_up.stage("prepare_data", config=config)
    weights = dict.fromkeys(("model/model.safetensors", "adapter/a"), SIGNS["weights"].decode())
    made_up.stage("train", files=weights, needs=["prepare_data"], config=config)
    made_up.evaluation(made_up.rows(20, 4)[2:], made_up.rows(20, 2)[2:])  # which quote no question
    made_up.report()
    return config


def arrived(server):
    sent = json.dumps([server.runs, server.history, server.summaries]).encode()
    sent += b"".join(server.uploads.values())
    return {kind for kind, sign in SIGNS.items() if sign in sent}


def test_by_default_metrics_settings_and_records_go_and_the_rest_as_it_is_asked_for(
    run, own, stages, server, key
):
    stages.finish("train", config=own)
    assert upload(run) == []
    (id,) = server.runs
    assert arrived(server) == set()
    assert not [body for body in server.uploads.values() if b"document.title" in body]
    assert server.curve(id) == stages.curve
    for name in ("evaluate/record.json", "prepare_data/record.json", "train/metrics.jsonl"):
        assert (run / name).read_bytes() in server.uploads.values()
    page = server.uploads[f"/{id}/{server.summaries[id]['report']['path']}"]
    assert b"Before and after" in page
    assert b"Provenance</h2>" in page

    assert upload(run, ["weights"]) == ["train"]
    assert arrived(server) == {"weights"}
    upload(run, ["completions"])
    assert arrived(server) == {"weights", "completions"}
    upload(run, list(SIGNS))
    assert (run / "report/report.html").read_bytes() in server.uploads.values()


def test_a_stage_sends_what_its_setting_asks_for(own, stages, server, key):
    stages.finish("train", config=own.model_copy(update={"wandb": WandbConfig(upload="problems")}))
    assert arrived(server) == {"problems"}


def test_an_offline_run_holds_nothing_private_for_wandb_sync_to_send(run, own, stages):
    stages.finish("train", config=own)
    files = [path for path in (run / "wandb").rglob("*") if path.is_file()]
    assert [path for path in files if path.suffix == ".html"]
    assert not [path for path in files for sign in SIGNS.values() if sign in path.read_bytes()]


@pytest.mark.parametrize(
    ("data", "content", "asked", "allowed"),
    [
        ("openai/gsm8k", "", None, {"problems", "completions"}),
        ("a/copy", GSM8K, None, {"problems", "completions"}),
        ("someone/private", "", None, set()),
        ("openai/gsm8k", GSM8K, [], set()),
    ],
)
def test_gsm8k_stays_auditable(made_up, data, content, asked, allowed):
    config = made_up.config.model_copy(update={"data": data})
    made_up.stage("prepare_data", Outcome(details={"content_hash": content}), config=config)
    made_up.stage("train", needs=["prepare_data"], config=config)
    assert Contents(config.run_folder, asked).privacy.allowed == allowed


def test_a_local_gsm8k_is_known_by_its_content(gsm8k_folder, made_up):
    assert content_hash(read_source(str(gsm8k_folder), made_up.config.dataset).splits) == GSM8K
