"""The Python examples, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import real_model

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "examples"


def _run(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.long
def test_generate_gives_the_tokens_of_eager_attention():
    real_model.require_model()
    printed = _run("generate.py", "--tokens", "16")
    assert "kernel: cpu" in printed
    assert "Paris" in printed
    for cache in ("dynamic", "static"):
        assert f"{cache} cache: all 64 tokens equal eager attention's" in printed


@pytest.mark.long
def test_finetune_on_packed_documents_follows_eager_attention_on_each_alone():
    real_model.require_model()
    printed = _run("finetune.py", "--steps", "2")
    assert "attention_varlen" in printed
    ours, eager = zip(*re.findall(r"^ *\d+ +(\d\.\d+) +(\d\.\d+)$", printed, re.M), strict=True)
    assert float(ours[1]) < float(ours[0])
    assert list(map(float, ours)) == pytest.approx(list(map(float, eager)), rel=1e-4)


@pytest.mark.per_device
def test_train_follows_pytorchs_loss_curve(family):
    printed = _run("train.py", "--device", family.device, "--steps", "40")
    assert f"kernel: {family.device}" in printed
    rows = re.findall(r"^ *\d+ +(\d\.\d+) +(\d\.\d+)$", printed, re.MULTILINE)
    ours, theirs = ([float(each) for each in curve] for curve in zip(*rows, strict=True))
    assert len(ours) == 10
    assert ours[-1] < ours[0] - 1
    # The GPU trains in bfloat16, whose roundings differ between kernels and then grow.
    assert ours == pytest.approx(theirs, rel=1e-3 if family.device == "cpu" else 1e-2)
