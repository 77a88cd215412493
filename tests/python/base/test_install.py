"""The choice of compiler and cards, and what `info` says, on imagined machines.

`make test-toolchains` builds with the real compilers.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from attentile.__main__ import main
from attentile._native import library
from support.emulator import EMULATED

ROOT = Path(__file__).parents[3]
TOOLS = ("awk", "bash", "grep", "paste", "realpath", "sed", "sort", "xargs")


class Machine:
    """A folder that stands for a machine, and has no CUDA until a test adds some."""

    def __init__(self, root):
        self.root = root
        (root / "bin").mkdir()
        for tool in TOOLS:
            (root / "bin" / tool).symlink_to(shutil.which(tool))
        self.environment = {"PATH": str(root / "bin"), "ATTENTILE_TOOLKITS": str(root / "local")}

    def add_program(self, path, text):
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return str(path)

    def add_gpus(self, driver, *capabilities):
        banner = f"| NVIDIA-SMI 1.2.3   Driver Version: 1.2.3   CUDA Version: {driver}   |"
        listing = f"printf '%s\\n' {' '.join(capabilities)}"
        self.add_program("bin/nvidia-smi", f'if [ "$1" ]; then {listing}; else echo "{banner}"; fi')

    def add_nvcc(self, toolkit, version):
        banner = f"Cuda compilation tools, release {version}, V{version}.1"
        return self.add_program(f"{toolkit}/bin/nvcc", f"echo '{banner}'")

    def run(self, *command, **variables):
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def find(self, what, **variables):
        done = self.run(ROOT / "scripts/find-cuda.sh", what, **variables)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def refusal(self, **variables):
        done = self.run(ROOT / "scripts/find-cuda.sh", "nvcc", **variables)
        assert done.returncode != 0
        assert "ATTENTILE_CUDA=OFF" in done.stderr
        return done.stderr

    def needs_wheels(self, **variables):
        program = "import build_backend; print(build_backend._compiler_wheels())"
        done = self.run(sys.executable, "-Bc", program, PYTHONPATH=ROOT / "scripts", **variables)
        assert done.returncode == 0, done.stderr
        return "cuda-toolkit" in done.stdout


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_cards_are_listed_by_generation(machine):
    machine.add_gpus("13.0", "12.0", "8.6", "7.5", "9.0", "8.9", "10.3")
    assert machine.find("cards") == "80,90,100,120"
    assert machine.find("driver") == "13.0"


def test_toolkits_are_tried_in_pytorchs_order(machine):
    home = machine.root / "home"
    for toolkit in ("local/cuda-13.10", "local/cuda", ".", "home"):
        nvcc = machine.add_nvcc(toolkit, "13.10")
        assert machine.find("nvcc", CUDA_HOME=home) == nvcc
    named = machine.add_nvcc("named", "12.9")
    assert machine.find("nvcc", CUDA_HOME=home, CUDACXX=named) == named


@pytest.mark.parametrize("version", ["11.8", "12.6", "12.8"])
def test_a_slow_nvcc_is_passed_over_or_refused(machine, version):
    slow = machine.add_nvcc(".", version)
    assert f"{slow} is CUDA {version}" in machine.refusal()
    good = machine.add_nvcc("local/cuda-12.9", "12.9")
    assert machine.find("nvcc") == good
    assert "Unset CUDACXX" in machine.refusal(CUDACXX=slow)


def test_the_compiler_matches_the_driver(machine):
    machine.add_gpus("12.4", "9.0")
    newer = machine.add_nvcc(".", "13.0")
    assert "is CUDA 13.0, but the driver supports only CUDA 12.4" in machine.refusal()
    assert machine.find("nvcc", CUDACXX=newer, ATTENTILE_CUDA_CARDS="all") == newer
    matching = machine.add_nvcc("local/cuda-12.9", "12.9")
    assert machine.find("nvcc") == matching
    machine.add_gpus("11.8", "8.0")
    assert "Update the driver, which supports only CUDA 11.8" in machine.refusal()


def test_a_build_beside_a_gpu_is_for_the_cpu_alone_only_on_request(machine):
    machine.add_gpus("12.8", "8.6")
    assert "no nvcc" in machine.refusal()
    assert machine.find("nvcc", ATTENTILE_CUDA="OFF") == ""
    machine.add_gpus("12.8", "7.5")  # for which there are no kernels
    assert machine.find("nvcc") == ""
    assert "no nvcc" in machine.refusal(ATTENTILE_CUDA="ON")


def test_pip_fetches_the_compiler_only_if_that_helps(machine):
    pytest.importorskip("scikit_build_core")
    assert not machine.needs_wheels()
    assert machine.needs_wheels(ATTENTILE_CUDA="ON")
    machine.add_gpus("12.8", "9.0")
    assert not machine.needs_wheels()
    machine.add_gpus("13.1", "9.0")
    machine.add_nvcc(".", "12.8")
    assert machine.needs_wheels()
    machine.add_nvcc("local/cuda", "13.0")
    assert not machine.needs_wheels()


@pytest.mark.skipif(EMULATED, reason="the emulator needs no driver")
def test_the_library_explains_a_driver_that_it_cannot_use(tmp_path):
    driver = b"int cuDriverGetVersion(int* version) { *version = 11080; return 0; }"
    command = ["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=driver, check=True)
    program = (
        "import ctypes, sys; text = ctypes.c_char_p();"
        "ctypes.CDLL(sys.argv[1]).attentile_info(ctypes.byref(text)); print(text.value.decode())"
    )
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    printed = subprocess.check_output(
        [sys.executable, "-c", program, library.path], env=environment, text=True
    )
    assert "driver: CUDA 11.8" in printed
    (mismatch,) = (line for line in printed.splitlines() if line.startswith("mismatch: "))
    assert ("without CUDA" if "CPU only" in printed else "supports only CUDA 11.8") in mismatch


@pytest.mark.parametrize(
    ("driver", "pytorch", "expected"),
    [
        ("CUDA 12.4", "13.0", "built with CUDA 13.0, but the driver supports only CUDA 12.4"),
        ("CUDA 13.0", None, "PyTorch was built without CUDA"),
        ("CUDA 12.4", "12.8", None),
        ("CUDA 13.0", "12.8", None),
        ("none", "13.0", None),
    ],
)
def test_info_explains_a_pytorch_that_cannot_use_the_driver(
    monkeypatch, capsys, driver, pytorch, expected
):
    monkeypatch.setattr(library, "info", lambda: {"driver": driver})
    monkeypatch.setattr(torch.version, "cuda", pytorch)
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert expected in printed if expected else "mismatch" not in printed
