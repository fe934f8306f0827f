"""Finds, checks and loads the shared libraries that the kernels are compiled into."""

import ctypes
import hashlib
import importlib
import json
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import torch

from drgrpo_kernels.device import ENTRY_POINT
from drgrpo_kernels.errors import KernelError
from drgrpo_kernels.source import hash_source

MANIFEST_FORMAT = 1
PACKAGE = Path(__file__).parent
HOPPER = "sm_90a"
ARCHITECTURES = ("sm_80", "sm_86", "sm_89", HOPPER)
IMITATING = "_on_"  # sm_86_on_sm_90a is the code that sm_86 gets, compiled for sm_90a


@dataclass(frozen=True)
class Card:
    name: str
    architecture: str
    multiprocessors: int = 132  # an H100's, for building where there is no card


@dataclass(frozen=True)
class Variant:
    """A kernel with its compile-time choices. Its source is `<op>/<kernel>_kernel.py`."""

    kernel: str
    parameters: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, kernel: str, **parameters: int) -> Self:
        return cls(kernel, tuple(parameters.items()))

    @property
    def op(self) -> str:
        return _op_of(self.kernel)

    def identity(self, architecture: str) -> dict[str, Any]:
        """All that decides a library's contents."""
        import tvm_ffi

        return {
            "format": MANIFEST_FORMAT,
            "kernel": self.kernel,
            "parameters": dict(self.parameters),
            "architecture": architecture,
            "source": _source_hash(self.op),
            "tvm_ffi": tvm_ffi.__version__,
        }

    def path(self, architecture: str) -> Path:
        """The library in the cache. Its manifest is the .json file beside it."""
        key = hashlib.sha256(json.dumps(self.identity(architecture)).encode()).hexdigest()
        return cache_folder() / f"{self.kernel}-{architecture}-{key[:16]}.so"


def cache_folder() -> Path:
    if chosen := os.environ.get("DRGRPO_KERNEL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "drgrpo" / "kernels"


@cache
def card() -> Card:
    """The card that is present. DRGRPO_ARCHITECTURE gives it the code of an older one."""
    found = torch.cuda.get_device_properties(torch.cuda.current_device())
    number = 10 * found.major + found.minor
    if number < 80:
        raise KernelError(f"The kernels need sm_80 or newer, and the {found.name} is sm_{number}")
    architecture = f"sm_{number}{'a' * (number >= 90)}"
    if (wanted := os.environ.get("DRGRPO_ARCHITECTURE")) and wanted != architecture:
        if wanted not in (older := ARCHITECTURES[:-1]):
            raise KernelError(
                f"DRGRPO_ARCHITECTURE must be {', '.join(older)} or unset, not {wanted!r}"
            )
        architecture = wanted + IMITATING + architecture
    return Card(found.name, architecture, found.multi_processor_count)


def capability(architecture: str) -> int:
    """Of the card that the code is written for, such as 86."""
    return int(architecture.partition(IMITATING)[0].removeprefix("sm_").removesuffix("a"))


def card_of(architecture: str) -> Card:
    """The card that is present if it is of this kind, or else a stand-in to build for."""
    present = torch.cuda.is_available() and card().architecture == architecture
    return card() if present else Card(architecture, architecture)


def is_built(variant: Variant, architecture: str) -> bool:
    path = variant.path(architecture)
    return path.exists() and path.with_suffix(".json").exists()


def compiler() -> ModuleType:
    """Imported only when needed, since a filled cache needs no DSL."""
    try:
        return importlib.import_module("drgrpo_kernels.compiler")
    except ImportError as error:
        raise KernelError(f"Building kernels needs nvidia-cutlass-dsl ({error})") from error


def build(variant: Variant, architecture: str) -> None:
    """Two processes may do this at once: both make the same bytes, and rename them into place."""
    tools, target = compiler(), variant.path(architecture)
    written_for, _, real = architecture.partition(IMITATING)
    source = importlib.import_module(f"drgrpo_kernels.{variant.op}.{variant.kernel}_kernel")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        code, shared, manifest = (Path(folder, f"kernel.{end}") for end in ("o", "so", "json"))
        try:
            kernel = source.Kernel(capability(architecture) >= 90, **dict(variant.parameters))
            tools.compile_kernel(kernel, real or written_for, code)
        except Exception as error:  # the DSL's own errors may not survive the trip from a fork
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            raise KernelError(f"Building the {variant.kernel} kernel failed ({cause})") from error
        tools.link(code, cuda_runtime(), shared)
        built = {"cutlass_dsl": version("nvidia-cutlass-dsl"), "sha256": file_hash(shared)}
        manifest.write_text(json.dumps(variant.identity(architecture) | built, indent=2))
        shared.replace(target)
        manifest.replace(target.with_suffix(".json"))


def ensure_built(variant: Variant, architecture: str) -> dict[str, Any]:
    """Compiles the variant unless it is cached, and returns its checked manifest."""
    if not is_built(variant, architecture):
        build(variant, architecture)
    path = variant.path(architecture)
    expected = variant.identity(architecture) | {"sha256": file_hash(path)}
    try:
        manifest: dict[str, Any] = json.loads(path.with_suffix(".json").read_text())
    except ValueError:
        manifest = {}
    if wrong := [key for key, value in expected.items() if manifest.get(key) != value]:
        raise KernelError(f"{path} and its manifest differ in {wrong[0]}; delete it to rebuild it")
    return manifest


@cache
def load(variant: Variant) -> Callable[..., None]:
    """The launcher for this card. It takes torch tensors and uses torch's current stream."""
    import tvm_ffi

    architecture = card().architecture
    ensure_built(variant, architecture)
    ctypes.CDLL(str(cuda_runtime()))
    module = tvm_ffi.load_module(str(variant.path(architecture)))
    return module[ENTRY_POINT]


def cuda_runtime() -> Path:
    for folder in sys.path:
        if (path := Path(folder) / "nvidia/cu13/lib/libcudart.so.13").exists():
            return path
    raise KernelError("The kernels need the package nvidia-cuda-runtime, version 13")


def file_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def source_files(op: str) -> list[Path]:
    """All that an op's kernels are built from. They must import nothing else of this package."""
    files = [*PACKAGE.glob(f"{op}/*.py"), *PACKAGE.glob("device/*.py"), PACKAGE / "compiler.py"]
    return sorted(file for file in files if file.name not in ("cases.py", "pieces.py"))


@cache
def _op_of(kernel: str) -> str:
    (source,) = PACKAGE.glob(f"*/{kernel}_kernel.py")
    return source.parent.name


@cache
def _source_hash(op: str) -> str:
    return hash_source(source_files(op))
