"""The benchmark's measurement of growth, and the growth of memory itself."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from attentile.__main__ import main
from attentile._bench import scaling
from attentile._bench.memory import peak_bytes

CPU_CASES = [case for case in scaling.CASES if case.device_type == "cpu"]


@pytest.fixture
def bench(monkeypatch, tmp_path):
    small = [dataclasses.replace(case, length=200, window=50) for case in CPU_CASES]
    monkeypatch.setattr(scaling, "CASES", small)

    def run(*arguments):
        path = tmp_path / "results.json"
        status = main(["bench", "--scaling", "--effort", "0.1", "--json", str(path), *arguments])
        return status, json.loads(path.read_text())["scaling"]

    return run


def test_every_case_is_checked_and_measured(bench, capsys):
    status, rows = bench()
    assert status == 0
    expected = {row["case"].split()[0]: row["expected_time_growth"] for row in rows}
    window = (2000 * 50 - 1225) / (200 * 50 - 1225)
    assert expected == pytest.approx(
        {"softmax": 2001000 / 20100, "window": window, "decode": 10, "linear": 10}
    )
    assert len(rows) == 7
    assert f"{rows[0]['seconds'][1] / rows[0]['seconds'][0]:.1f}x" in capsys.readouterr().out


def test_a_wrong_result_fails(bench, monkeypatch, capsys):
    monkeypatch.setattr(scaling.ScalingCase, "run", lambda case, q, k, v: q + k + v)
    assert bench("--rows", "linear", "--pass", "forward")[0] == 1
    assert "FAILED" in capsys.readouterr().out


def test_peak_memory_counts_what_a_call_frees_again():
    peak = peak_bytes(lambda: torch.ones(16 << 20).sum(), torch.device("cpu"))
    assert peak == pytest.approx(64 << 20, rel=0.25)


def test_peak_memory_counts_what_a_call_reuses_from_any_arena():
    """A failed allocation moves a thread off glibc's main arena, where another thread starts."""

    def call():
        return torch.ones(4 << 20).sum()

    def peaks():
        for _ in range(6):
            call()
            yield peak_bytes(call, torch.device("cpu"))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(list, peaks()).result() == pytest.approx([16 << 20] * 6, rel=0.25)
