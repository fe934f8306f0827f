"""The package as pip installs it, used in an empty folder."""

import sys
from pathlib import Path

import pytest
from project import TINY, command, copy_checkout, started

pytest.importorskip("hatchling")


def test_reproduce_works_from_a_git_url(tiny_task, tmp_path_factory):
    """pip builds a wheel from the clone, and installs that."""
    checkout, site = copy_checkout(tmp_path_factory.mktemp("git")), tmp_path_factory.mktemp("site")
    git = ("git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.org")
    for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
        command(*git, *words)
    pip = (
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    )
    command(*pip, "--target", site, f"git+file://{checkout}")

    words = ("reproduce", *TINY, "steps=1", "kernels=torch")
    output = command(site / "bin/drgrpo", *words, PYTHONPATH=str(site))
    assert started(output)[-1] == "report"
    assert (
        command(*git, "rev-parse", "HEAD")[:12]
        in Path("results/cpu/report/headline.csv").read_text()
    )
