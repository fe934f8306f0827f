"""Online tracking and `publish`, against a stand-in for W&B's server on loopback."""

import gzip
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

KEY = "0123456789abcdef" * 2 + "01234567"
PROJECT = {"id": "p", "internalId": "p", "name": "drgrpo", "entity": {"id": "e", "name": "team"}}
PRELUDE = """
import logging, pathlib
from drgrpo.config import Config
from drgrpo.errors import UserError
from drgrpo.tracking import client
from drgrpo.stages.publish import publish
from drgrpo.records.record import read_record
from drgrpo.tracking.live import track

logging.basicConfig(level=logging.INFO)
config = Config(run="made-up")
"""
IMPATIENT = """
import os
os.environ["WANDB_HTTP_TIMEOUT"] = "1"
client.SETTINGS.update(init_timeout=2, finish_timeout=1)
"""
PUBLISH = """
try:
    print(publish(pathlib.Path({folder!r})))
except UserError as error:
    print(error)
"""
TRAIN = """
with track(config, "train") as tracker:
    for step in (1, 2, 3):
        tracker.metrics(step, {"reward": step / 10})
        tracker.table("samples", step, [{"completion": "four"}])
    tracker.finish(read_record(config.folder("train")))
print("trained")
"""


class Server(ThreadingHTTPServer):
    """Answers the requests that the W&B client makes, and keeps what it is sent."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refusal = lambda operation: None  # or an HTTP status
        self.runs, self.history, self.artifacts, self.uploads = {}, {}, [], {}
        self.used, self.asked = [], []

    def stages(self):
        return {run["jobType"]: name for name, run in self.runs.items()}

    def answer(self, operation, given):
        handle = getattr(self, f"on_{operation}", None)
        return handle(**given.get("input", given)) if handle else {}

    def on_Viewer(self, **_):
        return {"viewer": {"id": "u", "entity": "team", "username": "u", "flags": "{}"}}

    def on_UpsertBucket(self, **given):
        name = given.get("name") or given["id"]
        self.runs.setdefault(name, {}).update({k: v for k, v in given.items() if v})
        return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": PROJECT}}}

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

    def on_ArtifactMembershipByName(self, name, **_):
        (id,) = (
            str(index)
            for index, stored in enumerate(self.artifacts)
            for alias in stored["aliases"]
            if name == f"{stored['artifactCollectionName']}:{alias['alias']}"
        )
        artifact = self.on_ArtifactByID(id)["artifact"]
        collection = {"__typename": "ArtifactSequence", **artifact["artifactSequence"]}
        member = {"id": id, "versionIndex": 0, "createdAt": "now", "aliases": []}
        member |= {"artifactCollection": collection, "artifact": artifact}
        return {"project": {"artifactCollectionMembership": member}}

    def on_UseArtifact(self, runName, artifactID, **_):
        maker = self.artifacts[int(artifactID)]["runName"]
        self.used.append((self.runs[maker]["jobType"], self.runs[runName]["jobType"]))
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
            lines = (
                json.loads(body).get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            )
            server.history.setdefault(self.path.split("/")[-2], []).extend(map(json.loads, lines))
        else:
            server.uploads[self.path] = body
        self.send_response(status or 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def online(python, server):
    """Runs a script with a key. Even the client's cloud metadata address is the stand-in's."""

    def run(script, key=KEY):
        addresses = {
            "WANDB_BASE_URL": server.url,
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": f"{server.url}/metadata",
        }
        done = python(PRELUDE + script, **addresses, **({"WANDB_API_KEY": key} if key else {}))
        assert KEY not in done.stdout + done.stderr
        leaks = [p for p in Path().rglob("*") if p.is_file() and KEY.encode() in p.read_bytes()]
        assert not leaks
        assert not [asked for asked in server.asked if re.search("metadata|CoreWeave|otel", asked)]
        return done

    return run


def test_publish_uploads_a_moved_run_with_its_lineage_once(run, server, online):
    shutil.move(run, "elsewhere")
    done = online(2 * PUBLISH.format(folder="elsewhere"))

    stages = server.stages()
    assert done.stdout.splitlines() == [str(list(stages)), "[]"], done.stderr
    assert len(stages) == len(server.runs) == len(list(Path("elsewhere").glob("*/record.json")))
    assert len({each["groupName"] for each in server.runs.values()}) == 1
    assert {("prepare_data", "train"), ("train", "evaluate"), ("evaluate", "report")} <= set(
        server.used
    )
    assert ("build_kernels", "verify_kernels") in server.used
    kinds = {each["artifactTypeName"]: str(index) for index, each in enumerate(server.artifacts)}
    assert kinds.keys() >= {"data", "kernels", "model", "results"}
    assert server.uploads[f"/{kinds['model']}/model/model.safetensors"] == b"weights"
    steps = [row["step"] for row in server.history[stages["train"]] if "reward" in row]
    assert steps == list(range(1, 31))
    assert any(f"/{stages['report']}/media/images/plots/ladder" in path for path in server.uploads)


def test_with_a_key_a_stage_is_logged_online_and_linked_to_its_inputs(run, server, online):
    prepare = """
with track(config, "prepare_data") as tracker:
    tracker.finish(read_record(config.folder("prepare_data")))
"""
    done = online(prepare + TRAIN)

    assert set(server.used) == {("prepare_data", "train")}, done.stderr
    rewards = [row["reward"] for row in server.history[server.stages()["train"]] if "reward" in row]
    assert rewards[:3] == [0.1, 0.2, 0.3]
    assert len(list(run.glob("wandb/published/*"))) == 2
    assert not list(run.glob("wandb/offline-run-*"))


@pytest.mark.parametrize("status", [401, 503], ids=["wrong key", "server down"])
def test_a_stage_that_cannot_log_in_is_logged_offline(run, server, online, status):
    server.refusal = lambda operation: status
    done = online(IMPATIENT + TRAIN + PUBLISH.format(folder=str(run)))

    assert done.stdout.startswith("trained\nW&B did not take the run")
    assert "W&B logs offline" in done.stderr
    assert len(list(run.glob("wandb/offline-run-*/*.wandb"))) == 1


def test_an_outage_during_training_costs_nothing_that_publish_cannot_send(run, server, online):
    for stage in ("build_kernels", "verify_kernels", "evaluate", "report"):
        shutil.rmtree(run / stage)
    server.refusal = lambda operation: 503 if server.runs else None
    shorter = "import drgrpo.tracking.contents as r; r.PATIENCE_SECONDS = 1\n"
    done = online(IMPATIENT + shorter + TRAIN)
    assert done.stdout == "trained\n"
    assert "`publish` uploads it later" in done.stderr

    server.refusal = lambda operation: None
    assert "'train'" in online(PUBLISH.format(folder=str(run))).stdout
    history = server.history[server.stages()["train"]]
    assert [row["step"] for row in history if "reward" in row] == list(range(1, 31))


def test_publish_asks_for_a_key_and_refuses_an_edited_run(run, server, online):
    edit = "pathlib.Path('results/made-up/train/metrics.jsonl').write_text('')\n"
    script = PUBLISH.format(folder=str(run))
    no_key, edited = online(script + edit + script, key=None).stdout.splitlines()

    assert "set WANDB_API_KEY" in no_key
    assert "fails its audit" in edited
    assert not server.asked


def test_offline_mode_sends_nothing_even_with_a_key(run, server, online):
    online('config = Config(run="made-up", wandb={"mode": "offline"})' + TRAIN)

    assert not server.asked
    assert len(list(run.glob("wandb/offline-run-*/*.wandb"))) == 1
