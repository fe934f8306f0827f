"""Stages with a key."""

import json
import threading
import time

import pytest

from drgrpo.records.record import read_record
from drgrpo.tracking.client import SETTINGS
from drgrpo.tracking.live import WandbTracker
from drgrpo.tracking.publish import upload

pytestmark = pytest.mark.usefixtures("key")


def test_later_stages_update_the_trainings_run(run, stages, made_up, server, capfd):
    stages.finish("train")
    (id,) = server.runs
    assert {"report", "plots/ladder", "gain"} <= server.summaries[id].keys()

    made_up.evaluation(made_up.rows(20, 4), made_up.rows(20, 1))
    stages.finish("evaluate")
    assert list(server.runs) == [id]
    assert server.curve(id) == stages.curve
    assert server.summaries[id]["after"] == read_record(run / "evaluate").details["after"]
    assert all(row["after_lenient"] for row in server.table(id, "completions"))
    assert not {"report", "plots/ladder"} & server.summaries[id].keys()
    assert "samples" in server.summaries[id]
    assert server.summaries[id]["step"] == 30
    provenance = json.loads(server.runs[id]["config"])["provenance"]["value"]
    assert provenance["evaluate"]["seal"] == read_record(run / "evaluate").seal
    assert "report" not in provenance
    kinds = [artifact["artifactTypeName"] for artifact in server.stage_artifacts()]
    assert kinds.count("model") == kinds.count("data") == 1
    assert upload(run) == []
    assert len(list(run.rglob("*.wandb"))) == 1
    assert "Tried to log" not in capfd.readouterr().err

    earlier = json.dumps([server.history[id], server.summaries[id], server.runs[id]])
    stages.train_again()
    (later,) = server.runs.keys() - {id}
    assert server.curve(later) == [(1, 0.5)]
    assert "after" not in server.summaries[later]
    assert (later, "data") in server.used
    assert json.dumps([server.history[id], server.summaries[id], server.runs[id]]) == earlier


@pytest.mark.usefixtures("trained_only")
def test_the_curve_is_live_and_a_resumed_training_carries_it_on(
    stages, made_up, server, monkeypatch
):
    monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "1")
    with WandbTracker(made_up.config, "train") as tracker:
        stages.steps(tracker, 12)
        deadline = time.monotonic() + 60
        while [len(server.curve(id)) for id in list(server.history)] != [12]:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    (id,) = server.runs
    assert server.exits == {id: 1}

    stages.finish("train")
    assert server.exits == {id: 0}
    assert server.curve(id) == stages.curve


@pytest.mark.parametrize(("refused", "status"), [("Viewer", 401), ("UpsertBucket", 403)])
def test_a_refused_stage_is_logged_offline(run, stages, server, caplog, refused, status):
    server.refusal = lambda operation: status if operation == refused else None
    stages.finish("train")

    (warning,) = (r.message for r in caplog.records if r.name.startswith("drgrpo"))
    assert "W&B logs offline" in warning
    assert "refused" in warning
    assert len(list(run.glob("wandb/offline-run-*/*.wandb"))) == 1


@pytest.mark.usefixtures("trained_only")
def test_a_server_that_falls_silent_holds_nothing_up_that_publish_cannot_send(
    run, stages, made_up, server, caplog, monkeypatch
):
    over = threading.Event()

    def fall_silent(operation):
        if server.runs:
            over.wait(100)

    server.refusal = fall_silent
    with monkeypatch.context() as patch:
        for limit in ("init_timeout", "finish_timeout", "x_graphql_timeout_seconds"):
            patch.setitem(SETTINGS, limit, 1.5)
        patch.setitem(SETTINGS, "x_graphql_retry_wait_max_seconds", 0.1)
        patch.setitem(SETTINGS, "x_file_transfer_retry_wait_max_seconds", 0.1)
        patch.setattr("wandb.Api._HTTP_TIMEOUT", 1)
        with WandbTracker(made_up.config, "train") as tracker:
            started = time.monotonic()
            stages.steps(tracker)
            assert time.monotonic() - started < 1
            tracker.finish()
    assert time.monotonic() - started < 50
    assert "W&B is not up to date" in caplog.text
    over.set()

    assert "train" in upload(run)
    (id,) = server.runs
    assert server.curve(id) == stages.curve


def test_offline_mode_sends_nothing_even_with_a_key(run, stages, made_up, server):
    offline = made_up.config.wandb.model_copy(update={"mode": "offline"})
    stages.finish("train", config=made_up.config.model_copy(update={"wandb": offline}))

    assert not server.asked
    assert len(list(run.glob("wandb/offline-run-*/*.wandb"))) == 1
