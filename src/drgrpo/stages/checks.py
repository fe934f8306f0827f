"""What must hold before a stage starts."""

import logging

from drgrpo.config import Config
from drgrpo.errors import UserError
from drgrpo.gpu import gpu_name, require_torch_on
from drgrpo.records.inputs import CODE
from drgrpo.records.record import RECORD, finished_record, read_record
from drgrpo.stages.changes import RESULTS, changes
from drgrpo.stages.table import STAGES, TIMINGS

log = logging.getLogger(__name__)


def check_gpu(config: Config, who: str) -> None:
    """On a cluster, `config.gpu` is the user's word for the card of another node."""
    planned, found = config.gpu, gpu_name()
    if planned and not found:
        raise UserError(
            f"{who} is set up for gpu={planned} but sees no GPU: "
            "check `nvidia-smi` and CUDA_VISIBLE_DEVICES where it runs, or drop the gpu setting"
        )
    if found and not (planned and planned.lower() in found.lower()):
        raise UserError(
            f"{who} is set up for gpu={planned or 'null'} but sees {found}: "
            f"set gpu='{found}', or hide the card with CUDA_VISIBLE_DEVICES="
        )
    if who not in TIMINGS:  # which ask once they have to measure, and else never import torch
        require_torch_on(found)


def check_inputs(config: Config, stage: str) -> None:
    for folder in STAGES[stage].reads(config):
        if folder.name == "verify_kernels" and stage != "report":
            if changes(config, folder.name) or read_record(folder).skipped:
                raise UserError(
                    f"{stage} uses kernels that have not passed verify_kernels on this "
                    f"{config.gpu}: run that first or add --upstream, or set kernels=torch"
                )
        elif finished_record(folder) is None:
            if stage == "evaluate":
                _refuse_a_run_of_fit(config)
            raise UserError(
                f"{stage} needs {folder.name}, which has not finished in {folder.parent}: "
                "run that first or add --upstream"
            )
        # A sweep's members have settings of their own, and a report shows the last sweep as it is.
        elif folder.parent == config.run_folder and folder.name not in ("sweep", "ablation"):
            _check_settings(config, stage, folder.name)
    if stage == "train":
        _check_test_answers(config)


def _check_test_answers(config: Config) -> None:
    """Now, since another checker would train again. The trainer itself never sees them."""
    from drgrpo.data.prepare import load_split
    from drgrpo.rewards.checkers import check_references

    if (config.folder("prepare_data") / "test.jsonl").exists():
        check_references(load_split(config, "test"), config.reward)


def _refuse_a_run_of_fit(config: Config) -> None:
    """The usual advice, to run the earlier stages, would train it again on other problems."""
    run, trained = config.run_folder, finished_record(config.folder("train"))
    if trained and not trained.inputs:
        raise UserError(
            f"{run} was trained by fit(), so it has no test split. Score it on a file with: "
            f"drgrpo score {config.run} FILE"
        )


def _check_settings(config: Config, stage: str, earlier: str) -> None:
    """A model may be evaluated or reported on another machine than the one that trained it."""
    changed, folder = changes(config, earlier), config.folder(earlier)
    excused = ("gpu", "kernels", CODE, RESULTS)
    # A report leaves out a stage whose inputs were replaced. Other stages must not build on one.
    files = [
        name for name in changed if name.endswith(RECORD) or (stage == "report" and "/" in name)
    ]
    if names := [name for name in changed if name not in (*excused, *files)]:
        raise UserError(
            f"{folder} was made with other values of {', '.join(names)}: give {stage} only "
            f"run={config.run} to use the run's own, or add --upstream to run {earlier} again"
        )
    if changed:
        log.warning("%s differs in %s; using it as it is", folder, ", ".join(changed))
