"""Compiles a kernel ahead of time into a small shared library. Needs a linker, but no GPU."""

import os
import platform
import shutil
import subprocess
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import cutlass.cute as cute
import tvm_ffi.libinfo
from cutlass.cute.runtime import make_fake_stream
from cutlass.cutlass_dsl import CuTeDSL

from drgrpo_kernels.device import ENTRY_POINT
from drgrpo_kernels.errors import KernelError

DSL_RUNTIME = "nvidia_cutlass_dsl/cu13/lib/libcuda_dialect_runtime_static.a"
# The DSL would build for the CPU that it runs on, and a cache may be shared with older ones.
HOST_CPU = "x86-64" if platform.machine() == "x86_64" else "generic"


def compile_kernel(kernel: Any, architecture: str, code: Path) -> None:
    # Torch's current stream: a launch on any other is silently left out of a CUDA graph.
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    options = f"--enable-tvm-ffi --gpu-arch {architecture} --divmod-semantics=legacy"
    # These two keep the DSL from asking the driver for the card, and from preparing to run on it.
    CuTeDSL._get_dsl().envar.arch = architecture
    compiled = cute.compile(
        kernel, *kernel.arguments(), stream, options=options, no_jit_engine=True
    )
    compiled.export_to_c(str(code), function_name=ENTRY_POINT, host_cpu=HOST_CPU)


def link(code: Path, cuda_runtime: Path, shared: Path) -> None:
    linker = shutil.which(os.environ.get("CC", "cc"))
    if linker is None:
        raise KernelError("Linking the kernels needs a C compiler: install gcc, or set CC")
    runtime = distribution("nvidia-cutlass-dsl").locate_file(DSL_RUNTIME)
    inputs = [code, runtime, cuda_runtime, tvm_ffi.libinfo.find_libtvm_ffi()]
    command = [linker, "-shared", "-o", str(shared), *map(str, inputs)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise KernelError(f"Linking a kernel failed: {' '.join(result.stderr.split())}")
