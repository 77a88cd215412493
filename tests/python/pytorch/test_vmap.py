"""`vmap` gives what a loop gives, in one call of each kernel."""

import functools

import pytest
import torch
from torch import func

import attentile
from attentile import sparse
from support.accuracy import assert_accurate
from support.operations import OPERATIONS, WITH_FLOATING_RESULTS, WITHOUT_BACKWARD, arguments_of
from support.watchers import Recorder

pytestmark = [
    pytest.mark.per_device,
    pytest.mark.filterwarnings("error:There is a performance drop"),
]

ITEMS = 3
_WRITTEN = {"k_cache", "v_cache", "states"}
# torch.func takes none of PyTorch's sparse tensors.
MAPPABLE = [each for each in OPERATIONS if each != "csr-through-torch"]


def _stacked(operation, draw):
    items = [arguments_of(operation, draw) for _ in range(ITEMS)]
    return {name: torch.stack([each[name] for each in items]) for name in items[0]}


def _assert_close(actual, expected, dtype=None):
    """Both are rounded, and may have been summed in another order."""
    if isinstance(actual, dict):
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(actual, (tuple, list)):
        for pair in zip(actual, expected, strict=True):
            _assert_close(*pair, dtype)
    elif actual.is_floating_point():
        assert_accurate("mapped", actual, expected, dtype, gradient=True)
    else:
        assert torch.equal(actual, expected)


def _stack(results):
    if isinstance(results[0], dict):
        return {name: _stack([each[name] for each in results]) for name in results[0]}
    if isinstance(results[0], tuple):
        return tuple(_stack(each) for each in zip(*results, strict=True))
    return torch.stack(list(results))


