"""Each operation's cases in the benchmark, at small sizes."""

import json

import pytest
import torch
from torch import bfloat16, float16, float32

import attentile
from attentile.__main__ import main
from attentile._bench import csr, report
from attentile._bench.decode import DecodeCase
from attentile._bench.delta import DeltaCase, DeltaStepCase
from attentile._bench.host_time import HostCase
from attentile._bench.key_lists import ListedCase
from attentile._bench.linear import LinearCase, ReluCase
from attentile._bench.llama import LlamaCase
from attentile._bench.measure import measure
from attentile._bench.products import (
    BatchedProduct,
    ReluScores,
    TriangularProduct,
    TriangularScores,
)
from attentile._bench.selection import SelectCase
from attentile._bench.serving import StepCase
from attentile._bench.vnm import ScoresCase, VnmCase
from attentile.sparse import bmm

pytestmark = pytest.mark.per_device

DECODE_PEERS = ("paged", "attention", "sdpa", "pytorch", "read")
STEP_PEERS = ("batch-invariant", "no-bound", "parts", "read")
MIXED = [(1, 40), (1, 7), (70, 90), (3, 3)]


def rows_of(case, family, peers=None):
    rows = list(measure(case, torch.device(family.device), case.passes, peers, effort=0.01))
    assert [row.pass_name for row in rows] == list(case.passes)
    return rows


def assert_all_timed(case, family, peers):
    for row in rows_of(case, family, peers):
        assert all(row.ratio(name) > 0 for name in [*peers, "attentile"]), row
        assert row.outcomes["attentile"].error > 0


@pytest.mark.parametrize(
    ("case", "peers"),
    [
        (DecodeCase(bfloat16, (20, 20), DECODE_PEERS), DECODE_PEERS),
        (DecodeCase(bfloat16, (20, 20), DECODE_PEERS, token_major=True), DECODE_PEERS),
        (DecodeCase(bfloat16, (20, 20), DECODE_PEERS, calls=2), DECODE_PEERS),
        (StepCase(bfloat16, "mixed", MIXED, 16, STEP_PEERS, heads=4, key_heads=2), STEP_PEERS),
        (StepCase(bfloat16, "mixed", MIXED, 1, ["unquantised"], fp8=True), ["unquantised"]),
        (StepCase(bfloat16, "latent", [(2, 70)], 64, ["read"], False, 4, 1, 576, 512), ["read"]),
        (ListedCase(bfloat16, 4, 2, 32, 64, 16, 3, (8, 16)), ["gather"]),
        (ListedCase(bfloat16, 4, 1, 5, 64, 24, 9, latent=16), ["gather"]),
        (LinearCase(bfloat16, 1, 2, 600, 16, normalize=True), []),
        (LinearCase(bfloat16, 1, 2, 600, 16, normalize=True, elu=True), []),
        (LinearCase(bfloat16, 1, 2, 600, 16, decay="fixed"), []),
        (LinearCase(bfloat16, 1, 2, 600, 16, decay="learned"), []),
        (DeltaCase(bfloat16, 2, 2, 4, 200, 16), []),
        (DeltaCase(float32, 1, 2, 2, 200, 16, per_feature=True), []),
        (DeltaStepCase(bfloat16, 3, 2, 4, 1, 16), ["floor"]),
        (ReluCase(bfloat16, 1, 2, 600, 16), ["reassociated", "as-written"]),
        (TriangularScores(float32, 2, 2, 72, 16), ["permute-matmul", "matmul"]),
        (TriangularProduct(bfloat16, 2, 2, 72, 16), ["permute-matmul", "matmul"]),
        (ReluScores(bfloat16, 2, 1, 72, 16), ["as-written"]),
        (
            BatchedProduct(float32, (2, 9, 3, 8), (2, 7, 3, 8), (3, 3), ((0, 2), (0, 2))),
            ["permute-matmul"],
        ),
        (BatchedProduct(float32, (1, 9, 8), (3, 8, 7), (2, 1), ((0,), (0,))), ["permute-matmul"]),
        (VnmCase(float16, 96, 200, 40, m=20), ["dense"]),
        (ScoresCase(bfloat16, 2, 200, 64, 0.05), ["compute-then-sparsify"]),
        (HostCase(bfloat16, "attention", (8, 16, 64), ["flash"], new_shapes=True), ["flash"]),
    ],
    ids=lambda each: getattr(each, "label", ""),
)
def test_every_contender_is_checked_and_timed(family, case, peers):
    assert_all_timed(case, family, peers)


