"""Compiles a kernel ahead of time into a small shared library. Needs a linker, but no GPU."""

import importlib
import json
import os
import shutil
import subprocess
import tempfile
from importlib.metadata import distribution, version
from pathlib import Path

import cutlass.cute as cute
import tvm_ffi.libinfo
from cutlass.cute.runtime import make_fake_stream
from cutlass.cutlass_dsl import CuTeDSL

from drgrpo_kernels.device import ENTRY_POINT
from drgrpo_kernels.library import IMITATING, KernelError, Variant, cuda_runtime, file_hash

DSL_RUNTIME = "nvidia_cutlass_dsl/cu13/lib/libcuda_dialect_runtime_static.a"


def build(variant: Variant, architecture: str) -> None:
    try:
        _build(variant, architecture)
    except KernelError:
        raise
    except Exception as error:  # the DSL's own errors may not survive the trip from a fork
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise KernelError(f"Building the {variant.kernel} kernel failed ({cause})") from error


def _build(variant: Variant, architecture: str) -> None:
    """Two processes may do this at once: both make the same bytes, and rename them into place."""
    linker = shutil.which(os.environ.get("CC", "cc"))
    if linker is None:
        raise KernelError("Linking the kernels needs a C compiler: install gcc, or set CC")
    target = variant.path(architecture)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        code, shared, manifest = (Path(folder, f"kernel.{end}") for end in ("o", "so", "json"))
        _compile(variant, architecture, code)
        _link(linker, code, shared)
        built = {"cutlass_dsl": version("nvidia-cutlass-dsl"), "sha256": file_hash(shared)}
        manifest.write_text(json.dumps(variant.identity(architecture) | built, indent=2))
        shared.replace(target)
        manifest.replace(target.with_suffix(".json"))


def _compile(variant: Variant, architecture: str, code: Path) -> None:
    source = importlib.import_module(f"drgrpo_kernels.{variant.op}.{variant.kernel}_kernel")
    written_for, _, real = architecture.partition(IMITATING)
    architecture = real or written_for
    hopper = int(written_for.removeprefix("sm_").removesuffix("a")) >= 90
    kernel = source.Kernel(hopper, **dict(variant.parameters))
    # Torch's current stream: a launch on any other is silently left out of a CUDA graph.
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    options = f"--enable-tvm-ffi --gpu-arch {architecture} --divmod-semantics=legacy"
    # These two keep the DSL from asking the driver for the card, and from preparing to run on it.
    CuTeDSL._get_dsl().envar.arch = architecture
    compiled = cute.compile(
        kernel, *kernel.arguments(), stream, options=options, no_jit_engine=True
    )
    compiled.export_to_c(str(code), function_name=ENTRY_POINT)


def _link(linker: str, code: Path, shared: Path) -> None:
    runtime = distribution("nvidia-cutlass-dsl").locate_file(DSL_RUNTIME)
    inputs = [code, runtime, cuda_runtime(), tvm_ffi.libinfo.find_libtvm_ffi()]
    command = [linker, "-shared", "-o", str(shared), *map(str, inputs)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise KernelError(f"Linking a kernel failed: {' '.join(result.stderr.split())}")
