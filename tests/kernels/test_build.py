import json

import pytest

from drgrpo.bench.workloads import qwen_shaped_config
from drgrpo.model.shape import Shape
from drgrpo.rollout.backend import needed_variants
from drgrpo_kernels import attention, library, pointwise

pytest.importorskip("cutlass", reason="needs nvidia-cutlass-dsl")
QWEN = Shape.of(qwen_shaped_config())


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DRGRPO_KERNEL_CACHE", str(tmp_path))


@pytest.mark.parametrize("architecture", library.ARCHITECTURES)
def test_every_kernel_compiles_without_a_gpu(architecture):
    for variant in [*needed_variants(QWEN, architecture), attention.variants(16, 8, 128)[0]]:
        assert library.ensure_built(variant, architecture)["architecture"] == architecture
        assert variant.path(architecture).read_bytes().startswith(b"\x7fELF")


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
