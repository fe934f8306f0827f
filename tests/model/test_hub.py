"""The real libraries against a mock hub on loopback."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from drgrpo.model.loading import load_model, load_tokenizer

COMMIT = "c0ffee" + "0" * 34
MODEL, DATA = "someone/tiny", "someone/sums"
ROUTE = re.compile(r".*?(someone/\w+)(?:/(resolve|tree|revision)/(\w+)/?(.*))?")
# The part of prepare_data that fetches, without the import of torch that follows it.
READ_DATA = f"""
from drgrpo.config.data import DatasetConfig
from drgrpo.data.sources import read_source
print(len(read_source("{DATA}", DatasetConfig()).splits["train"]))
"""


class Hub(BaseHTTPRequestHandler):
    """The server's `files` are by repository and name. A number in place of one is a status."""

    def do_GET(self):
        route = ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        repository, kind, revision, name = route.groups() if route else [None] * 4
        files = self.server.files.get(repository)
        if files is None:
            self.reply(404, error="RepoNotFound")
        elif revision not in (None, "main", COMMIT):
            self.reply(404, error="RevisionNotFound")
        elif name and name not in files:
            self.reply(404, error="EntryNotFound")
        elif kind == "resolve":
            self.reply(*([files[name]] if isinstance(files[name], int) else [200, files[name]]))
        elif kind == "tree":
            listing = [{"type": "file", "path": n, "size": 1, "oid": COMMIT} for n in files]
            self.reply(200, json.dumps(listing).encode())
        else:
            about = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            self.reply(200, json.dumps(about).encode())

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_model_folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.files = {MODEL: {f.name: f.read_bytes() for f in tiny_model_folder.iterdir()}}
        server.url = f"http://127.0.0.1:{server.server_port}"
        # The library reads its environment on import, into these.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        # A shared client, which keeps the endpoint that it was made with.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        yield server
        server.shutdown()


def stop(hub):
    hub.shutdown()
    hub.server_close()


def test_with_the_hub_down_the_cache_is_used_or_the_setting_named(hub, refusal, tmp_path):
    load_tokenizer(MODEL), load_model(MODEL)
    stop(hub)
    for note in tmp_path.glob("hub/*/.no_exist/*/*"):  # `hf download` leaves none
        note.unlink()
    assert (len(load_tokenizer(MODEL)), load_model(MODEL).config.model_type) == (259, "qwen2")
    assert re.search("Connection refused.*set `model`", refusal(load_model, "someone/else"))


def test_with_the_hub_down_a_commit_loads_from_a_cache_that_transformers_filled(hub, tmp_path):
    load_model(MODEL)
    stop(hub)
    for listings in tmp_path.glob("hub/*/trees"):  # which only `snapshot_download` leaves
        shutil.rmtree(listings)
    assert load_model(MODEL, COMMIT).config.model_type == "qwen2"


def test_a_hub_that_never_answers_gives_way_to_the_cache(hub, refusal, monkeypatch):
    load_tokenizer(MODEL)
    hub.shutdown()  # its socket still takes requests
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    assert len(load_tokenizer(MODEL)) == 259
    assert "timed out" in refusal(load_tokenizer, "someone/else")


@pytest.mark.parametrize(
    ("load", "file"),
    [
        (load_model, "config.json"),
        (load_model, "model.safetensors"),
        (load_model, "generation_config.json"),
        (load_tokenizer, "tokenizer.json"),
        (load_tokenizer, "tokenizer_config.json"),
    ],
)
def test_a_refused_file_is_called_refused(hub, refusal, load, file):
    hub.files[MODEL][file] = 403
    assert re.search("hub does not give it.*hf auth login", refusal(load, MODEL))


def test_a_wrong_name_or_revision_is_named(hub, refusal):
    assert "Repository Not Found" in refusal(load_model, "someone/else")
    assert re.search("Revision Not Found.*`model_revision`", refusal(load_model, MODEL, "v9"))


def test_a_tokenizer_fetches_no_weights_and_a_model_all_its_shards(hub, tiny_model, tmp_path):
    tiny_model().save_pretrained("sharded", max_shard_size="500KB")
    del hub.files[MODEL]["model.safetensors"]
    hub.files[MODEL] |= {file.name: file.read_bytes() for file in Path("sharded").iterdir()}
    hub.files[MODEL]["pytorch_model.bin"] = b"the same weights again"
    load_tokenizer(MODEL)
    assert not list(tmp_path.glob("hub/**/*.safetensors"))
    load_model(MODEL)
    assert len(list(tmp_path.glob("hub/**/*.safetensors"))) > 1
    assert not list(tmp_path.glob("hub/**/*.bin"))


def test_the_offline_recipe_serves_both_model_and_data(hub, tmp_path, monkeypatch):
    rows = [json.dumps({"question": f"{n} + 1?", "answer": str(n + 1)}) for n in range(40)]
    hub.files[DATA] = {"train.jsonl": "\n".join(rows).encode()}
    environment = {name: value for name, value in os.environ.items() if "HF_" not in name}
    environment |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.url, "USE_TORCH": "0"}
    environment |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def run(program, *arguments, **variables):
        command = [Path(sys.executable).with_name(program), *arguments]
        done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("hf", "download", MODEL)
    run("python", "-c", READ_DATA)
    stop(hub)
    assert run("python", "-c", READ_DATA, HF_HUB_OFFLINE="1") == "40\n"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (len(load_tokenizer(MODEL)), load_model(MODEL).config.model_type) == (259, "qwen2")
