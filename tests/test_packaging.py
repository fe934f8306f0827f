import re
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from drgrpo.workflow.fingerprints import source_files

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_source_file_preset_and_template(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(
        directory=str(tmp_path), versions=["standard"]
    )
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {"drgrpo/config/presets/cpu.yaml", "drgrpo_kernels/attention_kernel.py"} <= names
    packaged = [name for name in names if ".dist-info/" not in name]
    assert len(packaged) == len(source_files(["drgrpo", "drgrpo_kernels"]))


def test_the_containers_lock_satisfies_every_dependency_and_hashes_every_pin():
    lock = (ROOT / "containers/requirements.txt").read_text()
    pins = dict(re.findall(r"^([\w.-]+)==(\S+) \\\n +--hash=sha256:", lock, re.MULTILINE))
    assert len(pins) == len(re.findall(r"^[^\s#]", lock, re.MULTILINE))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for needed in map(Requirement, project["dependencies"]):
        version = pins.get(canonicalize_name(needed.name))
        assert version, f"{needed} is not locked: run `make lock`"
        assert version in needed.specifier, f"{needed} is locked at {version}: run `make lock`"
