"""Each operation's cases in the benchmark, at small sizes."""

import pytest
import torch

from attentile._bench import csr as bench
from attentile._bench import products as cases
from attentile._bench import report, timing
from attentile._bench.decode import DecodeCase
from attentile._bench.linear import LinearCase, ReluCase
from attentile._bench.measure import measure
from attentile._bench.vnm import ScoresCase, VnmCase
from attentile.sparse import bmm

pytestmark = pytest.mark.per_device


@pytest.mark.parametrize("changes", [{}, {"token_major": True}, {"calls": 2}], ids=str)
def test_the_benchmarks_contenders_agree(family, monkeypatch, changes):
    monkeypatch.setattr(timing, "_CPU_SECONDS", 0.01)
    peers = ("paged", "attention", "sdpa", "pytorch", "read")
    case = DecodeCase(family.dtype, (20, 20), peers, **changes)
    (row,) = measure(case, torch.device(family.device), case.passes, effort=0.01)
    assert all(row.ratio(name) > 0 for name in peers)


def test_the_benchmarks_uneven_cache_is_compact(family, monkeypatch):
    monkeypatch.setattr(timing, "_CPU_SECONDS", 0.01)
    case = DecodeCase(family.dtype, (16, 16, 16, 200), ("paged",))
    device = torch.device(family.device)
    cache = case.tensors(device)[0][2]
    assert cache.untyped_storage().nbytes() == cache.nbytes * 248 // 800
    (row,) = measure(case, device, case.passes, effort=0.01)
    assert not row.failed


@pytest.mark.parametrize("power_law", [False, True])
def test_the_benchmark_checks_every_contender(family, power_law, monkeypatch):
    monkeypatch.setattr(timing, "_CPU_SECONDS", 0.001)
    case = bench.CsrCase(2, 100, 0.05, power_law, on_gpu=family.gpu)
    device = torch.device(family.device)
    assert 800 < len(case.tensors(device)[0][2]) < 1200
    (row,) = measure(case, device, case.passes, effort=0.01)
    assert len(row.outcomes) > 1
    assert all(each.seconds and each.error < 2e-6 for each in row.outcomes.values())
    monkeypatch.setattr(bench, "bmm", lambda a, b: bmm(b, a))
    (row,) = measure(case, device, case.passes, peers=[], effort=0.01)
    assert row.failed


@pytest.mark.parametrize("kind", [LinearCase, ReluCase])
def test_the_benchmark_checks_and_times_a_case(draw, kind):
    case = kind(torch.bfloat16, 1, 2, 600, 16, normalize=kind is LinearCase)
    for row in measure(case, torch.device(draw.device), case.passes, ["reassociated"], effort=0):
        assert all(outcome.seconds for outcome in row.outcomes.values())


@pytest.mark.parametrize(
    "case",
    [
        cases.TriangularScores(torch.float32, 2, 2, 72, 16),
        cases.TriangularProduct(torch.bfloat16, 2, 2, 72, 16),
        cases.ReluScores(torch.bfloat16, 2, 1, 72, 16),
        cases.BatchedProduct(torch.float32, (2, 9, 3, 8), (2, 7, 3, 8), (3, 3), ((0, 2), (0, 2))),
        cases.BatchedProduct(torch.float32, (1, 9, 8), (3, 8, 7), (2, 1), ((0,), (0,))),
    ],
    ids=lambda case: case.label,
)
def test_benchmark_cases_are_checked_and_timed(family, case, monkeypatch):
    monkeypatch.setattr(timing, "_CPU_SECONDS", 0.001)
    (row,) = measure(case, torch.device(family.device), case.passes, effort=0.1)
    assert len(row.outcomes) > 1
    assert all(each.seconds and not each.failure for each in row.outcomes.values())


@pytest.mark.per_device("cpu")
@pytest.mark.parametrize("case", [VnmCase(96, 200, 40, m=20), ScoresCase(2, 200, 64, 0.05)])
def test_the_benchmark_checks_and_times_every_contender(family, case):
    (row,) = measure(case, torch.device("cpu"), case.passes, effort=0.01)
    assert len(row.outcomes) == 2
    assert all(each.seconds and each.error > 0 for each in row.outcomes.values()), row


@pytest.mark.per_device("cpu")
def test_the_benchmark_reports_peak_memory(family):
    case = ScoresCase(1, 2048, 8, 0.01, torch.float32)
    (row,) = measure(case, torch.device("cpu"), case.passes, effort=0.01)
    ours, peer = (each.peak_bytes for each in row.outcomes.values())
    assert 5 * ours < 2048**2 * 4 < 1.1 * peer
    (line,) = report.peak_memory([row])
    assert f"compute-then-sparsify {peer / 2**20:.1f} MiB" in line
