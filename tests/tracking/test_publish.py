"""`publish`."""

import shutil
import tarfile
from pathlib import Path

import pytest

from drgrpo.errors import UserError
from drgrpo.records.record import read_run
from drgrpo.stages.publish import publish
from drgrpo.tracking.publish import upload

EVERYTHING = ["problems", "completions", "weights"]
RELEASED = Path(__file__).parents[1] / "released" / "b91ca9c.tar.xz"


def test_a_moved_run_of_the_first_release_goes_up_once_with_its_lineage(server, key, monkeypatch):
    with tarfile.open(RELEASED) as archive:
        archive.extractall("stored", filter="data")
    run = Path(shutil.move("stored/results/finished", "elsewhere"))
    monkeypatch.setenv("WANDB_PROJECT", "other")

    assert upload(run, EVERYTHING) == list(read_run(run))
    artifacts = server.stage_artifacts()
    assert upload(run, EVERYTHING) == []
    assert server.stage_artifacts() == artifacts

    (id,) = server.runs
    assert server.runs[id]["project"] == "other"
    assert [step for step, _ in server.curve(id)] == [1, 2, 3, 4]
    assert server.table(id, "samples")[0].keys() == {
        "step",
        "question",
        "answer",
        "completion",
        "reward",
    }
    assert len(server.table(id, "completions")) == server.summaries[id]["problems"]
    assert {"report", "plots/learning"} <= server.summaries[id].keys()
    assert sorted(server.used) == [(id, "data"), (id, "kernels")]
    made = {each["artifactTypeName"] for each in server.stage_artifacts() if each["runName"] == id}
    assert made == {"model", "results"}
    assert (run / "train/model/model.safetensors").read_bytes() in server.uploads.values()


def test_what_the_first_release_has_uploaded_is_not_sent_again(run, server, key):
    (run / "wandb/published").mkdir(parents=True)
    for stage, record in read_run(run).items():
        (run / f"wandb/published/{stage}-{record.seal[:12]}").write_text("team/drgrpo/run")
    assert publish(run) == []
    assert not server.asked


@pytest.mark.usefixtures("trained_only")
def test_publish_carries_on_after_a_failure(run, stages, server, key):
    def refuse_the_second(operation):
        return 403 if operation == "CreateArtifact" and len(server.stage_artifacts()) == 1 else None

    server.refusal = refuse_the_second
    with pytest.raises(UserError, match=r"did not take the run.*publish again"):
        publish(run)
    (id,) = server.runs
    assert server.curve(id) == stages.curve

    server.refusal = lambda operation: 403 if operation.endswith("file_stream") else None
    with pytest.raises(UserError, match="403 Forbidden"):
        publish(run)

    server.refusal = lambda operation: None
    assert publish(run)
    assert list(server.runs) == [id]
    assert server.curve(id) == stages.curve
    assert len({each["digest"] for each in server.stage_artifacts()}) == len(read_run(run))


def test_a_server_that_is_down_is_named(run, server, key, monkeypatch):
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "1")
    server.refusal = lambda operation: 503
    with pytest.raises(UserError, match="Check the network"):
        publish(run)


def test_publish_names_what_stops_it_before_it_asks_the_server(run, server, monkeypatch):
    with pytest.raises(UserError, match="no key: set WANDB_API_KEY"):
        publish(run)
    monkeypatch.setenv("WANDB_MODE", "offline")
    with pytest.raises(UserError, match="WANDB_MODE=offline"):
        publish(run)
    (run / "train/metrics.jsonl").write_text("")
    with pytest.raises(UserError, match="fails its audit"):
        publish(run)
    assert not server.asked
