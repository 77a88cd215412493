"""The Python examples, run as a user runs them."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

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


@pytest.mark.long
def test_serve_gives_the_tokens_of_generate():
    real_model.require_model()
    printed = _run("serve.py", "--device", "cpu", "--tokens", "12")
    assert "Paris" in printed
    assert re.search(r"\d tokens a second", printed)
    assert int(re.search(r"(\d+) of \d+ prompt tokens came from shared", printed)[1]) > 0
    assert "8 of 8 answers equal those of generate" in printed


@pytest.mark.per_device
def test_sparse_attention_is_measured_beside_dense(family, monkeypatch, capsys):
    arguments = ["--device", family.device, "--tokens=2048", "--top-k=256"]
    monkeypatch.setattr(sys, "argv", ["sparse_attention.py", *arguments])
    assert runpy.run_path(EXAMPLES / "sparse_attention.py")["main"]() == 0
    megabytes = re.findall(r" ms +([\d,]+) MiB", capsys.readouterr().out)
    assert len(megabytes) == 3
    assert all(int(each) >= 2 for each in megabytes)  # the smallest result takes that much


@pytest.mark.per_device
@pytest.mark.parametrize(("pages", "budget"), [(64, 24), (7, 5)])
def test_the_serving_engine_on_a_random_model(family, pages, budget):
    """With few pages, requests wait for them, and prefixes that were kept are overwritten."""
    pytest.importorskip("transformers")
    from support.tiny_inputs import words
    from support.tiny_models import tiny_model

    model = tiny_model("llama", "eager", family.device)
    first, second = words(2, 60).tolist()
    prompts = [first[:40], first[:32], second[:50], first[:35] + second[:9], first[:1], first[:40]]
    engine = runpy.run_path(EXAMPLES / "serve.py")["Engine"](model, pages, budget, seats=3)
    assert (engine.graph is not None) == family.gpu
    stop = engine.serve([second[-5:]], 3)[0][-1]
    prompts.append(second[-5:])
    answers = engine.serve(prompts, 6, stops=[stop])
    for prompt, answer in zip(prompts, answers, strict=True):
        given = torch.tensor([prompt], device=family.device)
        expected = model.generate(given, max_new_tokens=6, do_sample=False, eos_token_id=stop)
        assert prompt + answer == expected[0].tolist()
    assert engine.shared_tokens >= 32
    assert len(engine.pages.idle) == pages
    with pytest.raises(ValueError, match="a request needs"):
        engine.serve([first], 16 * pages)


@pytest.mark.per_device
@pytest.mark.parametrize(
    "arguments", [["--steps=40"], pytest.param(["--steps=20", "--hybrid"], marks=pytest.mark.long)]
)
def test_train_follows_pytorchs_loss_curve(family, arguments):
    printed = _run("train.py", "--device", family.device, *arguments)
    assert re.search(f"(kernel|device): {family.device}", printed)
    assert ("delta_rule" in printed) == ("--hybrid" in arguments)
    rows = re.findall(r"^ *\d+ +(\d\.\d+) +(\d\.\d+)$", printed, re.MULTILINE)
    ours, theirs = ([float(each) for each in curve] for curve in zip(*rows, strict=True))
    assert len(ours) == 10
    assert ours[-1] < ours[0] - 1
    # The GPU trains in bfloat16, whose roundings differ between kernels and then grow.
    assert ours == pytest.approx(theirs, rel=1e-3 if family.device == "cpu" else 1e-2)
