"""`drgrpo doctor`: tries what a run will need, and gives the remedy for whatever is missing.

A check returns what it found, or raises UserError with the cause and the remedy.
"""

import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from drgrpo.config import Config
from drgrpo.config.schema import RESULTS
from drgrpo.data.columns import reading
from drgrpo.data.sources import read_source
from drgrpo.episodes.environments import Environments
from drgrpo.errors import UserError
from drgrpo.gpu import driver_cuda_version, gpu_name, require_driver_for_torch
from drgrpo.model.loading import default_device, load_architecture, load_tokenizer
from drgrpo.model.shape import Shape
from drgrpo.rewards.scoring import Rewards
from drgrpo.rollout import backend
from drgrpo.rollout.memory import GIB
from drgrpo.rollout.pages import PAGE
from drgrpo.stages.checks import check_gpu
from drgrpo.stages.kernels import ARCHITECTURE_WITHOUT_A_GPU, why_not_built_without_a_gpu
from drgrpo.tracking.client import explain, log_in
from drgrpo.update.footprint import Footprint
from drgrpo.update.losses import Objective
from drgrpo.update.plan import Demand, plan_memory
from drgrpo_kernels import library
from drgrpo_kernels.build import ensure_all_built


class Finding(NamedTuple):
    subject: str
    status: str  # "ok", "FAIL", or "skip" when it rests on a check that failed
    text: str


def examine(config: Config) -> Iterator[Finding]:
    failed: set[str] = set()
    for subject, (check, rests_on) in CHECKS.items():
        if blockers := sorted(failed.intersection(rests_on)):
            yield Finding(subject, "skip", f"mend the {' and the '.join(blockers)} first")
            continue
        try:
            yield Finding(subject, "ok", check(config))
        except UserError as error:
            failed.add(subject)
            yield Finding(subject, "FAIL", str(error))


def _driver(config: Config) -> str:
    version = driver_cuda_version()
    if version is None:
        return "no NVIDIA driver; to use a GPU, install release 580 or newer"
    require_driver_for_torch()
    return f"supports CUDA {version[0]}.{version[1]}"


def _gpu(config: Config) -> str:
    check_gpu(config, "this run")
    if not gpu_name():
        return f"none is visible, so torch {torch.__version__} runs on the CPU"
    major, minor = torch.cuda.get_device_capability()
    return f"{gpu_name()}, sm_{major}{minor}, with torch {torch.__version__}"


def _model(config: Config) -> str:
    load_tokenizer(config.model, config.model_revision)
    millions = _footprint(config).parameters / 1e6
    return f"{config.model}, {millions:,.0f}M parameters (weights not loaded)"


def _kernels(config: Config) -> str:
    if gpu_name():
        _require_c_tools()
    if config.kernels == "torch":
        return "not used, since kernels=torch"
    if gpu_name():
        backend.require_kernels(_shape(config))
        return f"built and checked against fp64 on this GPU, in {library.cache_folder()}"
    if reason := why_not_built_without_a_gpu(_shape(config)):
        return f"not built, and not needed: {reason}"
    with backend.naming_the_fallback():
        variants = backend.needed_variants(_shape(config), ARCHITECTURE_WITHOUT_A_GPU)
        ensure_all_built(variants, ARCHITECTURE_WITHOUT_A_GPU)
    return f"built for {ARCHITECTURE_WITHOUT_A_GPU}; with no GPU, the PyTorch references run"


def _require_c_tools() -> None:
    """Triton builds a Python extension at the first update, whatever `kernels` is."""
    if not (shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")):
        raise UserError("there is no C compiler for the kernels or torch.compile: install gcc")
    # Debian's default scheme points into /usr/local, where its headers are not.
    folders = [sysconfig.get_path("include", "posix_prefix")]
    folders += [f for name in ("CPATH", "C_INCLUDE_PATH") for f in os.getenv(name, "").split(":")]
    if not any(Path(folder, "Python.h").is_file() for folder in folders if folder):
        raise UserError(
            f"{folders[0]} has no Python.h, which torch.compile needs: install "
            f"python{sysconfig.get_python_version()}-dev, or use a Python from conda or uv"
        )


def _data(config: Config) -> str:
    splits = read_source(
        config.data,
        reading(config.dataset, config.prompt),
        need_answers=not config.may_reward,
    ).splits
    counts = ", ".join(f"{len(problems):,} {name}" for name, problems in splits.items())
    return f"{config.data}: {counts}"


def _rewards(config: Config) -> str:
    with Environments(config.environment) as environments:
        Rewards(config.reward, environments.rewards)
    Objective(config.update)
    names = [entry.name for entry in config.reward.all_functions]
    return ", ".join([f"the {config.reward.checker} checker", *names])


def _wandb(config: Config) -> str:
    for mode in ("disabled", "offline"):
        if mode in (config.wandb.mode, os.environ.get("WANDB_MODE")):
            return f"{mode}, as asked"
    try:
        online = log_in()
    except Exception as error:
        raise UserError(
            f"cannot log in ({explain(error)}), so runs would log offline: "
            "run `wandb login --relogin`, or set wandb.mode=offline"
        ) from None
    return "online" if online else "no key, so runs log offline; to change that, run `wandb login`"


def _memory(config: Config) -> str:
    demand = Demand.of_training(config, config.prompt.max_tokens, config.dataset.validation_size)
    plan = plan_memory(
        load_architecture(config.model, config.model_revision), demand, default_device()
    )
    return (
        f"training takes {(plan.weights + plan.working + plan.stretch) / GIB:.1f} of the "
        f"{plan.available / GIB:.0f} GiB that are free: weights {plan.weights / GIB:.1f}, and "
        f"{plan.stretch / GIB:.1f} for the cache ({plan.cache.pages * PAGE:,} tokens) and the "
        f"update ({plan.passes.tokens:,} a pass) in turns"
    )


def _disk(config: Config) -> str:
    # A checkpoint is fp32 weights and two moments. One more is written before the oldest goes.
    trained = _footprint(config).trained(config.update)
    needed = 12 * trained * (config.train.keep_checkpoints + 1)
    folder = RESULTS if RESULTS.exists() else Path()
    if not os.access(folder, os.W_OK):
        raise UserError(f"{folder.resolve()} is not writable: run from another folder")
    free = shutil.disk_usage(folder).free
    found = f"checkpoints take up to {needed / GIB:.1f} GiB, and {free / GIB:.0f} GiB are free"
    if needed > free:
        raise UserError(f"{found}: make room, or lower train.keep_checkpoints")
    return found


def _shape(config: Config) -> Shape:
    return Shape.of(load_architecture(config.model, config.model_revision))


def _footprint(config: Config) -> Footprint:
    return Footprint.of(load_architecture(config.model, config.model_revision), 4, fused=False)


CHECKS: dict[str, tuple[Callable[[Config], str], tuple[str, ...]]] = {
    "driver": (_driver, ()),
    "GPU": (_gpu, ("driver",)),
    "model": (_model, ()),
    "kernels": (_kernels, ("driver", "GPU", "model")),
    "data": (_data, ()),
    "rewards": (_rewards, ()),
    "W&B": (_wandb, ()),
    "memory": (_memory, ("driver", "GPU", "model")),
    "disk": (_disk, ("model",)),
}
