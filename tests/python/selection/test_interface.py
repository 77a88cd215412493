"""sparse.select beside the rest of PyTorch, its workspace, and its errors."""

import math
import re

import pytest
import torch
from torch.autograd import forward_ad

import attentile
from attentile.sparse import _select, select
from support.selection import check_exactly, whole_numbers
from support.tensors import Source, leaves
from support.watchers import use_pytorchs_operators

pytestmark = pytest.mark.per_device


def test_inputs_may_need_derivatives(draw):
    q, k, weights = whole_numbers(draw, 3, 4, 50, 16)
    expected = select(q, k, weights, 5)
    found = select(*leaves(q, k, weights), 5)
    assert torch.equal(found, expected)
    with forward_ad.dual_level():
        assert torch.equal(select(forward_ad.make_dual(q, q), k, weights, 5), expected)

    def gathered(keys):
        return keys[select(q, keys, weights, 5)].sum()

    counts = expected.flatten().bincount(minlength=50)
    assert torch.equal(torch.func.grad(gathered)(k)[:, 0], counts.to(k.dtype))


def test_vmap(draw):
    q, k, weights = whole_numbers(draw, 3, 4, 50, 16, (2,))
    mapped = torch.vmap(lambda *inputs: select(*inputs, 5), (0, None, 0))(q, k[0], weights)
    assert torch.equal(mapped, select(q, k[0], weights, 5))
    with pytest.raises(ValueError, match="one axis fewer than q"):
        torch.vmap(lambda each: select(each, k[:, None], weights, 5))(torch.stack([q, q]))


def test_autocast_rounds_all_but_float32_weights(family):
    draw = Source(family.device, torch.float32)
    q, k, weights = draw.normal(8, 20, 16), draw.normal(900, 16), draw.normal(8, 20)
    with torch.autocast(family.device, torch.bfloat16):
        found = select(q, k, weights, 300)
    assert torch.equal(found, select(q.bfloat16(), k.bfloat16(), weights, 300))
    assert not torch.equal(found, select(q, k, weights, 300))


@pytest.mark.slow
def test_one_compiled_graph_serves_every_length(draw):
    def function(q, k, weights):
        return select(q, k, weights, 6, causal=True, query_offset=k.shape[-2] // 2) + 1

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for run, (queries, keys) in enumerate([(5, 40), (9, 70)]):
        inputs = leaves(*whole_numbers(draw, 3, queries, keys, 16, (2,)))
        with torch.compiler.set_stance("fail_on_recompile" if run else "default"):
            assert torch.equal(compiled(*inputs), function(*inputs))


@pytest.mark.slow
def test_the_operator_passes_pytorchs_checks(draw):
    q, k, weights = whole_numbers(draw, 3, 4, 50, 16, (2, 3))
    arguments = q[:1], k[:, :1], weights[0], None, draw.int32([3, 40]), 7, 1.0, True, None
    torch.library.opcheck(torch.ops.attentile.sparse_select.default, arguments)


@pytest.mark.card
@pytest.mark.per_device("cuda")
def test_a_cuda_graph_follows_its_inputs(draw):
    q, k, weights = whole_numbers(draw, 64, 1, 100_000, 128, (2,))
    offsets = draw.int32([10, 20])
    select(q, k, weights, 2048, causal=True, query_offset=offsets)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = select(q, k, weights, 2048, causal=True, query_offset=offsets)
    offsets.copy_(draw.int32([99_999, 3000]))
    graph.replay()
    assert torch.equal(found, check_exactly(q, k, weights, 2048, causal=True, query_offset=offsets))


@pytest.mark.per_device("cpu")
def test_the_formula_for_other_devices(draw, monkeypatch):
    q, k, weights = whole_numbers(draw, 3, 7, 40, 8, (2,))
    k[0, 9, 0], k[1, 4, 0] = math.nan, -math.inf
    ranges, offsets = draw.integers(-5, 45, 7, 2), draw.int32([30, -2])
    use_pytorchs_operators(monkeypatch)
    monkeypatch.setattr(_select, "_FALLBACK_PRODUCTS", 500)
    assert "PyTorch's own operators" in attentile.explain(select, q, k, weights, 5)
    check_exactly(q, k, weights, 5, scale=-0.5, causal=True)
    check_exactly(q, k[0], weights[..., :1], 50, key_ranges=ranges)
    check_exactly(q, k, weights, 39, causal=True, query_offset=2**63 - 1)
    check_exactly(q, k, weights, 5, causal=True, query_offset=offsets, key_ranges=ranges)
    check_exactly(q[:, :, :0], k, weights[:, :, :0], 5)
    check_exactly(q, k[:, :0], weights, 5)
    with pytest.raises(ValueError, match="top_k is 5000"):
        select(q, k, weights, 5000)


def test_explain(draw):
    q, k, weights = whole_numbers(draw, 3, 4, 50, 16)
    text = attentile.explain(select, q, k, weights, 5, causal=True)
    assert "H 3, L 4, S 50, D 16\noptions: top 5, scale 1, causal\nkernel: " in text
    # Queries that see no more than top_k keys need no scores.
    text = attentile.explain(select, q, k, weights, 5, causal=True, query_offset=1)
    assert "workspace: 0 bytes" in text


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (lambda x: {"top_k": 4097}, ValueError, "top_k is 4097; expected 0 to 4096"),
        (lambda x: {"top_k": -1}, ValueError, "top_k is -1; expected 0 to 4096"),
        (lambda x: {"top_k": 2.0}, TypeError, "top_k is of type float"),
        (lambda x: {"scale": math.inf}, ValueError, "scale is inf"),
        (lambda x: {"q": x["q"][0, 0]}, ValueError, "[..., heads, queries, features]"),
        (lambda x: {"k": x["k"][:, None]}, ValueError, "expected [..., keys, features]"),
        (lambda x: {"k": x["k"][..., :8]}, ValueError, "q has 16 features and k has 8"),
        (lambda x: {"k": x["k"][[0, 1, 0]]}, ValueError, "q has batch shape [2] and k has [3]"),
        (lambda x: {"k": x["k"].half()}, TypeError, "k has type float16"),
        (lambda x: {"k": x["k"].to("meta")}, ValueError, "k is on meta"),
        (lambda x: {"weights": x["weights"].mT}, ValueError, "weights has shape [2, 4, 3]"),
        (lambda x: {"weights": x["weights"].half()}, TypeError, "weights has type float16"),
        (lambda x: {"weights": None}, TypeError, "weights is of type NoneType"),
        (lambda x: {"key_ranges": x["q"][0, 0, :, :2]}, TypeError, "key_ranges has type"),
        (lambda x: {"key_ranges": x["q"][0, 0, :, :1].int()}, ValueError, "[..., queries, 2]"),
        (lambda x: {"key_ranges": x["q"][0, :, 0, :2].int()}, ValueError, "has shape [3, 2]"),
        (lambda x: {"query_offset": x["q"][0, 0, 0].int()}, ValueError, "has shape [16]"),
    ],
)
def test_errors(draw, change, kind, words):
    inputs = dict(zip(("q", "k", "weights"), whole_numbers(draw, 3, 4, 50, 16, (2,)), strict=True))
    with pytest.raises(kind, match=rf"^sparse\.select: .*{re.escape(words)}"):
        select(**{**inputs, "top_k": 5} | change(inputs))


@pytest.mark.parametrize("freed", range(3))
def test_an_input_without_its_storage_is_refused(draw, freed):
    inputs = whole_numbers(draw, 3, 4, 50, 16)
    inputs[freed].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has not been freed or shrunk"):
        select(*inputs, 5)
