import re
from pathlib import Path

from project import ROOT, snakemake

from drgrpo.stages.table import STAGES


def test_exactly_the_jobs_that_use_a_card_ask_for_its_kind_and_a_member_is_like_the_rest():
    """The Slurm plugin adds --gpus to any job with a gpu_model, even one that has no `gpu`."""
    text = (ROOT / "profiles/slurm/config.yaml").read_text()
    Path("site").mkdir()
    text = text.replace("# gpu_model:", "gpu_model:").replace("executor: slurm", "")
    Path("site/config.yaml").write_text(text)
    targets = ("reproduce", "compare_peers", "sweep")
    output = snakemake("-n", *targets, "--profile", "site", "--config", "gpu=A100")
    jobs = dict(re.findall(r"^rule (\w+):\n(?: .*\n)*? +resources: (.*)", output, re.MULTILINE))
    asking = {name for name in jobs if "gpu_model=a100" in jobs[name]}
    assert asking == {name for name in jobs if "gpu=1" in jobs[name]}
    assert asking & {*STAGES} == {name for name in STAGES if "gpu" in STAGES[name].shaped_by}
    assert "runtime=240" in jobs["train_other"]
