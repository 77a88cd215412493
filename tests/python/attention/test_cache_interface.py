"""attention_with_cache: bad values, errors, and how it gets on with PyTorch."""

import functools

import pytest
import torch
from torch.autograd import forward_ad

import attentile
from support import options
from support.cache import Caches, check_cache, same
from support.poison import poisoned_allocations
from support.watchers import use_pytorchs_operators

pytestmark = pytest.mark.per_device

_MISTAKES = {
    "negative-length": ("lengths", 1, -1, r"cache_lengths\[1\] is -1; expected 0 to 192"),
    "huge-length": ("lengths", 1, (1 << 31) - 1, r"cache_lengths\[1\] is 2147483647"),
    "full": ("lengths", 1, 192, r"cache is full: cache_lengths\[1\] is 192 and k has"),
    "negative-page": ("table", (1, 0), -1, r"page_table\[1, 0\] is -1"),
    "page-past-the-pool": ("table", (1, 6), 38, r"page_table\[1, 6\] is 38; .* 38 pages"),
}


@pytest.mark.parametrize("queries", [1, 64])
@pytest.mark.parametrize(
    ("mistake", "page_size"), [*((each, 16) for each in _MISTAKES), ("full", None)]
)
def test_a_bad_value_touches_no_other_sequence(
    family, draw, monkeypatch, mistake, page_size, queries
):
    q, k, v = draw.qkv(queries, 192, batch=(3,))
    caches, right = (Caches(k, v, [120, 100, 5], page_size) for _ in range(2))
    new = caches.next_tokens(queries)
    name, index, value, message = _MISTAKES[mistake]
    untouched = caches.holding(caches.lengths)
    getattr(caches, name)[index] = value

    if family.gpu:
        monkeypatch.setenv("ATTENTILE_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        caches.attend(q, **new)
    assert all(map(same, (caches.k, caches.v), untouched))
    if not family.gpu:
        return

    monkeypatch.delenv("ATTENTILE_CHECK")
    with poisoned_allocations():
        out, lse = caches.attend(q, **new, return_lse=True)
    assert out[1].isnan().all()
    assert lse[1].isnan().all()
    torch.testing.assert_close(out[::2], right.attend(q, **new)[::2], atol=0.01, rtol=0.01)
    if name == "lengths":
        expected = right.holding(right.lengths + draw.int32([queries, 0, queries]))
    else:
        expected = [right.k, right.v]
        for each, before in zip(expected, untouched, strict=True):
            each[right.table[index]] = before[right.table[index]]
    assert all(map(same, (caches.k, caches.v), expected))


def test_errors(draw):
    q, k, v = draw.qkv(1, 32)
    lengths, new = draw.int32([3, 4]), k[:, :, :1].clone()
    given = {"q": q, "k_cache": k, "v_cache": v, "cache_lengths": lengths}
    before = k.clone()
    for changes, kind, words in [
        ({"dropout_p": 0.1}, ValueError, "dropout_p is 0.1"),
        ({"return_weights": True}, ValueError, "return_weights is given"),
        ({"rotary_cos": q}, TypeError, "no option rotary_cos"),
        ({"window": 3}, TypeError, "window is 3"),
        ({"cache_lengths": 3}, TypeError, "cache_lengths is of type int"),
        ({"cache_lengths": lengths.float()}, TypeError, "cache_lengths has type float32"),
        ({"cache_lengths": draw.int32([1, 2, 3])}, ValueError, r"cache_lengths has shape \[3\]"),
        ({"q": q[0]}, ValueError, r"q has shape \[4, 1, 64\]; expected 4 axes"),
        ({"q": q[:, :3]}, ValueError, "q has 3 heads and k_cache has 2"),
        ({"v_cache": v[:, :, :5]}, ValueError, "k_cache has 32 tokens and v_cache has 5"),
        ({"k": new}, ValueError, "k is given and v is not"),
        ({"k": new, "v": new[:, :1]}, ValueError, "v_cache has 2 heads and v has 1"),
        ({"k": new, "v": new.double()}, TypeError, "v has type float64"),
        ({"k": k[:, :, :1], "v": new}, ValueError, "k_cache .* overlaps k "),
        ({"k": new, "v": -new, "v_cache": k}, ValueError, "k_cache .* overlaps v_cache"),
        ({"k": new, "v": new, "k_cache": k[:1], "v_cache": v[:1]}, ValueError, "q has 2 sequences"),
        ({"page_table": lengths}, ValueError, r"page_table has shape \[2\]; expected 2 axes"),
        ({"page_table": draw.int32([[0]] * 3)}, ValueError, "2 sequences and page_table has 3"),
        ({"mask": draw.flags(5)}, ValueError, r"mask has shape \[5\].*\[2, 4, 1, 32\]"),
        ({"sinks": q.new_empty(4, device="meta")}, ValueError, "sinks is on meta"),
    ]:
        with pytest.raises(kind, match=f"attention_with_cache: .*{words}"):
            attentile.attention_with_cache(**given | changes)
    assert torch.equal(k, before)


def test_explain_appends_nothing(family, draw):
    q, k, v = draw.qkv(1, 64)
    caches = Caches(k, v, [9, 20], 16)
    new = caches.next_tokens(1)
    Caches(k, v, [9, 20], 16).attend(q, **new)
    text = attentile.explain(caches.attend, q, **new)
    assert "decode" in text
    assert "cache: 10 pages of 16, capacity 64, appending 1" in text
    assert same(caches.k, caches.holding(caches.lengths)[0])


@pytest.mark.parametrize("in_pytorch", [False, True])
@pytest.mark.parametrize(
    ("lengths", "table", "words"),
    [
        ([3, 3], [[2, 0], [2, 1]], "sequences 0 and 1 both append to slot 3 of page 2"),
        ([7, 1], [[0, 3], [3, 1]], "sequences 0 and 1 both append to slot 1 of page 3"),
        ([6, 0], [[1, 1], [2, 3]], None),
        ([0, 3], [[1, 0], [1, 2]], None),
    ],
)
def test_two_appends_to_one_slot(draw, monkeypatch, lengths, table, words, in_pytorch):
    monkeypatch.setenv("ATTENTILE_CHECK", "1")
    if in_pytorch:
        use_pytorchs_operators(monkeypatch)
    q, k, v = draw.qkv(3, 3)
    pools = draw.normal(2, 4, 2, 8, 64)
    before = pools.clone()
    step = functools.partial(attentile.attention_with_cache, q, *pools, draw.int32(lengths))
    if words is None:
        step(k=k, v=v, page_table=draw.int32(table))
        assert (pools != before).any(-1).sum() == 2 * k[..., 0].numel()
        return
    with pytest.raises(ValueError, match=f"page_table makes {words}"):
        step(k=k, v=v, page_table=draw.int32(table))
    assert torch.equal(pools, before)


@pytest.mark.parametrize("compiled", [False, True])
def test_it_runs_on_a_query_that_needs_a_gradient_until_the_backward_pass(draw, compiled):
    torch.compiler.reset()
    attend = attentile.attention_with_cache
    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    q, k, v = draw.qkv(1, 32)
    caches = Caches(k, v, [9, 20])
    step = functools.partial(caches.attend, **caches.next_tokens(1), return_lse=True)
    expected = step(q)
    for index in range(2):
        result = step(q.requires_grad_(), attend)[index]
        assert torch.equal(result, expected[index])
        with pytest.raises(NotImplementedError, match="attention_with_cache: there is no backward"):
            result.mul_(2).sum().backward()
    with torch.no_grad():
        assert not step(q)[0].requires_grad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        step(forward_ad.make_dual(q, q))


def test_autograd_sees_the_append(draw):
    q, k, v = draw.qkv(1, 32)
    caches = Caches(k, v, [9, 20])
    for queries in (q, q, q.clone().requires_grad_()):
        version = caches.v._version
        caches.attend(queries, **caches.next_tokens(1))
        assert caches.v._version > version
    with torch.inference_mode():
        inside = Caches(k, v, [9, 20])
        assert all(inside.attend(q, **inside.next_tokens(1)).any() for _ in range(2))


def test_under_autocast_the_cache_sets_the_type(family, draw):
    q, k, v = draw.qkv(1, 32, dtype=torch.bfloat16)
    caches = Caches(k, v, [9, 20])
    new = caches.next_tokens(1)
    with torch.autocast(family.device, torch.bfloat16):
        out = caches.attend(q.float(), **{name: each.float() for name, each in new.items()})
    assert torch.equal(out, caches.attend(q, **new))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile(family, draw, backend):
    torch.compiler.reset()
    compiled = torch.compile(attentile.attention_with_cache, fullgraph=True, backend=backend)
    q, k, v = draw.qkv(2, 64)
    check_cache(family, q, Caches(k, v, [9, 20], 16), 2, function=compiled, return_lse=True)
    if backend == "aot_eager":
        check_cache(family, q, Caches(k, v, [9, 20]), function=compiled, window=(5, 0))


@pytest.mark.parametrize("page_size", [None, 8])
@pytest.mark.card
def test_pytorchs_own_operators_agree(family, draw, monkeypatch, page_size):
    use_pytorchs_operators(monkeypatch)
    q, k, v = draw.qkv(3, 64)
    everything = options.example("everything", draw, q, k)
    everything |= {"dropout_p": 0.0, "return_weights": False}
    for chosen in (everything, {"window": (9, None)}):
        check_cache(family, q, Caches(k, v, [50, 0], page_size), 3, **chosen)
    with pytest.raises(ValueError, match=r"cache_lengths\[0\] is 65"):
        Caches(k, v, [65, 0], page_size).attend(q)
    if page_size:
        caches = Caches(k, v, [50, 0], page_size)
        with pytest.raises(ValueError, match=r"page_table\[0, 0\] is -"):
            caches.attend(q, page_table=~caches.table)


@pytest.mark.card
@pytest.mark.per_device("cuda")
@pytest.mark.parametrize("capacity", [4096, 8192])
def test_one_graph_serves_every_step(family, draw, capacity):
    q, k, v = draw.qkv(1, capacity, heads=(8, 2))
    caches = Caches(k, v, [1, 2], 16)
    new = caches.next_tokens(1)
    step = functools.partial(caches.attend, q, **new)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()

    def replay(*_, k, v, **__):
        new["k"].copy_(k)
        new["v"].copy_(v)
        graph.replay()
        return out

    for lengths in ([4000, 17], [0, 2048]):
        caches.lengths.copy_(draw.int32(lengths))
        for cache, contents in zip(
            (caches.k, caches.v), caches.holding(caches.lengths), strict=True
        ):
            cache.copy_(contents)
        check_cache(family, q, caches, 1, function=replay, allocates=False)


@pytest.mark.large
def test_pages_past_32_bit_offsets(family, draw):
    q, k, v = draw.qkv(1, 16, batch=(1,), dtype=torch.bfloat16)
    pages = (1 << 32) // k.numel() + 2
    pool = q.new_empty(pages, *k.shape[1:])  # all but two pages are never touched
    table, lengths = draw.int32([[pages - 2]]), draw.int32([16])
    pool[-2], pool[-1] = k[0], v[0]
    out = attentile.attention_with_cache(q, pool[:-1], pool[1:], lengths, page_table=table)
    assert torch.equal(out, attentile.attention_with_cache(q, k, v, lengths))
