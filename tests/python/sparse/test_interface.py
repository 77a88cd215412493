"""Sparse attention's errors, and its life among PyTorch's tools."""

import math

import pytest
import torch

import attentile
from attentile import sparse
from support.accuracy import assert_accurate
from support.check import assert_same_bits, with_gradients
from support.key_lists import KINDS, OPTIONS, call_of, check_sparse, draw_lists, each_kind
from support.options import example
from support.oracle import formula
from support.tensors import Source
from support.watchers import use_pytorchs_operators

pytestmark = pytest.mark.per_device


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((5,), {}, r"indices has shape \[5\]"),
        ((2, 1, 8, 5), {}, r"expected \[\.\.\., 9, entries\]"),
        ((2, 1, 9, 5), {"block_size": (4, 1)}, r"expected \[\.\.\., 3, entries\]"),
        ((2, 3, 9, 5), {}, "q has 4 heads and indices has 3"),
        ((3, 1, 9, 5), {}, r"indices has shape \[3, 1, 9, 5\]"),
        ((2, 9, 5), {}, "could count heads or batch items"),
        ((9, 5), {"block_size": (0, 1)}, r"block_size is \(0, 1\)"),
        ((9, 5), {"block_size": (1, -4)}, r"block_size is \(1, -4\)"),
    ],
    ids=str,
)
def test_bad_shapes(draw, shape, options, message):
    with pytest.raises(ValueError, match=f"sparse.attention: .*{message}"):
        sparse.attention(*draw.qkv(9, 20), draw.integers(0, 2, *shape), **options)


def test_bad_types(draw):
    inputs, indices = draw.qkv(9, 20), draw.integers(0, 2, 9, 5)
    with pytest.raises(TypeError, match="indices has type float32"):
        sparse.attention(*inputs, indices.float())
    with pytest.raises(TypeError, match="indices is of type list"):
        sparse.attention(*inputs, indices.tolist())
    with pytest.raises(TypeError, match="block_size is 16; expected a pair"):
        sparse.attention(*inputs, indices, block_size=16)


def test_positions_may_be_int64_as_in_select(draw):
    (*qkv, indices), _ = call_of("keys", draw)
    offsets = torch.tensor([70, 1 << 32], device=indices.device)
    ranges = torch.tensor([5 - (1 << 32), 120], device=indices.device)
    out = sparse.attention(*qkv, indices, causal=True, query_offset=offsets, key_ranges=ranges)
    hiding = {"query_offset": draw.int32([70, 150]), "key_ranges": draw.int32([0, 120])}
    expected = formula(*(each.double() for each in qkv), indices=indices, causal=True, **hiding)
    assert_accurate("out", out, expected["out"])


@pytest.mark.parametrize(
    ("batch", "lists", "mapped"),
    [((), (2,), "q"), ((2,), (2, 2), "q"), ((2,), (), "sinks"), ((3,), (2,), "sinks")],
    ids=str,
)
def test_vmap_does_not_take_the_heads_of_shared_lists_for_its_items(draw, batch, lists, mapped):
    q, k, v = draw.qkv(9, 20, batch=batch, heads=(4, 2))
    fixed = {"q": q, "sinks": draw.normal(4), "indices": draw.integers(0, 20, *lists, 9, 5)}
    items = draw.normal(2, *fixed[mapped].shape)

    def call(item):
        return sparse.attention(k=k, v=v, **fixed | {mapped: item})

    expected = torch.stack([call(item) for item in items])
    assert_accurate("out", torch.vmap(call)(items), expected.double())


def test_vmap_does_not_hide_a_missing_axis(draw):
    qkv = draw.qkv(9, 20)
    with pytest.raises(ValueError, match="could count heads or batch items"):
        torch.vmap(lambda lists: sparse.attention(*qkv, lists))(draw.integers(0, 20, 3, 2, 9, 5))


def _with_bad_entry(kind, draw, beyond):
    (*qkv, indices), options = call_of(kind, draw, 2, heads=(4, 2), features=32)
    bad = indices.long()
    bad[1, 1, 0, -1] = math.ceil(KINDS[kind][2] / options["block_size"][1]) + beyond
    return qkv, indices, bad, options


@each_kind
@pytest.mark.parametrize("beyond", [0, 1 << 32])
def test_an_entry_past_the_last_key_is_an_error_if_it_is_seen(draw, monkeypatch, kind, beyond):
    monkeypatch.setenv("ATTENTILE_CHECK", "1")
    qkv, _, bad, options = _with_bad_entry(kind, draw, beyond)
    with pytest.raises(ValueError, match=f"indices holds {bad.max()} in row 0 of head 1 of"):
        sparse.attention(*qkv, bad, **options)


