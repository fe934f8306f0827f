"""A stand-in for W&B's server on loopback. No test here can reach any other."""

import gzip
import json
import os
import re
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from drgrpo.records.files import read_rows
from drgrpo.tracking.live import WandbTracker

KEY = "0123456789abcdef" * 2 + "01234567"
PROJECT = {"id": "p", "internalId": "p", "name": "drgrpo", "entity": {"id": "e", "name": "team"}}


def as_rows(table):
    stored = json.loads(table)
    return [dict(zip(stored["columns"], row, strict=True)) for row in stored["data"]]


class Server(ThreadingHTTPServer):
    """Answers the requests that the W&B client makes, and keeps what it is sent."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refusal = lambda operation: None  # or an HTTP status
        self.summaries, self.exits = {}, {}
        self.runs, self.history, self.artifacts, self.uploads = {}, {}, [], {}
        self.used, self.asked = [], []

    def curve(self, run):
        return [(row["step"], row["reward"]) for row in self.history[run] if "reward" in row]

    def table(self, run, name):
        return as_rows(self.uploads[f"/{run}/{self.summaries[run][name]['path']}"])

    def stage_artifacts(self):
        return [each for each in self.artifacts if each["artifactTypeName"] != "run_table"]

    def stream(self, run, sent):
        files = sent.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            self.history.setdefault(run, [])[history["offset"] :] = map(
                json.loads, history["content"]
            )
        if summary := files.get("wandb-summary.json"):
            self.summaries[run] = json.loads(summary["content"][-1])
        if sent.get("complete"):
            self.exits[run] = sent["exitcode"]

    def answer(self, operation, given):
        handle = getattr(self, f"on_{operation}", None)
        return handle(**given.get("input", given)) if handle else {}

    def on_Viewer(self, **_):
        return {"viewer": {"id": "u", "entity": "team", "username": "u", "flags": "{}"}}

    def on_UpsertBucket(self, **given):
        name = given.get("name") or given["id"]
        self.runs.setdefault(name, {}).update({k: v for k, v in given.items() if v})
        project = PROJECT | {"name": self.runs[name]["project"]}
        return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}

    def on_RunResumeStatus(self, name, **_):
        history = self.history.get(name, [])
        bucket = {"id": name, "name": name, "wandbConfig": '{"t": {}}', "eventsTail": "[]"}
        bucket |= {"logLineCount": 0, "eventsLineCount": 0, "historyLineCount": len(history)}
        bucket["historyTail"] = json.dumps([json.dumps(row) for row in history[-1:]])
        bucket["summaryMetrics"] = json.dumps(self.summaries.get(name, {}))
        bucket["config"] = self.runs.get(name, {}).get("config")
        return {"model": PROJECT | {"bucket": bucket if name in self.runs else None}}

    def on_CreateRunFiles(self, run, files, **_):
        listed = [{"name": name, "uploadUrl": f"{self.url}/{run}/{name}"} for name in files]
        return {"createRunFiles": {"runID": run, "uploadHeaders": [], "files": listed}}

    def on_ArtifactType(self, **_):
        return {"project": None}

    def on_CreateArtifact(self, **given):
        self.artifacts.append(given)
        created = {"id": str(len(self.artifacts) - 1), "state": "PENDING", "artifactSequence": {}}
        return {"createArtifact": {"artifact": created}}

    def on_CreateArtifactManifest(self, artifactID, **_):
        file = {"uploadUrl": f"{self.url}/{artifactID}/manifest", "uploadHeaders": []}
        return {"createArtifactManifest": {"artifactManifest": {"id": "m", "file": file}}}

    def on_CreateArtifactFiles(self, artifactFiles, **_):
        nodes = [
            {"uploadUrl": f"{self.url}/{file['artifactID']}/{file['name']}", "uploadHeaders": []}
            | {"artifact": {"id": file["artifactID"]}}
            for file in artifactFiles
        ]
        return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}

    def on_ClientIDMapping(self, **_):
        return {"clientIDMapping": {"serverID": "0"}}

    def on_ArtifactByID(self, id, **_):
        stored = self.artifacts[int(id)]
        sequence = {"name": stored["artifactCollectionName"], "project": PROJECT}
        artifact = dict.fromkeys(
            ("description", "metadata", "historyStep", "commitHash", "updatedAt")
        )
        artifact |= dict.fromkeys(("versionIndex", "ttlDurationSeconds", "size", "fileCount"), 0)
        artifact |= {"id": id, "state": "COMMITTED", "digest": stored["digest"], "tags": []}
        artifact |= {"artifactSequence": sequence, "ttlIsInherited": False, "createdAt": "now"}
        return {"artifact": artifact | {"artifactType": {"name": stored["artifactTypeName"]}}}

    def on_UseArtifact(self, runName, artifactID, **_):
        self.used.append((runName, self.artifacts[int(artifactID)]["artifactTypeName"]))
        return {"useArtifact": {"artifact": {"id": artifactID}}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        server, reply, operation = self.server, {}, self.path
        if self.path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation) (\w+)", request["query"]).group(1)
        server.asked.append(operation)
        if status := server.refusal(operation):
            reply = {"errors": [{"message": "refused"}]}
        elif self.path == "/graphql":
            reply = {"data": server.answer(operation, request.get("variables") or {})}
        elif self.path.endswith("/file_stream"):
            server.stream(self.path.split("/")[-2], json.loads(body))
        else:
            server.uploads[self.path] = body
        with suppress(ConnectionError):  # the client gave up
            self.send_response(status or 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path, caplog):
    """None of the user's W&B settings. Even the cloud metadata address is the stand-in's."""
    import wandb

    wandb.teardown()  # another test's service, whose address would be put back after it has ended
    for name in list(os.environ):
        if name.startswith(("WANDB", "NETRC", "XDG")) and name != "WANDB_ERROR_REPORTING":
            monkeypatch.delenv(name)
    home = tmp_path / "user"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL", f"{server.url}/metadata")
        yield server
        wandb.teardown()  # which forgets the key and the server
        server.shutdown()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if KEY.encode() in path.read_bytes()]
    assert not [line for line in caplog.get_records("call") if KEY in line.getMessage()]
    assert not [asked for asked in server.asked if re.search("metadata|CoreWeave|otel", asked)]


@pytest.fixture
def key(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)


@pytest.fixture
def trained_only(run):
    """Each stage's artifact takes a moment to upload."""
    for record in list(run.glob("*/record.json")):
        if record.parent.name not in ("prepare_data", "train"):
            shutil.rmtree(record.parent)


