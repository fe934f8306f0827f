import os
import subprocess
import sys

import pytest

from drgrpo import gpu
from drgrpo.errors import UserError

DRIVER = """
#include <string.h>
int cuInit(unsigned flags) { return INIT; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal + 7; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
    strncpy(name, "NVIDIA A10G", size);
    return device != 7;
}
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
"""
NO_DEVICE = 100


@pytest.mark.skipif(sys.platform != "linux", reason="builds a stand-in for Linux's driver")
@pytest.mark.parametrize(("init", "name"), [(0, "NVIDIA A10G"), (NO_DEVICE, None)])
def test_the_driver_is_asked_for_the_card(tmp_path, init, name):
    build = ["cc", "-shared", "-fPIC", f"-DINIT={init}", "-xc", "-", "-o", "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, cwd=tmp_path, check=True)
    ask = "from drgrpo import gpu; print(gpu.gpu_name(), gpu.driver_cuda_version())"
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    answer = subprocess.check_output([sys.executable, "-c", ask], env=environment, text=True)
    assert answer == f"{name} (12, 4)\n"


@pytest.mark.parametrize(
    ("driver", "capability", "cause"),
    [((12, 4), 86, "CUDA 12.4.*driver 580"), ((13, 0), 70, "is sm_70.*needs sm_75 or newer")],
)
def test_what_torch_cannot_use_is_named(monkeypatch, driver, capability, cause):
    monkeypatch.setattr(gpu, "gpu_name", lambda: "Card")
    monkeypatch.setattr(gpu, "driver_cuda_version", lambda: driver)
    monkeypatch.setattr(gpu, "_capability", lambda: capability)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.cuda.is_available", lambda: driver >= (13, 0))
    monkeypatch.setattr("torch.cuda.get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    with pytest.raises(UserError, match=cause) as refusal:
        gpu.require_torch_on("Card")
    assert "kernels=torch" not in str(refusal.value)


@pytest.mark.gpu
def test_torch_sees_the_same_card():
    import torch

    assert gpu.gpu_name() == torch.cuda.get_device_name(0)
    assert divmod(gpu._capability(), 10) == torch.cuda.get_device_capability(0)
    gpu.require_torch_on(gpu.gpu_name())