@each_kind
@pytest.mark.per_device("cuda")
@pytest.mark.parametrize("beyond", [0, 1 << 32])
def test_on_a_gpu_such_an_entry_spoils_only_its_rows(draw, kind, beyond):
    qkv, indices, bad, options = _with_bad_entry(kind, draw, beyond)
    grad_out = draw.like(qkv[0])
    found = with_gradients(lambda *qkv: sparse.attention(*qkv, bad, **options), qkv, grad_out)
    expected = with_gradients(
        lambda *qkv: formula(*qkv, indices=indices, **options)["out"],
        [each.double() for each in qkv],
        grad_out.double(),
    )
    rows = torch.zeros_like(qkv[0][..., 0], dtype=torch.bool)
    rows[1, 2:, : options["block_size"][0]] = True
    for name, result, truth in zip(("out", "dq"), found, expected, strict=False):
        assert result[rows].isnan().all()
        assert_accurate(name, result[~rows], truth[~rows], gradient=name == "dq")
    assert_accurate("dk", found[2][0], expected[2][0], gradient=True)


def test_explain_describes_the_lists(draw):
    tensors, options = call_of("blocks", draw)
    text = attentile.explain(sparse.attention, tensors[0].requires_grad_(), *tensors[1:], **options)
    assert "lists: Hi 1, N 2, blocks of 128 x 128" in text
    assert "sparse.attention backward" in text


@pytest.mark.parametrize("block", [1, 128])
def test_the_forward_workspace_follows_the_lists_and_not_the_keys(draw, block):
    def workspace(keys):
        q, k, _ = draw.qkv(128, 1, batch=(1,), heads=(16, 1))
        k = k.expand(1, 1, keys, 64)
        indices = draw.integers(0, 8, 128 // block, 8)
        text = attentile.explain(sparse.attention, q, k, k, indices, block_size=(block, block))
        return int(text.rpartition("workspace: ")[2].split()[0])

    assert workspace(1 << 24) == workspace(1 << 14)


@pytest.mark.per_device("cpu")
def test_gradcheck():
    draw = Source("cpu", torch.float64)
    q, k, v = draw.qkv(3, 7, batch=(1,), heads=(2, 1), features=3)
    indices = draw_lists(draw, q, k, 3, block_size=(2, 2), void=0)

    def call(q, k, v, sinks):
        options = {"block_size": (2, 2), "softcap": 2.0, "return_lse": True}
        return sparse.attention(q, k, v, indices, sinks=sinks, **options)

    assert torch.autograd.gradcheck(call, [x.requires_grad_() for x in (q, k, v, draw.normal(2))])


@pytest.mark.slow
def test_it_compiles_with_dynamic_sizes(draw):
    def call(q, k, v, indices):
        return sparse.attention(q, k, v, indices, block_size=(2, 4), deterministic=True)

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    for queries in (9, 14):
        q, k, v = draw.qkv(queries, 40)
        indices = draw_lists(draw, q, k, 3, block_size=(2, 4))
        grad_out = draw.like(q)
        assert_same_bits(
            *(
                with_gradients(lambda *qkv: f(*qkv, indices), (q, k, v), grad_out)  # noqa: B023
                for f in (compiled, call)
            )
        )


@each_kind
@pytest.mark.card
@pytest.mark.per_device("cuda")
def test_a_graph_follows_new_lists(draw, kind):
    (*qkv, indices), options = call_of(kind, draw)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sparse.attention(*qkv, indices, **options)
    indices.copy_(draw_lists(draw, *qkv[:2], indices.shape[-1], **options))
    graph.replay()
    expected = formula(*(each.double() for each in qkv), indices=indices, **options)["out"]
    assert_accurate("out", out, expected)


@pytest.mark.card
@pytest.mark.large
@pytest.mark.parametrize("block", [1, 128])
def test_keys_past_four_billion_elements(draw, block):
    q, near, _ = draw.qkv(128, 256, batch=(1,), heads=(16, 1), features=128, dtype=torch.bfloat16)
    first = 1 << 25
    k = near.new_empty(1, 1, first + 256, 128)
    k[..., first:, :] = near
    options = {"block_size": (block, block)}
    indices = draw_lists(draw, q, near, max(64 // block, 2), void=0, **options)
    out = sparse.attention(q, k, k, indices + first // block, **options)
    expected = formula(q.double(), near.double(), near.double(), indices=indices, **options)
    assert_accurate("out", out, expected["out"])


@pytest.mark.per_device("cpu")
@pytest.mark.parametrize("name", OPTIONS)
def test_the_formula_for_other_devices(family, monkeypatch, name):
    use_pytorchs_operators(monkeypatch)
    draw = Source("cpu", torch.float64)
    q, k, v = draw.qkv(11, 30, heads=(6, 2, 3), features=(8, 5))
    indices = draw_lists(draw, q, k, 4, heads=3, block_size=(2, 4))
    check_sparse(family, q, k[:1], v, indices, block_size=(2, 4), **example(name, draw, q, k))


@pytest.mark.per_device("cpu")
def test_that_formula_ignores_unlisted_keys_and_spoils_bad_rows(draw, monkeypatch):
    use_pytorchs_operators(monkeypatch)
    q, k, v = draw.qkv(2, 3, batch=(), heads=(1, 1))
    k[0, 0] = v[0, 0] = math.nan
    out = sparse.attention(q, k, v, draw.int32([[1, -1], [2, 3]]))
    assert torch.equal(out[0, 0], v[0, 1])
    assert out[0, 1].isnan().all()
