"""Cards that are not at hand: their plans, and what the doctor and a run say of them under a fake driver."""

import json
import os
import subprocess
import sys

import pytest
from support import train

import halfbyte as hb
from halfbyte import _core
from halfbyte._bench.model import QWEN3_30B_A3B
from halfbyte._cluster.connection import WorkerResources
from halfbyte._cluster.nccl import nccl_variables
from halfbyte._config import load_config, native_settings
from halfbyte._doctor import diagnose
from halfbyte._plan import GIB, make_plan
from halfbyte._training.fingerprints import Fingerprints

FAKE_DRIVER = r"""
#include <cstdlib>
#include <cstring>
extern "C" {
int cuInit(unsigned) { return std::atoi(std::getenv("FAKE_STATUS")); }
int cuDriverGetVersion(int* version) { return *version = 12080, 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGetName(char* name, int, int) { return std::strcpy(name, "Tesla T4"), 0; }
int cuDeviceGetAttribute(int* value, int which, int) { return *value = which == 75 ? 7 : 5, 0; }
}
"""


@pytest.fixture(scope="module")
def doctor_of_a_t4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    build = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=FAKE_DRIVER, text=True, check=True)

    def run(*flags, status=0):
        variables = os.environ | {"LD_LIBRARY_PATH": str(folder), "FAKE_STATUS": str(status)}
        command = [sys.executable, "-m", "halfbyte", "doctor", *flags]
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    return run


def test_an_old_card_is_named_and_no_reinstall_is_advised(doctor_of_a_t4):
    result = doctor_of_a_t4("--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["card"], report["self_check"]) == (1, "Tesla T4 (sm_75)", "passed")
    assert report["driver"].endswith("for CUDA 12.8") and report["device"].startswith("CPU")
    (problem,) = report["problems"]
    assert "needs sm_80 or later" in problem and "install" not in problem


def test_a_driver_that_fails_is_one_problem(doctor_of_a_t4):
    result = doctor_of_a_t4("--device=cuda", status=803)
    assert result.returncode == 1 and result.stdout.count("Problem: ") == 1 and "error 803" in result.stdout


def test_a_sound_device_has_no_problem(device):
    report = diagnose(native_settings({"engine": {"device": device}}), pin_gib=0.25)
    assert (report["problems"], report["self_check"]) == ([], "passed")
    assert report.get("pinned_bytes") == (GIB // 4 if device == "cuda" else None)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("5090", "rtx-5090"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtx-pro-6000"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("A100 40GB", "a100-40gb"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("DGX Spark", "dgx-spark"),
        ("NVIDIA GB10", "dgx-spark"),
    ],
)
def test_a_card_goes_by_any_of_its_names(typed, name):
    assert _core.card_name(typed) == name


@pytest.mark.parametrize("typed", ["", "RTX", "RTX 6000", "rtx-4080", "H100 PCIe"])
def test_another_card_is_not_mistaken_for_one(typed):
    with pytest.raises(hb.InputError, match="The choices are"):
        _core.card_name(typed)


@pytest.fixture
def plan(tmp_path):
    def run(card, layers, device_gib=None):
        (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B_A3B | {"num_hidden_layers": layers}))
        config = load_config(None, {"model": tmp_path}, {"algorithm.replay_routes": True})
        return make_plan(config, device_gib, None, 1024, training=True, card=card)

    return run


def test_a_card_by_name_is_planned_as_its_memory(plan):
    assert plan("rtx-5090", 4) == plan(None, 4, device_gib=31)
    with pytest.raises(hb.InputError, match="leave out --device-memory"):
        plan("rtx-5090", 4, device_gib=31)


def test_an_integrated_gpus_memory_counts_once(plan):
    assert plan(None, 48, device_gib=115)["offloaded_bytes"] > 50 * GIB
    with pytest.raises(hb.InputError, match="short of memory") as refusal:
        plan("dgx-spark", 48)
    assert "offload" not in str(refusal.value)
    fitting = plan("dgx-spark", 16)
    assert fitting["offloaded_bytes"] == 0 and fitting["device_bytes"] <= 112 * GIB


def test_a_resume_says_that_the_kernels_changed(tiny_model, tmp_path, monkeypatch, caplog):
    add_kernels = Fingerprints.add_kernels
    for steps, kernels in enumerate(["fp4", "fp4", "portable"], 1):
        assert "kernels" not in caplog.text
        monkeypatch.setattr(Fingerprints, "add_kernels", lambda self, _, own=kernels: add_kernels(self, own))
        train(tiny_model, tmp_path / "run", steps=steps, resume=steps > 1)
    assert "it ran on the fp4 kernels, and now on the portable ones" in caplog.text


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_run_on_emulated_fp4_cores_keeps_a_gap_of_zero(tiny_model, tmp_path, device):
    train(tiny_model, tmp_path, device=device, set={"engine.gpu_kernels": "fp4-emulated"})
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["gpu_kernels"], summary["logprob_diff_max"]) == ("fp4-emulated", 0)
    assert summary["tokens_checked"] > 0


def test_trainers_get_the_drivers_nccl_variables(monkeypatch):
    monkeypatch.setattr(os, "environ", {"NCCL_DEBUG": "INFO", "HF_TOKEN": "not theirs"})
    assert nccl_variables(is_local=False) == {"NCCL_DEBUG": "INFO"}
    assert nccl_variables(is_local=True)["NCCL_SOCKET_IFNAME"] == "=lo"


def test_weights_that_outgrow_rays_store_are_named(caplog):
    each = WorkerResources("cuda", 0, {"GPU": 1}, {}, store_bytes=10e9)
    each.check_store(9 * 10**9)
    assert not caplog.text
    each.check_store(25_500_000_000)
    assert "25.5 GB" in caplog.text and "--shm-size" in caplog.text
