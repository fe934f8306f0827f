import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("WANDB_MODE", "disabled")


@pytest.fixture(scope="session")
def copy_checkout():
    def copy(target):
        for name in ("src", "kernels", "workflow", "profiles"):
            shutil.copytree(ROOT / name, target / name)
        shutil.copy(ROOT / "Snakefile", target)
        return target

    return copy


class Snakemake:
    """Runs a copy of the project, with the `drgrpo` in `commands` if there is one."""

    def __init__(self, checkout, commands):
        self.checkout = checkout
        search = [commands, Path(sys.executable).parent, os.environ["PATH"]]
        packages = [checkout / "src", checkout / "kernels", os.environ.get("PYTHONPATH", "")]
        self.environment = os.environ | {
            "PATH": os.pathsep.join(map(str, search)),
            "PYTHONPATH": os.pathsep.join(filter(None, map(str, packages))),
        }

    def start(self, *arguments, cores=1):
        snakefile = self.checkout / "Snakefile"
        return subprocess.Popen(
            [sys.executable, "-m", "snakemake", "-s", snakefile, f"-c{cores}", *arguments],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def __call__(self, *arguments, cores=1, succeeds=True):
        process = self.start(*arguments, cores=cores)
        output, _ = process.communicate()
        assert (process.returncode == 0) == succeeds, output
        return output


@pytest.fixture
def snakemake(copy_checkout, tmp_path):
    (tmp_path / "bin").mkdir()
    return Snakemake(copy_checkout(tmp_path / "checkout"), tmp_path / "bin")