def _check(function, mapped, shared=None, *, loops=False, dtype=None):
    """The mapped tensors have their items along the first axis. Each is compared afterwards too."""
    size = len(next(iter(mapped.values())))
    copies = {name: x.clone() for name, x in mapped.items()}
    call = functools.partial(function, **shared or {})
    with Recorder() as one_by_one:
        expected = _stack([call(**{name: x[i] for name, x in copies.items()}) for i in range(size)])
    with Recorder() as at_once:
        actual = func.vmap(lambda tensors: call(**tensors))(mapped)
    _assert_close(actual, expected, dtype)
    _assert_close(mapped, copies, dtype)
    assert loops or len(at_once.calls) <= max(len(one_by_one.calls) // size, 1)


@pytest.mark.parametrize("operation", MAPPABLE)
def test_each_tensor_may_be_mapped_alone_or_with_all(draw, operation):
    function, tensors = OPERATIONS[operation][0], _stacked(operation, draw)
    for names in [*([each] for each in tensors), list(tensors)]:
        names = {*names, *_WRITTEN}
        mapped = {name: x.clone() for name, x in tensors.items() if name in names}
        shared = {name: x[0] for name, x in tensors.items() if name not in names}
        loops = operation in WITHOUT_BACKWARD and "sinks" in names
        _check(function, mapped, shared, loops=loops, dtype=draw.dtype)


@pytest.mark.parametrize(
    "operation",
    [each for each in MAPPABLE if each in WITH_FLOATING_RESULTS and each not in WITHOUT_BACKWARD],
)
def test_gradients_for_each_sample(draw, operation):
    function, tensors = OPERATIONS[operation][0], _stacked(operation, draw)
    shared = {name: x[0] for name, x in tensors.items()}
    given = draw.like(function(**shared))
    given = torch.stack([given, -given, given.flip(-1)])

    def by_transform(given, **tensors):
        return func.grad(lambda x: (function(**x) * given).sum())(tensors)

    leaves = {name: x.detach().requires_grad_() for name, x in shared.items()}
    out = function(**leaves)

    def by_autograd(given):
        return torch.autograd.grad(out, list(leaves.values()), given, retain_graph=True)

    _assert_close(
        by_transform(given[0], **shared), dict(enumerate(by_autograd(given[0]))), draw.dtype
    )
    _check(by_autograd, {"given": given}, dtype=draw.dtype)
    _check(by_transform, {"given": given}, shared, dtype=draw.dtype)
    first = next(iter(tensors))
    shared.pop(first)
    _check(by_transform, {first: tensors[first], "given": given}, shared, dtype=draw.dtype)


@pytest.mark.parametrize("operation", WITHOUT_BACKWARD)
def test_a_missing_derivative_is_named(draw, operation):
    function, tensors = OPERATIONS[operation][0], arguments_of(operation, draw)
    q = tensors.pop("q")
    with pytest.raises(NotImplementedError, match=r"_with_\w+: there is no backward pass"):
        func.grad(lambda x: function(q=x, **tensors).sum())(q)
    with pytest.raises(NotImplementedError, match=r"_with_\w+: forward-mode"):
        func.jvp(lambda x: function(q=x, **tensors), (q,), (q,))
    out = func.vmap(lambda x, rest: function(q=x, **rest))(
        q[None].requires_grad_(), {name: x[None] for name, x in tensors.items()}
    )
    with pytest.raises(NotImplementedError, match=r"_with_\w+: there is no backward pass"):
        out.sum().backward()


def _with_gradients(function, names):
    """Also gives the gradients of a loss that uses every result."""

    def run(**tensors):
        def loss(varied):
            results = function(**tensors | varied)
            results = results if isinstance(results, tuple) else (results,)
            return sum(each.float().sin().sum() for each in results), results

        gradients, results = func.grad(loss, has_aux=True)({name: tensors[name] for name in names})
        return *results, *gradients.values()

    return run


@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("leading", [(), (4,), (2, 4), (1, 2, 1, 1, 2, 4)], ids=str)
def test_ranks_and_options_of_attention(draw, leading, sinks):
    shared = {name: draw.normal(*leading[-1:], 7, 16) for name in "kv"}
    if sinks and leading:
        shared["sinks"] = draw.normal(leading[-1])
    mapped = {
        "q": draw.normal(ITEMS, *leading, 5, 16),
        "bias": draw.normal(ITEMS, 5, 7),
        "mask": draw.flags(ITEMS, 7) | (torch.arange(7, device=draw.device) == 0),
        "key_ranges": draw.int32([[0, 7], [0, 3], [0, 5]]),
    }
    attend = functools.partial(attentile.attention, return_lse=True, return_weights=True)
    trained = _with_gradients(attend, ["q", "bias", *shared])
    _check(trained, mapped, shared, loops=len(leading) == 6 and not sinks, dtype=draw.dtype)
    offsets = {"query_offset": draw.int32([0, 2, 1]), "q": mapped["q"]}
    _check(functools.partial(attend, causal=True), offsets, shared, loops=len(leading) == 6)


def test_any_axis_nesting_and_no_items(draw):
    q, k, v = draw.qkv(5, 7, batch=(2, 3), features=16)
    expected = attentile.attention(q, k, v)
    inner = func.vmap(attentile.attention, in_dims=(3, 0, 1), out_dims=1)
    nested = func.vmap(inner)(q.movedim(1, 4), k, v.movedim(1, 2))
    _assert_close(nested.movedim(2, 1), expected)
    for options in ({}, {"dropout_p": 0.5}):
        none = func.vmap(functools.partial(attentile.attention, **options), randomness="same")
        assert none(q[:0], k[:0], v[:0]).shape == q[:0].shape


def test_a_bad_call_stays_bad(draw):
    q, k, v = draw.qkv(5, 7, features=16)
    with pytest.raises(ValueError, match=r"q has shape \[16\]"):
        func.vmap(attentile.attention)(q[:, 0, 0], k, v)
    with pytest.raises(ValueError, match="k has 7 tokens and v has 6"):
        func.vmap(attentile.attention)(q, k, v[:, :, :6])


def _packed(q, k, v, **options):
    offsets = torch.tensor([0, 2, 7], dtype=torch.int32, device=q.device)
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return attentile.attention_varlen(q, k, v, offsets, offsets, **options).transpose(0, 1)


@pytest.mark.parametrize("randomness", ["same", "different"])
@pytest.mark.parametrize("kind", ["dense", "sinks", "packed"])
def test_dropout(draw, kind, randomness):
    """With the identity for v, the result is the weights, which v's gradient must have used."""
    q, k, _ = draw.qkv(7, 7, batch=(), heads=(2, 2), features=16)
    v, given = torch.eye(7).to(q).expand(2, 7, 7), draw.normal(2, 7, 7)
    attend = functools.partial(_packed if kind == "packed" else attentile.attention, dropout_p=0.5)
    learned = {"v": v, **({"sinks": draw.normal(2)} if kind == "sinks" else {})}

    def sample(q):
        out, pull = func.vjp(lambda x: attend(q, k, **x), learned)
        return out, func.vmap(pull)(torch.stack([given, -given]))[0]["v"]

    with Recorder() as recorder:
        weights, gradients = func.vmap(sample, randomness=randomness)(q.expand(ITEMS, -1, -1, -1))
    assert torch.equal(weights[0] == 0, weights[1] == 0) == (randomness == "same")
    assert len(recorder.calls) == 3 * (ITEMS if randomness == "same" else 1)
    _assert_close(gradients[:, 1], -(weights.double().mT @ given.double()))
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(sample)(q[None])


def test_packed_recurrences(draw):
    q, k, v = draw.qkv(9, 9, batch=(ITEMS,), heads=(2, 2), features=16)
    gate, state = draw.normal(2, 9).sigmoid(), draw.normal(2, 2, 16, 16, dtype=torch.float32)
    options = {"cu_seqlens": draw.int32([0, 4, 9]), "return_state": True}

    def linear(state, **tensors):
        initial = state, state[..., 0]
        out, final = attentile.linear_attention(
            **tensors, **options, causal=True, initial_state=initial
        )
        return out, *final

    delta = functools.partial(attentile.delta_rule, **options, l2_norm=True)
    for function, shared in (
        (linear, {"k": k[0], "log_decay": -gate[0], "state": state}),
        (delta, {"k": k[0], "beta": gate, "initial_state": state}),
    ):
        trained = _with_gradients(function, ["q", "v", *shared])
        _check(trained, {"q": q, "v": v}, shared, dtype=draw.dtype)


def test_items_with_offsets_of_their_own(draw):
    def attend(x, offsets):
        return attentile.attention_varlen(x, x, x, offsets, offsets, causal=True)

    mapped = {"x": draw.normal(2, 9, 2, 16), "offsets": draw.int32([[0, 4, 9], [0, 1, 8]])}
    _check(_with_gradients(attend, ["x"]), mapped, loops=True)


def test_a_shared_cache_is_not_copied(draw):
    q, (k, v) = draw.normal(ITEMS, 2, 4, 1, 16), draw.normal(2, 2, 2, 20, 16)
    shared = {"k_cache": k, "v_cache": v, "cache_lengths": draw.int32([20, 7])}
    step = functools.partial(attentile.attention_with_cache, return_lse=True)
    _check(step, {"q": q, "mask": draw.flags(ITEMS, 20, chance=0.9)}, shared)
    with Recorder() as recorder:
        func.vmap(functools.partial(step, **shared))(q)
    assert recorder.calls[0][1][1].data_ptr() == k.data_ptr()
    with pytest.raises(ValueError, match="vmap does not map k_cache"):
        func.vmap(lambda x: step(x, **shared, k=x[:, :2], v=x[:, :2]))(q)


@pytest.mark.parametrize("own_pools", [False, True])
def test_pages(draw, own_pools):
    mapped = dict(zip("qkv", draw.qkv(1, 1, batch=(ITEMS, 2), features=16), strict=True))
    mapped["cache_lengths"] = draw.integers(0, 8, ITEMS, 2)
    tables = draw.int32(range(12)).flip(0).view(ITEMS, 2, 2)
    pools = {name: draw.normal(ITEMS, 12, 2, 4, 16) for name in ("k_cache", "v_cache")}
    if own_pools:
        _check(attentile.attention_with_cache, mapped | pools, {"page_table": tables[0]})
        return
    pools = {name: x[0] for name, x in pools.items()}
    joined = {name: x.flatten(0, 1) for name, x in mapped.items()}
    joined |= {name: x.clone() for name, x in pools.items()}
    expected = attentile.attention_with_cache(**joined, page_table=tables.flatten(0, 1))
    step = functools.partial(attentile.attention_with_cache, **pools)
    out = func.vmap(lambda x: step(**x))(mapped | {"page_table": tables})
    assert torch.equal(out.flatten(0, 1), expected)
    assert torch.equal(pools["k_cache"], joined["k_cache"])


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (((5, 8), (8, 3)), {}),
        (((2, 8, 5), (2, 3, 8)), {"contracting_dims": (1, 2)}),
        (((8, 2, 5), (3, 8, 1)), {"contracting_dims": (0, 1), "batching_dims": ((1,), (-1,))}),
    ],
    ids=str,
)
def test_axes_of_a_batched_product(draw, shapes, options):
    product = _with_gradients(functools.partial(attentile.batched_matmul, **options), "xy")
    _check(product, {"y": draw.normal(ITEMS, *shapes[1])}, {"x": draw.normal(*shapes[0])})


