import pytest

from drgrpo import doctor, gpu
from drgrpo.config.load import load_config


@pytest.fixture
def examine(tiny_model_folder, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    settings = {
        "model": str(tiny_model_folder),
        "data": "generated",
        "kernels": "torch",
        "wandb.mode": "offline",
    }

    def run(changes):
        return {found.subject: found for found in doctor.examine(load_config(settings | changes))}

    return run


def test_a_sound_set_up_passes(examine):
    assert {finding.status for finding in examine({"kernels": "cute"}).values()} == {"ok"}


@pytest.mark.parametrize(
    ("changes", "subject", "remedy"),
    [
        ({"gpu": "Voodoo"}, "GPU", "gpu=Voodoo"),
        ({"model": "./absent"}, "model", "set `model`"),
        ({"data": "./absent.csv"}, "data", "absent.csv"),
        ({"reward.functions": ["absent.py:f"]}, "rewards", "absent.py"),
        ({"prompt.max_tokens": 10**6}, "memory", "does not fit"),
        ({"train.keep_checkpoints": 10**12}, "disk", "lower train.keep_checkpoints"),
    ],
)
def test_each_fault_is_named_once_with_its_remedy(examine, changes, subject, remedy):
    (failed,) = [finding for finding in examine(changes).values() if finding.status == "FAIL"]
    assert failed.subject == subject
    assert remedy in failed.text


def test_an_old_driver_is_named_and_the_kernels_are_not_tried(examine, monkeypatch):
    for module in (doctor, gpu):
        monkeypatch.setattr(module, "gpu_name", lambda: "NVIDIA A10G")
        monkeypatch.setattr(module, "driver_cuda_version", lambda: (12, 4))
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr(
        doctor, "CHECKS", {key: doctor.CHECKS[key] for key in ("driver", "kernels")}
    )
    findings = examine({"kernels": "cute"})
    assert "install driver 580" in findings["driver"].text
    assert findings["kernels"].status == "skip"


@pytest.mark.parametrize(
    ("present", "said"),
    [
        (["include/Python.h"], "no C compiler"),
        (["bin/gcc"], "no Python.h"),
        (["bin/gcc", "include/Python.h"], "not used"),
        (["bin/gcc", "module/Python.h"], "not used"),
    ],
)
def test_a_gpu_needs_a_compiler_and_pythons_headers(examine, monkeypatch, tmp_path, present, said):
    for name in present:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch(0o755)
    monkeypatch.setattr(doctor, "gpu_name", lambda: "NVIDIA A10G")
    monkeypatch.setattr(doctor, "CHECKS", {"kernels": doctor.CHECKS["kernels"]})
    monkeypatch.setattr(doctor.sysconfig, "get_path", lambda *_: str(tmp_path / "include"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CPATH", str(tmp_path / "module"))
    assert said in examine({})["kernels"].text


def test_a_refused_key_is_named_without_being_shown(examine, monkeypatch):
    def refuse():
        raise RuntimeError("bad key s3cret")

    monkeypatch.delenv("WANDB_MODE", raising=False)
    monkeypatch.setenv("WANDB_API_KEY", "s3cret")
    monkeypatch.setattr(doctor, "log_in", refuse)
    finding = examine({"wandb.mode": "auto"})["W&B"]
    assert "wandb login" in finding.text
    assert "s3cret" not in finding.text


@pytest.mark.parametrize("tied", [True, False])
def test_memory_is_counted_from_the_models_real_size(tiny_model, tmp_path, tied):
    model = tiny_model(tie_word_embeddings=tied)
    model.config.save_pretrained(tmp_path)
    counted = doctor._footprint(load_config({"model": str(tmp_path)})).parameters
    assert counted == pytest.approx(model.num_parameters(), rel=0.01)