@pytest.fixture
def stages(run, made_up):
    """Plays the made-up run's stages to the tracker, as the stage runner does."""

    class Stages:
        def __init__(self):
            rows = read_rows(run / "train/metrics.jsonl")[1:]
            self.curve = [(row["step"], row["reward"]) for row in rows]

        def finish(self, *stages, config=made_up.config):
            for stage in stages:
                with WandbTracker(config, stage) as tracker:
                    if stage == "train":
                        self.steps(tracker)
                    tracker.finish()

        def steps(self, tracker, last=None):
            for row in read_rows(run / "train/metrics.jsonl")[: last and last + 1]:
                step = row.pop("step")
                tracker.metrics(step, row)
                if step == 1:
                    tracker.table("samples", step, read_rows(run / "train/samples.jsonl"))

        def interrupt(self, last):
            with (
                pytest.raises(KeyError, match="its own"),
                WandbTracker(made_up.config, "train") as tracker,
            ):
                self.steps(tracker, last)
                raise KeyError("its own error")

        def train_again(self):
            """Leaves the evaluation and the report of the earlier training where they are."""
            config = made_up.config.model_copy(update={"seed": 1})
            row = {"step": 1, "seconds": 2.5, "reward": 0.5, "validation_reward": 0.25}
            made_up.stage(
                "train", files={"metrics.jsonl": [row]}, needs=["prepare_data"], config=config
            )
            self.finish("train", config=config)

    return Stages()
