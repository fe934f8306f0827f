import re
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[1]


def test_the_kind_of_card_is_asked_for_by_exactly_the_rules_that_use_one():
    """The Slurm plugin adds --gpus to any job with a gpu_model, even one that has no `gpu`."""
    source = "".join(path.read_text() for path in (ROOT / "workflow/rules").glob("*.smk"))
    rules = re.findall(r"^rule (\w+):\n((?:(?: .*)?\n)+)", source, re.MULTILINE)
    text = (ROOT / "profiles/slurm/config.yaml").read_text()
    profile = yaml.safe_load(text.replace("# gpu_model:", "gpu_model:"))
    asking = {name for name, given in profile["set-resources"].items() if "gpu_model" in given}
    assert "train" in asking
    assert asking == {name for name, body in rules if " gpu=" in body}
    assert "gpu_model" not in profile["default-resources"]
