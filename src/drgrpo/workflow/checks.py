"""What must hold before a stage starts."""

import logging

from drgrpo.config import Config
from drgrpo.errors import UserError
from drgrpo.gpu import gpu_name
from drgrpo.records.record import read_record
from drgrpo.workflow.jobs import Job
from drgrpo.workflow.stamps import Stamp, read_stamp

log = logging.getLogger(__name__)


def check_gpu(config: Config, who: str) -> None:
    """Keys are made from `config.gpu`, which on a cluster is the user's word for another node."""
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
    if found:
        import torch

        if not torch.cuda.is_available():
            raise UserError(
                f"torch {torch.__version__} cannot use the {found}: install a CUDA build that "
                "suits the driver, or hide it with CUDA_VISIBLE_DEVICES="
            )


def check_upstream(job: Job) -> list[Stamp | None]:
    """The stamps of the stages that `job` needs. None stands for one that it can do without."""
    stamps = []
    for need in job.needs:
        stamp = read_stamp(need.folder)
        if need.name == "verify_kernels" and job.name != "report":
            if job.config.gpu and job.config.kernels == "cute":
                _check_kernels(job, need, stamp)
        elif job.name != "report" or stamp:  # a report shows whatever has finished
            _check_finished(job, need, stamp)
        stamps.append(stamp)
    return stamps


def _check_kernels(job: Job, verify: Job, stamp: Stamp | None) -> None:
    if not stamp or stamp.key != verify.key or read_record(verify.folder).skipped:
        raise UserError(
            f"{job.name} uses kernels that have not passed verify_kernels on this "
            f"{job.config.gpu}: run that first or add --upstream, or set kernels=torch"
        )


def _check_finished(job: Job, need: Job, stamp: Stamp | None) -> None:
    if stamp is None:
        raise UserError(
            f"{job.name} needs {need.name}, which has not finished in {need.folder.parent}: "
            "run that first or add --upstream"
        )
    # A model may be evaluated or reported on another machine than the one that trained it.
    names = sorted({*stamp.settings, *need.settings} - {"gpu", "kernels"})
    if changed := [name for name in names if stamp.settings.get(name) != need.settings.get(name)]:
        raise UserError(
            f"{need.folder} was made with other values of {', '.join(changed)}: "
            f"give {job.name} the same settings, or add --upstream to run {need.name} again"
        )
    if stamp.key != need.key:
        log.warning("%s was made by other code or on another GPU; using it as it is", need.folder)