def test_a_product_into_out(draw):
    def into(q, k, out):
        return attentile.attention_scores(q, k, causal=True, fill=None, out=out).clone()

    q, k, _ = draw.qkv(5, 7, batch=(ITEMS,), features=16)
    _check(into, {"q": q, "out": draw.normal(ITEMS, 4, 5, 7)}, {"k": k[0]})


def test_csr_matrices_with_patterns_and_unused_room_of_their_own(draw):
    def products(offsets, columns, values, x):
        matrix = sparse.BatchedCSR(offsets, columns, values, (2, 4))
        return sparse.bmm(matrix, x), matrix.to_dense()

    mapped = {
        "offsets": draw.int32([[0, 1, 2], [0, 3, 5], [0, 0, 1]]),
        "columns": draw.integers(0, 4, ITEMS, 5),
        "values": draw.normal(ITEMS, 5),
    }
    _check(_with_gradients(products, ["values", "x"]), mapped, {"x": draw.normal(2, 4, 8)})


def test_sparse_results_need_as_many_entries_in_each_item(draw):
    x = draw.normal(2, 2, 4, 4)
    through_csr = func.vmap(func.vmap(lambda x: sparse.BatchedCSR.from_dense(x).mT.to_dense()))
    assert torch.equal(through_csr(x), x.mT)
    x[1, 0, 0, 0] = 0
    with pytest.raises(NotImplementedError, match="have from 15 to 16 entries"):
        through_csr(x)


def test_lists_without_a_batch_axis_beside_mapped_sinks(draw):
    q, sinks = draw.normal(2, 4, 3, 8), draw.normal(2, 4)
    lists = torch.tensor([[[0, 2], [1, -1], [2, 1]]], dtype=torch.int32, device=draw.device)

    def attend(sinks):
        return attentile.sparse.attention(q, q, q, lists, sinks=sinks)

    torch.testing.assert_close(torch.func.vmap(attend)(sinks), torch.stack([*map(attend, sinks)]))
