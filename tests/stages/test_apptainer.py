from pathlib import Path

import pytest

from drgrpo.config.load import load_config
from drgrpo.errors import UserError
from drgrpo.stages.apptainer import MOVED_CACHES, apptainer_environment


@pytest.fixture
def home(monkeypatch, tmp_path):
    for name in ("XDG_CACHE_HOME", "NETRC", "APPTAINER_BIND", *MOVED_CACHES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    Path("image.sif").touch()
    return tmp_path


def test_the_gpu_the_caches_the_key_and_the_users_files_reach_the_container(home, monkeypatch):
    monkeypatch.setenv("APPTAINER_BIND", "/scratch")
    (home / ".netrc").touch()
    (home / "model").mkdir()
    Path("problems.csv").touch()
    settings = {"container": "image.sif", "model": str(home / "model"), "data": "problems.csv"}
    environment = apptainer_environment([load_config(settings | {"gpu": "A100"})], Path.cwd())
    outside = [str(home / name) for name in (".cache", ".netrc", "model")]
    assert environment["APPTAINER_BIND"].split(",") == ["/scratch", *outside]
    assert environment["APPTAINERENV_XDG_CACHE_HOME"] == outside[0]
    assert environment["APPTAINERENV_NETRC"] == outside[1]
    assert environment["APPTAINER_NV"] == "1"

    without_gpu = apptainer_environment([load_config(settings | {"gpu": None})], Path.cwd())
    assert "APPTAINER_NV" not in without_gpu


def test_a_missing_image_is_named_with_its_remedy(home):
    with pytest.raises(UserError, match=r"no image containers/drgrpo\.sif: run `make sif`"):
        apptainer_environment([load_config({})], Path.cwd())
