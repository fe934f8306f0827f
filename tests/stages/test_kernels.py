import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from drgrpo import doctor
from drgrpo.config import Config
from drgrpo.errors import UserError
from drgrpo.stages.kernels import build_kernels
from drgrpo_kernels import library


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("DRGRPO_KERNEL_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(doctor, "gpu_name", lambda: None)


@pytest.mark.parametrize("missing", ["cutlass", "tvm_ffi"])
def test_without_a_gpu_a_missing_package_is_recorded(tiny_model_folder, monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    config = Config(model=str(tiny_model_folder))
    assert "not installed" in build_kernels(config, config.folder("build_kernels")).skipped
    assert "not needed" in doctor.CHECKS["kernels"][0](config)


def test_without_a_gpu_a_missing_compiler_is_recorded(tiny_model_folder, monkeypatch):
    monkeypatch.setenv("CC", "./absent")
    assert (
        "no C compiler"
        in build_kernels(Config(model=str(tiny_model_folder)), Path("built")).skipped
    )


def test_without_a_gpu_a_model_that_no_kernel_serves_is_recorded(tiny_model):
    tiny_model(head_dim=32).config.save_pretrained("model")
    assert "size 32" in build_kernels(Config(model="model"), Path("built")).skipped


def test_with_a_gpu_a_missing_compiler_is_an_error(tiny_model_folder, monkeypatch):
    monkeypatch.setenv("CC", "./absent")
    monkeypatch.setattr(library, "card", lambda: SimpleNamespace(architecture="sm_80"))
    with_a_gpu = SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: True))
    monkeypatch.setattr("drgrpo.stages.kernels.torch", with_a_gpu)
    with pytest.raises(UserError, match=r"needs a C compiler.*kernels=torch"):
        build_kernels(Config(model=str(tiny_model_folder)), Path("built"))
