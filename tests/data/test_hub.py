"""The real `datasets` against a mock hub on loopback, laid out as GSM8K's repository is."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pandas as pd
import pytest

COMMIT = "c0ffee" + "0" * 34
CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main/train-*}, {split: test_sft, path: main/test-*}]
- config_name: other
  data_files: [{split: train, path: other/train-*}]
---
"""
FILES = {"README.md": CARD.encode()} | {
    f"{name}-0.parquet": pd.DataFrame(
        {"question": [name], "answer": ["So\n#### 1,200"]}
    ).to_parquet()
    for name in ("main/train", "main/test", "other/train")
}
# The libraries read their environment on import, so each test needs a process of its own.
CLIENT = """
import json, sys, time
from drgrpo.config.data import DatasetConfig
from drgrpo.data.sources import read_source
from drgrpo.errors import UserError

time.sleep = lambda seconds: None  # between the library's retries
for data, settings in json.loads(sys.argv[1]):
    try:
        source = read_source(data, DatasetConfig(**settings))
        splits = {name: [p.question, p.answer] for name, (p,) in source.splits.items()}
        print(json.dumps([source.revision, splits]))
    except UserError as error:
        print(json.dumps(str(error)))
"""
MAIN = [COMMIT, {"train": ["main/train", "1200"], "test": ["main/test", "1200"]}]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        file = path.partition(f"/resolve/{COMMIT}/")[2]
        if "/openai/gsm8k" not in path:
            self.reply(b"", "RepoNotFound")
        elif "/revision/v9" in path:
            self.reply(b"", "RevisionNotFound")
        elif "/resolve/" in path:
            self.reply(FILES.get(file, b""), None if file in FILES else "EntryNotFound")
        elif "/tree/" in path:
            folder = path.partition(f"/tree/{COMMIT}")[2].strip("/")
            self.reply(
                json.dumps(self.listing(folder, "recursive=true" in self.path.lower())).encode()
            )
        else:
            self.reply(json.dumps({"id": "openai/gsm8k", "sha": COMMIT}).encode())

    do_HEAD = do_GET

    def listing(self, folder, recursive):
        kinds = dict.fromkeys(FILES, "file") | dict.fromkeys(("main", "other"), "directory")
        return [
            {"type": kind, "path": name, "size": len(FILES.get(name, b"")), "oid": COMMIT}
            for name, kind in kinds.items()
            if (name.startswith(folder) if recursive else name.rpartition("/")[0] == folder)
        ]

    def reply(self, body, error=None):
        self.send_response(404 if error else 200)
        self.send_header("X-Error-Code", error or "")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def ask(hub, home, *requests, **variables):
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        "HF_HOME": str(home),
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command = [sys.executable, "-c", CLIENT, json.dumps(requests)]
    done = subprocess.run(
        command, env=environment | variables, cwd=home, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_loads_by_name_and_later_from_the_cache(hub, tmp_path):
    main, other, subset, revision, unknown = ask(
        hub,
        tmp_path,
        ("openai/gsm8k", {}),
        ("openai/gsm8k", {"subset": "other"}),
        ("openai/gsm8k", {"subset": "typo"}),
        ("openai/gsm8k", {"revision": "v9"}),
        ("some/typo", {}),
    )
    assert main == MAIN
    assert other == [COMMIT, {"train": ["other/train", "1200"]}]
    assert "dataset.subset" in subset
    assert "dataset.revision" in revision
    assert "check `data`" in unknown

    hub.shutdown()
    hub.server_close()
    cached, pinned, never_fetched = ask(
        hub, tmp_path, ("openai/gsm8k", {}), ("openai/gsm8k", {"revision": "abc"}), ("a/b", {})
    )
    assert cached == MAIN
    assert "not dataset.revision" in pinned
    assert "Couldn't reach" in never_fetched


def test_offline_gives_one_line_that_names_the_setting(hub, tmp_path):
    (message,) = ask(hub, tmp_path, ("openai/gsm8k", {}), HF_HUB_OFFLINE="1")
    assert "Couldn't reach" in message
    assert "check `data`" in message
    assert "\n" not in message