@pytest.mark.parametrize("causal", [False, True])
def test_the_case_of_selecting(family, causal):
    """Its error is usually 0, since it compares lists."""
    peers = ["scores-and-topk", "floor"]
    (row,) = rows_of(SelectCase(bfloat16, 2, 4, 3, 200, 16, 20, causal), family, peers)
    assert all(row.ratio(name) > 0 for name in [*peers, "attentile"]), row


@pytest.mark.slow
@pytest.mark.per_device("cpu")
def test_the_delta_rule_beside_transformers_own_function(family):
    pytest.importorskip("transformers")
    case = DeltaCase(float32, 1, 2, 2, 70, 16, peers=["transformers"])
    assert_all_timed(case, family, ["transformers.torch_chunk_gated_delta_rule"])


def test_an_uneven_cache_is_compact(family):
    case = DecodeCase(family.dtype, (16, 16, 16, 200), ("paged",))
    cache = case.tensors(torch.device(family.device))[2]
    assert cache.untyped_storage().nbytes() == cache.nbytes * 248 // 800
    assert_all_timed(case, family, ["paged"])


@pytest.mark.parametrize("power_law", [False, True])
def test_a_product_of_csr_matrices(family, power_law, monkeypatch):
    case = csr.CsrCase(float32, 2, 100, 0.05, power_law, on_gpu=family.gpu)
    assert 800 < len(case.tensors(torch.device(family.device))[2]) < 1200
    (row,) = rows_of(case, family)
    assert len(row.outcomes) > 1
    assert all(each.seconds and each.error < 2e-6 for each in row.outcomes.values())
    monkeypatch.setattr(csr, "bmm", lambda a, b: bmm(b, a))
    (row,) = rows_of(case, family, peers=[])
    assert row.failed


@pytest.mark.per_device("cpu")
def test_sparse_scores_report_their_peak_memory(family):
    (row,) = rows_of(ScoresCase(float32, 1, 2048, 8, 0.01), family)
    ours, peer = (each.peak_bytes for each in row.outcomes.values())
    assert 5 * ours < 2048**2 * 4 < 1.1 * peer
    (line,) = report.peak_memory([row])
    assert f"compute-then-sparsify {peer / 2**20:.1f} MiB" in line


def test_the_suite_of_host_times_runs_on_any_machine(tmp_path):
    path, threads = tmp_path / "results.json", torch.get_num_threads()
    assert main(["bench", "--suite", "host-time", "--effort", "0.01", "--json", str(path)]) == 0
    tables = [each for each in json.loads(path.read_text())["tables"] if each["device"] == "cpu"]
    assert {each["pass"]: len(each["rows"]) for each in tables} == {"forward": 4, "training": 4}
    assert all(row["contenders"]["pytorch"]["ratio"] for each in tables for row in each["rows"])
    assert torch.get_num_threads() == threads


@pytest.mark.per_device("cpu")
def test_new_shapes_never_repeat_a_call(family, monkeypatch):
    calls, attention = [], attentile.attention

    def record(q, k, v):
        assert torch.get_num_threads() == 1
        calls.append((q.shape, k.shape, q.stride()))
        return attention(q, k, v)

    monkeypatch.setattr(attentile, "attention", record)
    rows_of(HostCase(float32, "attention", (1, 2, 8), [], new_shapes=True), family)
    timed = [call for call in calls if call != calls[0]]
    assert len(set(timed)) == len(calls) - 2 > 2


@pytest.mark.slow
def test_a_llama_is_checked_and_trained(family, monkeypatch):
    transformers = pytest.importorskip("transformers")
    assert LlamaCase(bfloat16, 4, 2048).label == "Llama 309M bfloat16 B4 L2048"
    case = LlamaCase(family.dtype, 2, 24, layers=1, width=512, vocabulary=64)
    assert_all_timed(case, family, ["sdpa"])

    layer = transformers.AttentionInterface()["attentile"]

    def unscaled(*arguments, **options):
        return layer(*arguments, **options | {"scaling": 1.0})

    monkeypatch.setattr("attentile._bench.llama.register_transformers", lambda: None)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "attentile", unscaled)
    (row,) = rows_of(case, family, peers=[])
    assert row.outcomes["attentile"].failure.startswith("wrong")
