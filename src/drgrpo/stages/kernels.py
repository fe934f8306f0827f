"""The stages build_kernels and verify_kernels."""

import json
import os
import shutil
from dataclasses import asdict
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import torch

from drgrpo.bench.workloads import shaped_config
from drgrpo.config import Config
from drgrpo.errors import UserError
from drgrpo.model.loading import load_architecture
from drgrpo.model.shape import Shape
from drgrpo.progress import progress
from drgrpo.records.outcome import Outcome
from drgrpo.rollout.backend import (
    TORCH_KERNELS,
    naming_the_fallback,
    needed_variants,
    training_sizes,
    why_no_kernels_run,
)
from drgrpo_kernels import library
from drgrpo_kernels.build import ensure_all_built
from drgrpo_kernels.library import KernelError, Variant
from drgrpo_kernels.pool import processes
from drgrpo_kernels.training.check import check_and_stamp
from drgrpo_kernels.verify import verify

ARCHITECTURE_WITHOUT_A_GPU = "sm_90a"


def build_kernels(config: Config, folder: Path) -> Outcome:
    folder.mkdir(parents=True, exist_ok=True)
    shapes = _shapes(config)
    if config.kernels == "torch":
        return Outcome(skipped=TORCH_KERNELS)
    if not torch.cuda.is_available() and (reason := why_not_built_without_a_gpu(shapes[0])):
        return Outcome(skipped=reason)

    with naming_the_fallback():
        has_gpu = torch.cuda.is_available()
        architecture = library.card().architecture if has_gpu else ARCHITECTURE_WITHOUT_A_GPU
        variants = _variants(shapes, architecture)
        with progress("Building kernels", len(variants)) as advance:
            manifests = ensure_all_built(variants, architecture, advance)
    libraries = {}
    for variant, built in zip(variants, manifests, strict=True):
        path = variant.path(architecture)
        libraries[path.name] = built
        shutil.copyfile(path, folder / path.name)
    details = {"architecture": architecture, "shapes": list(map(asdict, shapes))}
    manifest = {"format": library.MANIFEST_FORMAT, **details, "libraries": libraries}
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=2))
    return Outcome(details=details | {"libraries": len(libraries)})


def why_not_built_without_a_gpu(shape: Shape) -> str | None:
    """A CPU runs the references, so lacking the means to build kernels must not stop its run."""
    if not (find_spec("cutlass") and find_spec("tvm_ffi")):
        return "there is no GPU, and nvidia-cutlass-dsl or apache-tvm-ffi is not installed"
    if not shutil.which(os.environ.get("CC", "cc")):
        return "there is no GPU, and no C compiler to link the kernels"
    try:
        library.cuda_runtime()
        needed_variants(shape, ARCHITECTURE_WITHOUT_A_GPU)
    except KernelError as error:
        return f"there is no GPU, and the kernels cannot be built ({error})"
    return None


def verify_kernels(config: Config, folder: Path) -> Outcome:
    if reason := why_no_kernels_run(config.kernels):
        return Outcome(skipped=reason)
    with naming_the_fallback():
        architecture, shapes = library.card().architecture, _shapes(config)
        variants = _variants(shapes, architecture)
        sizes = list(dict.fromkeys(map(training_sizes, shapes)))
        for variant in variants:
            _require_same_library(config, variant, architecture)
        # Triton compiles the training kernels while the others are checked.
        with processes(len(sizes), "spawn") as pool:
            training = pool.map(check_and_stamp, sizes)
            with progress("Verifying kernels", len(variants)) as advance:
                checks = [*verify(variants, advance), *chain.from_iterable(training)]
    return Outcome(details={"checks": list(map(asdict, checks))})


def _shapes(config: Config) -> list[Shape]:
    """The model that is trained and, on a GPU, the one that is timed."""
    shapes = [Shape.of(load_architecture(config.model, config.model_revision))]
    return [*shapes, Shape.of(shaped_config())] if torch.cuda.is_available() else shapes


def _variants(shapes: list[Shape], architecture: str) -> list[Variant]:
    return list(dict.fromkeys(v for shape in shapes for v in needed_variants(shape, architecture)))


def _require_same_library(config: Config, variant: Variant, architecture: str) -> None:
    """What runs comes from the cache, so the copy on record must be the same file."""
    cached = variant.path(architecture)
    built = config.folder("build_kernels") / cached.name
    if not built.exists():
        raise UserError(
            f"{built.parent} was built for another card, model or source: run build_kernels again."
        )
    if library.ensure_built(variant, architecture)["sha256"] != library.file_hash(built):
        raise UserError(f"{built} is not the library that would run: run build_kernels again.")
