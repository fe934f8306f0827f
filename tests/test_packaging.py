import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def test_the_containers_lock_satisfies_every_dependency_and_hashes_every_pin():
    lock = (ROOT / "containers/requirements.txt").read_text()
    pins = dict(re.findall(r"^([\w.-]+)==(\S+) \\\n +--hash=sha256:", lock, re.MULTILINE))
    assert len(pins) == len(re.findall(r"^[^\s#]", lock, re.MULTILINE))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for needed in map(Requirement, project["dependencies"]):
        version = pins.get(canonicalize_name(needed.name))
        assert version, f"{needed} is not locked: run `make lock`"
        assert version in needed.specifier, f"{needed} is locked at {version}: run `make lock`"
