"""What users stored with 92c1667 opens whole."""

import pytest
from project import unpack_stored

from drgrpo.audit.findings import audit


@pytest.fixture(autouse=True)
def stored():
    unpack_stored("92c1667")


def test_the_runs_and_the_export_pass_their_audit():
    assert audit("results/finished") == audit("results/lora") == audit("export") == []
