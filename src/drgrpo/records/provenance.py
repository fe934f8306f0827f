"""What a stage ran with: code, packages, hardware and model. Never a host or user name."""

import json
import os
import platform
import subprocess
import tomllib
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from pydantic import BaseModel

import drgrpo_kernels
from drgrpo.gpu import gpu_name
from drgrpo.records.files import digest, hash_folder, sha256

PACKAGE = Path(__file__).parents[1]
# A wheel holds the workflow inside the package, and a checkout at its top.
if (WORKFLOW := PACKAGE / "dag").exists():
    VERSION = metadata.version("drgrpo")
else:  # a checkout's installed metadata lags behind a `git pull`
    WORKFLOW = PACKAGE.parents[1]
    VERSION = tomllib.loads((WORKFLOW / "pyproject.toml").read_text("utf-8"))["project"]["version"]
PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "tokenizers",
    "datasets",
    "nvidia-cutlass-dsl",
    "apache-tvm-ffi",
    "snakemake",
    "wandb",
    "trl",
    "vllm",
)


class Code(BaseModel):
    """`source` hashes the installed Python files, so it names the code even with no commit."""

    commit: str | None = None
    dirty: bool | None = None
    source: str

    @property
    def label(self) -> str:
        if self.commit is None:
            return f"source-{self.source[:12]}"
        return self.commit[:12] + ("-dirty" if self.dirty else "")


class Hardware(BaseModel):
    gpu: str | None = None
    gpu_memory_gib: float | None = None
    driver: str | None = None
    cpu: str
    cores: int
    memory_gib: float


def source_hash() -> str:
    roots = (PACKAGE, Path(drgrpo_kernels.__file__).parent)
    return digest(
        {
            path.relative_to(root.parent).as_posix(): sha256(path)
            for root in roots
            for path in root.rglob("*.py")
        }
    )


def describe_code() -> Code:
    source = source_hash()
    git = ("git", "--no-optional-locks", "-C", str(PACKAGE))
    # A wheel installed inside someone else's repository must not take that repository's commit.
    if _output(*git, "ls-files", "__init__.py"):
        changes = _output(*git, "status", "--porcelain", "--", ":/", ":(top,exclude)results")
        return Code(commit=_output(*git, "rev-parse", "HEAD"), dirty=bool(changes), source=source)
    if stated := os.environ.get("DRGRPO_COMMIT"):
        commit = stated.removesuffix("-dirty")
        return Code(commit=commit, dirty=commit != stated, source=source)
    return Code(commit=_installed_commit(), source=source)


def describe_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "drgrpo": VERSION}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def describe_hardware() -> Hardware:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    hardware = Hardware(
        gpu=gpu_name(), cpu=_cpu(), cores=os.cpu_count() or 1, memory_gib=round(memory / 2**30, 1)
    )
    query = ("--query-gpu=name,memory.total,driver_version", "--format=csv,noheader,nounits")
    cards = _output("nvidia-smi", *query) if hardware.gpu else None
    # Matched by name, because nvidia-smi numbers the cards otherwise than CUDA does.
    for card in (cards or "").splitlines():
        with suppress(ValueError):
            name, mebibytes, hardware.driver = card.split(", ")
            if name == hardware.gpu:
                hardware.gpu_memory_gib = round(float(mebibytes) / 1024, 1)
    return hardware


def model_revision(model: str, revision: str | None) -> str | None:
    """The hub commit that the name resolved to, or a hash of a local folder's files."""
    if Path(model).is_dir():
        return f"sha256:{digest(hash_folder(Path(model)))}"
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):
        cached = try_to_load_from_cache(model, "config.json", revision=revision)
        if isinstance(cached, str):
            return Path(cached).parent.name
    return revision


def _installed_commit() -> str | None:
    """pip notes the commit of a package installed from a git URL."""
    with suppress(metadata.PackageNotFoundError):
        origin = json.loads(metadata.distribution("drgrpo").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None


def _cpu() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _output(*command: str) -> str | None:
    """What a command prints, or None when it is missing or fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()
