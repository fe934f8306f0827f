import importlib
import json
import multiprocessing
import os
import platform
import re
import select
import subprocess
import time
from types import SimpleNamespace

import pytest
import torch

from drgrpo.bench.workloads import shaped_config
from drgrpo.model.shape import Shape
from drgrpo.rollout.backend import needed_variants
from drgrpo_kernels import attention, library, pointwise
from drgrpo_kernels.build import ensure_all_built

pytest.importorskip("cutlass", reason="needs nvidia-cutlass-dsl")
compiler = importlib.import_module("drgrpo_kernels.compiler")
COMPILE = compiler.compile_kernel
QWEN = Shape.of(shaped_config())
QUICK = [pointwise.variant("swiglu", width) for width in (64, 128)]
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DRGRPO_KERNEL_CACHE", str(tmp_path))


def crash(*_):
    os._exit(1)


def before_compiling(monkeypatch, action):
    def compile_later(*arguments):
        action()
        COMPILE(*arguments)

    monkeypatch.setattr(compiler, "compile_kernel", compile_later)


@pytest.mark.parametrize("architecture", library.ARCHITECTURES)
def test_every_kernel_compiles_without_a_call_to_cuda(architecture, monkeypatch):
    from cuda.bindings import driver, runtime

    for module in (driver, runtime):
        for name in dir(module):
            if name.startswith("cu") and not isinstance(getattr(module, name), type):
                monkeypatch.setattr(module, name, crash)
    variants = [*needed_variants(QWEN, architecture), attention.variants(16, 8, 128, True)[-1]]
    if architecture in ("sm_86", "sm_89"):  # these get the code of sm_80
        variants = list({variant.kernel: variant for variant in variants}.values())
    for variant, manifest in zip(variants, ensure_all_built(variants, architecture), strict=True):
        assert manifest["architecture"] == architecture
        assert manifest["parameters"] == dict(variant.parameters)
        assert variant.path(architecture).read_bytes().startswith(b"\x7fELF")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86-64 code")
def test_host_code_runs_on_any_x86_64():
    variant = attention.variants(4, 2, 64)[0]
    library.ensure_built(variant, "sm_86")
    code = subprocess.check_output(["objdump", "-d", variant.path("sm_86")], text=True)
    assert "movups" in code or "movaps" in code
    assert not re.findall(r"\tv\w+ .*%[xyz]mm", code), "AVX"


@pytest.fixture
def h200(monkeypatch):
    found = SimpleNamespace(name="H200", major=9, minor=0, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
    monkeypatch.setattr(library, "card", library.card.__wrapped__)


def test_a_card_can_run_an_older_ones_code_from_libraries_of_its_own(h200, monkeypatch):
    monkeypatch.setenv("DRGRPO_ARCHITECTURE", "sm_86")
    imitated = library.card().architecture
    assert needed_variants(QWEN, imitated) == needed_variants(QWEN, "sm_86")
    assert needed_variants(QWEN, imitated) != needed_variants(QWEN, "sm_90a")

    architectures = (imitated, "sm_90a", "sm_86")
    manifests = [library.ensure_built(QUICK[0], architecture) for architecture in architectures]
    assert len({manifest["sha256"] for manifest in manifests}) == 3
    assert len({QUICK[0].path(architecture) for architecture in architectures}) == 3


def test_an_architecture_that_cannot_be_imitated_is_named(h200, monkeypatch):
    monkeypatch.setenv("DRGRPO_ARCHITECTURE", "86")
    with pytest.raises(library.KernelError, match=r"DRGRPO_ARCHITECTURE must be sm_80.*not '86'"):
        library.card()


@pytest.mark.gpu
def test_kernels_build_while_this_process_uses_cuda():
    x = torch.ones(1, 128, dtype=torch.bfloat16, device="cuda")
    ensure_all_built(QUICK, library.card().architecture)
    assert torch.equal(pointwise.swiglu(x), pointwise.swiglu_reference(x))


def test_libraries_are_built_at_once_whatever_the_thread_limit(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    both = FORK.Barrier(2, timeout=60)
    before_compiling(monkeypatch, both.wait)
    finished = []
    ensure_all_built(QUICK, "sm_80", finished.append)
    assert sum(finished) == 2
    assert not both.broken


def test_two_processes_may_build_the_same_library(monkeypatch, tmp_path):
    before_compiling(monkeypatch, FORK.Barrier(2, timeout=60).wait)
    # A daemon, as in a user's pool, cannot fork and so builds by itself.
    other = FORK.Process(target=ensure_all_built, args=(QUICK[:1], "sm_80"), daemon=True)
    other.start()
    (manifest,) = ensure_all_built(QUICK[:1], "sm_80")
    other.join()
    assert other.exitcode == 0
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".json", ".so"]

    QUICK[0].path("sm_80").unlink()
    before_compiling(monkeypatch, lambda: None)
    assert library.ensure_built(QUICK[0], "sm_80") == manifest, "a build repeats byte for byte"


def test_an_error_or_a_crash_in_a_worker_is_a_kernel_error(monkeypatch):
    with pytest.raises(library.KernelError, match=r"swiglu kernel failed.*'height'"):
        ensure_all_built([library.Variant.of("swiglu", height=64)], "sm_80")
    before_compiling(monkeypatch, crash)
    with pytest.raises(library.KernelError, match="crashed"):
        ensure_all_built(QUICK, "sm_80")


def test_a_killed_build_leaves_no_worker_behind(monkeypatch):
    reader, writer = os.pipe()
    before_compiling(monkeypatch, lambda: (os.write(writer, b"!"), time.sleep(60), crash()))
    parent = FORK.Process(target=ensure_all_built, args=(QUICK[:1], "sm_80"))
    parent.start()
    os.close(writer)
    assert os.read(reader, 1) == b"!"
    parent.kill()
    assert select.select([reader], [], [], 30)[0], "the pipe ends once the worker is gone"
    parent.join()
    os.close(reader)


@pytest.mark.parametrize("field", ["architecture", "source", "parameters", "tvm_ffi", "sha256"])
def test_a_library_that_does_not_match_its_manifest_is_refused(field):
    variant = pointwise.variant("swiglu", 64)
    manifest = library.ensure_built(variant, "sm_80")
    variant.path("sm_80").with_suffix(".json").write_text(json.dumps(manifest | {field: "other"}))
    with pytest.raises(library.KernelError, match=f"differ in {field}"):
        library.ensure_built(variant, "sm_80")


def test_a_head_size_that_is_not_served_is_named():
    with pytest.raises(library.KernelError, match="size 96"):
        attention.variants(8, 2, 96)
