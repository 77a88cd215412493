"""attentile.distributed against float64 formulas on the whole sequence.

Functions whose names start with an underscore run on every rank.
"""

import functools
import inspect
import math
import os
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import attentile
from attentile import distributed
from attentile._bench.memory import peak_bytes
from attentile.distributed import _ring, ring_attention, shard, ulysses_attention
from attentile.distributed._ranks import Ranks
from support import linear
from support.accuracy import assert_accurate
from support.families import HALF_TYPES, each_type
from support.oracle import formula
from support.ranks import World

pytestmark = pytest.mark.slow

TOKENS = 168
METHODS = {
    "ring": (ring_attention, "contiguous"),
    "zigzag": (functools.partial(ring_attention, order="zigzag"), "zigzag"),
    "ulysses": (ulysses_attention, "contiguous"),
}
FUNCTIONS = [ring_attention, ulysses_attention, distributed.linear_attention]
each_method = pytest.mark.parametrize("method", METHODS)
each_function = pytest.mark.parametrize("function", FUNCTIONS)
on_four = pytest.mark.parametrize("world", ["4-gloo"], indirect=True)
NCCL = pytest.param(
    "2-nccl",
    marks=[
        pytest.mark.gpu,
        pytest.mark.card,
        pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"),
    ],
)


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    kinds = {"2-gloo": (2, "cpu"), "4-gloo": (4, "cpu"), "2-nccl": (2, "cuda")}
    worlds = {name: World(*kind, tmp_path_factory) for name, kind in kinds.items()}
    yield worlds
    for each in worlds.values():
        each.stop()


@pytest.fixture
def world(request, worlds):
    return worlds[request.param]


def pytest_generate_tests(metafunc):
    chosen = any("world" in mark.args for mark in metafunc.definition.iter_markers("parametrize"))
    if "world" in metafunc.fixturenames and not chosen:
        metafunc.parametrize("world", ["2-gloo", "4-gloo", NCCL], indirect=True)


def _qkv(heads=(8, 2, 2), tokens=(TOKENS, TOKENS), batches=(2, 2), dtype=torch.float32):
    q = torch.randn(batches[0], tokens[0], heads[0], 24).transpose(1, 2)
    k = torch.randn(batches[1], heads[1], tokens[1], 24)
    v = torch.randn(batches[1], heads[2], tokens[1], 17)
    return {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype)}


def _compare(function, oracle, tensors, *, order="contiguous", group=None, wanted=None):
    """Both take the tensors by name. The first result is shared out, and any others are whole."""
    token_axes = {"q": -2, "k": -2, "v": -2, "key_ranges": -2, "log_decay": -1}

    def own(name, tensor):
        if name not in token_axes or tensor.shape[token_axes[name]] == 1:
            return tensor
        return shard(tensor, dim=token_axes[name], order=order, group=group)

    floating = [name for name, each in tensors.items() if each.is_floating_point()]
    wanted = wanted or floating
    whole = tensors | {name: tensors[name].double() for name in floating}
    local = {name: own(name, each) for name, each in tensors.items()}
    for given in (whole, local):
        given |= {name: given[name].detach().requires_grad_() for name in wanted}
    results, expected = function(**local), oracle(**whole)
    weights = [torch.randn(each.shape).to(tensors["q"].dtype) for each in expected]
    own_weights = [
        own("q", weights[0]),
        *(each / dist.get_world_size(group) for each in weights[1:]),
    ]
    grad = functools.partial(torch.autograd.grad, materialize_grads=True)
    gradients = grad(results, [local[name] for name in wanted], own_weights)
    truths = grad(expected, [whole[name] for name in wanted], weights)

    def gathered(tensor):
        """The error is that of the whole tensor, as on one device."""
        parts = [
            torch.empty(tensor.shape, dtype=tensor.dtype) for _ in range(dist.get_world_size(group))
        ]
        dist.all_gather(parts, tensor.detach().contiguous(), group)
        return torch.stack(parts)

    dtype = tensors["q"].dtype
    assert results[0].dtype == dtype
    assert_accurate("out", gathered(results[0]), gathered(own("q", expected[0])), dtype)
    for result, truth in zip(results[1:], expected[1:], strict=True):
        assert_accurate("state", result, truth, dtype)
    for name, gradient, truth in zip(wanted, gradients, truths, strict=True):
        found = gathered(gradient)
        if name in token_axes and tensors[name].shape[token_axes[name]] != 1:
            truth = gathered(own(name, truth))
        else:
            found = found.double().sum(0)
        assert_accurate(name, found, truth, dtype, gradient=True)


def _documents():
    """Three packed documents, and then padding whose queries see nothing."""
    starts = torch.tensor([0, 30, 101, 150, 150])
    document = torch.bucketize(torch.arange(TOKENS), starts[1:4], right=True)
    return torch.stack([starts[document], starts[document + 1]], dim=-1).int()


SOFTMAX_CASES = {
    "plain": lambda: _qkv(),
    "causal": lambda: _qkv() | {"causal": True},
    "one key head": lambda: _qkv(heads=(4, 1, 1)) | {"causal": True, "scale": -0.3},
    "odd groups": lambda: _qkv(heads=(12, 3, 6)) | {"causal": True},
    "window": lambda: _qkv() | {"window": (21, 42)},
    "narrow window": lambda: _qkv() | {"window": (1, None), "causal": True},
    "fewer queries": lambda: _qkv(tokens=(40, TOKENS)) | {"causal": True},
    "fewer keys": lambda: _qkv(tokens=(TOKENS, 40)) | {"causal": True},
    "no keys": lambda: _qkv(tokens=(16, 0)),
    "no queries": lambda: _qkv(tokens=(0, 16)),
    "shared keys": lambda: _qkv(batches=(3, 1)),
    "shared queries": lambda: _qkv(batches=(1, 3)),
    "documents": lambda: _qkv() | {"key_ranges": _documents(), "causal": True},
    "padding": lambda: _qkv() | {"key_ranges": torch.tensor([[[[0, 50]]], [[[99, 168]]]]).int()},
    "alibi": lambda: _qkv() | {"alibi_slopes": torch.rand(2, 8) / 20},
    "sinks": lambda: _qkv() | {"sinks": torch.randn(8) + 2, "causal": True, "softcap": 3.0},
}


def _check_softmax(method, arguments, **settings):
    function, order = METHODS[method]
    tensors = {name: each for name, each in arguments.items() if isinstance(each, torch.Tensor)}
    options = {name: each for name, each in arguments.items() if name not in tensors}
    _compare(
        lambda **own: [function(**own, **options, group=settings.get("group"))],
        lambda **whole: [formula(**whole, **options)["out"]],
        tensors,
        order=order,
        **settings,
    )


def _softmax_case(method, case):
    _check_softmax(method, SOFTMAX_CASES[case]())


@each_method
@pytest.mark.parametrize("case", SOFTMAX_CASES)
def test_softmax_options(world, method, case):
    world.run(_softmax_case, method, case)


def _causal(method, dtype=torch.float32, wanted=None, group=None):
    _check_softmax(method, _qkv(dtype=dtype) | {"causal": True}, wanted=wanted, group=group)


@on_four
@each_method
@each_type((*HALF_TYPES, torch.float64))
def test_softmax_types(world, method, dtype):
    world.run(_causal, method, dtype)


@each_method
@pytest.mark.parametrize("wanted", "qkv")
def test_one_gradient_alone(world, method, wanted):
    world.run(_causal, method, torch.float32, [wanted])


def _random_softmax(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    ranks = dist.get_world_size()
    tokens = [2 * ranks * choose.randint(4, 24) for _ in "qk"]
    heads = (12, choose.choice([1, 2, 3, 4, 12]), choose.choice([1, 6, 12]))
    arguments = _qkv(heads, tokens, dtype=choose.choice([torch.float32, *HALF_TYPES]))
    starts = torch.randint(tokens[1] // 2, (2, 1, tokens[0], 1), dtype=torch.int32)
    options = {
        "causal": True,
        "window": (choose.randint(8, 100), choose.choice([None, 0, 30])),
        "key_ranges": torch.cat([starts, starts + tokens[1] // 2], dim=-1),
        "alibi_slopes": torch.rand(12) / 50,
        "softcap": 5.0,
    }
    arguments |= {name: each for name, each in options.items() if choose.random() < 0.4}
    _check_softmax(choose.choice(list(METHODS)), arguments)


@on_four
@pytest.mark.parametrize("seed", range(int(os.environ.get("ATTENTILE_TEST_SEEDS", "8"))))
def test_random_call(world, seed):
    world.run(_random_softmax, seed)


def _decay():
    log_decay = -torch.rand(2, 2, TOKENS) / 30
    log_decay[0, :, 100] = log_decay[1, 0, TOKENS // 2] = -math.inf
    return log_decay


LINEAR_CASES = {
    "plain": dict,
    "causal": lambda: {"causal": True, "scale": 0.5},
    "normalised": lambda: {"feature_map": "elu+1", "normalize": True},
    "causal normalised": lambda: {"causal": True, "feature_map": "elu+1", "normalize": True},
    "decay": lambda: {"causal": True, "log_decay": _decay()},
    "constant decay": lambda: {"causal": True, "log_decay": torch.tensor([[-0.01], [-0.05]])},
    "lengths": lambda: {"key_lengths": torch.tensor([50, 168]), "feature_map": "relu"},
    "all": lambda: {
        "causal": True,
        "log_decay": _decay(),
        "key_lengths": torch.tensor([130, 50]),
        "kv": torch.randn(2, 2, 24, 17),
        "k_sum": torch.rand(2, 2, 24),
    },
}


def _linear_case(case, dtype=torch.float32, results=3, group=None):
    arguments = _qkv(dtype=dtype) | LINEAR_CASES[case]()
    if dtype == torch.float64:
        arguments["log_decay"] = arguments["log_decay"].double()
    tensors = {name: each for name, each in arguments.items() if isinstance(each, torch.Tensor)}
    options = {name: each for name, each in arguments.items() if name not in tensors}

    def call(function, kv=None, k_sum=None, **given):
        return function(**given, **options, initial_state=None if kv is None else (kv, k_sum))

    def ours(**given):
        out, state = call(distributed.linear_attention, **given, return_state=True, group=group)
        return (out, *state)[:results]

    _compare(ours, lambda **given: call(linear.oracle, **given)[:results], tensors, group=group)


@pytest.mark.parametrize("results", [1, 3], ids=["out", "out and state"])
@pytest.mark.parametrize("case", LINEAR_CASES)
def test_linear_options(world, case, results):
    world.run(_linear_case, case, torch.float32, results)


@on_four
@each_type((*HALF_TYPES, torch.float64))
def test_linear_types(world, dtype):
    world.run(_linear_case, "decay", dtype)


def _spoiled_document(name):
    """The middle document spans the ranks, and begins and ends inside one."""
    tensors = _qkv() | {
        "log_decay": -torch.rand(2, 2, TOKENS) / 50,
        "grad": torch.randn(2, 8, TOKENS, 17),
    }
    tensors["log_decay"][..., [30, 140]] = -torch.inf
    outside = (torch.arange(TOKENS) < 30) | (torch.arange(TOKENS) >= 140)

    def both_passes():
        *inputs, grad = (shard(each, dim=2).requires_grad_() for each in tensors.values())
        out = distributed.linear_attention(*inputs[:3], causal=True, log_decay=inputs[3])
        return out, *torch.autograd.grad(out, inputs, grad)

    clean = both_passes()
    tensors[name][:, :, 31:140] = torch.nan
    spoiled, own = both_passes(), shard(outside, dim=0)
    assert any(each.isnan().any() for each in spoiled)
    for found, expected in zip(spoiled, clean, strict=True):
        torch.testing.assert_close(found[:, :, own], expected[:, :, own])


@pytest.mark.parametrize("name", ["q", "k", "v", "log_decay", "grad"])
def test_linear_nan_stays_in_its_document(world, name):
    world.run(_spoiled_document, name)


def _in_subgroups():
    group, _ = dist.new_subgroups_by_enumeration([[0, 2, 3], [1]])
    for method in ("ring", "zigzag"):
        _causal(method, group=group)
    _check_softmax("ulysses", _qkv(heads=(6, 2, 2)), group=group)
    _linear_case("decay", group=group)


@on_four
def test_groups_of_three_and_of_one(world):
    world.run(_in_subgroups)


def _wrapped(function):
    inputs = [each.requires_grad_() for each in _qkv(tokens=(20, 20)).values()]
    attend = functools.partial(function, causal=True)

    def both_passes(call, *given):
        out = call(*given)
        return out, *torch.autograd.grad(out.sum(), given)

    expected = both_passes(attend, *inputs)
    assert expected[0].transpose(1, 2).is_contiguous()  # as q is
    saving = functools.partial(checkpoint, attend, use_reentrant=False)
    unchecked = functools.partial(attend, compare_ranks=False)
    for call in (saving, unchecked, torch.compile(attend, backend="eager")):
        torch.testing.assert_close(both_passes(call, *inputs), expected)
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        out = attend(*inputs)
    assert torch.equal(out, attend(*(each.bfloat16() for each in inputs)))
    assert "kernel:" in attentile.explain(attend, *inputs)
    with pytest.raises(NotImplementedError, match="attention: forward-mode"):
        torch.func.jvp(attend, tuple(inputs), tuple(inputs))
    if function is not ulysses_attention:
        with pytest.raises(NotImplementedError, match="second derivatives"):
            torch.autograd.grad(attend(*inputs).sum(), inputs, create_graph=True)


@each_function
def test_checkpointing_compiling_autocast_and_explain(world, function):
    world.run(_wrapped, function)


def _penalised():
    def of_gradients(function, **tensors):
        loss = function(**tensors, causal=True).square().sum()
        gradients = torch.autograd.grad(loss, list(tensors.values()), create_graph=True)
        return [gradients[0] + gradients[1].sum((1, 3), keepdim=True)]

    _compare(
        functools.partial(of_gradients, ulysses_attention),
        functools.partial(of_gradients, lambda **given: formula(**given)["out"]),
        _qkv(tokens=(24, 24)),
    )


def test_second_derivatives_of_ulysses(world):
    world.run(_penalised)


def _disagree(function, mistake):
    arguments = _qkv(tokens=(8, 8))
    if dist.get_rank() == 1:
        function = FUNCTIONS[FUNCTIONS.index(function) - (mistake == "function")]
        arguments |= {
            "length": _qkv(tokens=(10, 10)),
            "type": _qkv(tokens=(8, 8), dtype=torch.bfloat16),
            "option": {"causal": True},
            "gradient": {"k": arguments["k"].clone().requires_grad_()},
            "invalid": {"v": arguments["v"][..., 1:, :]},
            "no tensor": {"q": None},
        }.get(mistake, {})
    with pytest.raises((ValueError, TypeError)) as caught:
        function(**arguments)
    ring_attention(**_qkv(tokens=(8, 8)))  # the ranks are still in step
    return str(caught.value)


@each_function
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (
            "length",
            ["on rank 0 q is float32 [2, 8, 8, 24]", "on rank 1 q is float32 [2, 8, 10, 24]"],
        ),
        ("type", ["on rank 1 q is bfloat16"]),
        ("option", ["on rank 0 causal is False, and on rank 1 causal is True"]),
        ("gradient", ["on rank 1 k is", "needs a gradient"]),
        ("function", ["on rank 1 the call is"]),
        ("invalid", ["k has 8 tokens and v has 7"]),
        ("no tensor", ["q is of type NoneType"]),
    ],
)
def test_ranks_that_disagree_all_get_an_error(world, function, mistake, words):
    for message in world.run(_disagree, function, mistake):
        assert all(each in message for each in words), message


def _refusals():
    odd = _qkv(heads=(3, 1, 1), tokens=(7, 7))
    with pytest.raises(ValueError, match=r"q has 3 heads; expected a multiple of the \d ranks"):
        ulysses_attention(**odd)
    with pytest.raises(ValueError, match="q has 7 tokens; zigzag order needs an even number"):
        ring_attention(**odd, order="zigzag")
    with pytest.raises(ValueError, match="order is 'striped'"):
        ring_attention(**odd, order="striped")
    with pytest.raises(ValueError, match="there are 7 tokens; expected a multiple of"):
        shard(odd["q"])
    for function in FUNCTIONS:
        with pytest.raises(ValueError, match=r"q has shape \[7, 24\]"):
            function(*(each[0, 0] for each in odd.values()))


def test_refusals(world):
    world.run(_refusals)


@each_function
def test_without_a_process_group(function):
    with pytest.raises(ValueError, match="init_process_group"):
        function(**_qkv())


def _freed(function):
    arguments = _qkv(tokens=(8, 8))
    out = function(**{name: each.requires_grad_() for name, each in arguments.items()})
    arguments["k"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"k spans .* bytes and its storage holds 0"):
        function(**arguments)
    if function is ring_attention:
        with pytest.raises(ValueError, match="backward: k spans"):
            out.sum().backward()


@each_function
@pytest.mark.parametrize("world", ["2-gloo"], indirect=True)
def test_freed_storage_is_refused(world, function):
    world.run(_freed, function)


@each_function
def test_a_group_without_a_cpu_back_end_compares_calls_on_the_device_of_q(function):
    def gather(_, message):
        raise LookupError(message.device)

    with (
        mock.patch.object(Ranks, "of", return_value=Ranks(None, 0, 2)),
        mock.patch.object(Ranks, "gather", gather),
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        pytest.raises(LookupError, match="meta"),
    ):
        function(**{name: each.to("meta") for name, each in _qkv(tokens=(8, 8)).items()})


def _positions(order):
    return shard(torch.arange(16), dim=0, order=order).tolist()


@on_four
def test_orders(world):
    assert world.run(_positions, "contiguous")[1] == [4, 5, 6, 7]
    zigzag = [[0, 1, 14, 15], [2, 3, 12, 13], [4, 5, 10, 11], [6, 7, 8, 9]]
    assert world.run(_positions, "zigzag") == zigzag


def _ring_events(order):
    """s: a transfer starts. b: a block is computed. w: a transfer is waited for."""
    events = []

    def noting(letter, owner, name):
        original = getattr(owner, name)
        return mock.patch.object(
            owner, name, lambda *each: events.append(letter) or original(*each)
        )

    inputs = [shard(each, order=order) for each in _qkv().values()]
    with (
        noting("s", dist, "batch_isend_irecv"),
        noting("b", _ring, "_Block"),
        noting("w", _ring._Transfer, "wait"),
    ):
        ring_attention(*inputs, causal=True, order=order)
    return "".join(events)


@on_four
def test_zigzag_balances_every_step_and_transfers_overlap_the_work(world):
    assert world.run(_ring_events, "zigzag") == ["sbbbwsbbwsbbwbb"] * 4
    assert [each.count("b") for each in world.run(_ring_events, "contiguous")] == [1, 2, 3, 4]


def _peak(function):
    tokens = 8192 // dist.get_world_size()
    inputs = [torch.randn(1, 4, tokens, 64, requires_grad=True) for _ in "qkv"]
    options = {} if function is distributed.linear_attention else {"window": (8, 0)}

    def step():
        return torch.autograd.grad(function(*inputs, causal=True, **options).sum(), inputs)

    # The first step loads code, and gloo's threads are sometimes late to let a buffer go.
    return min(peak_bytes(step, inputs[0].device) for _ in range(5))


@each_function
def test_memory_falls_in_proportion_to_the_ranks(worlds, function):
    two, four = worlds["2-gloo"], worlds["4-gloo"]
    for world in (two, four):
        world.stop()  # the holes that other tests have left in the heap would blur the count
    of_two, of_four = (max(world.run(_peak, function)) for world in (two, four))
    # A little over a half: a ring of two never has keys and their gradients under way together.
    assert 0.3 < of_four / of_two < 0.7


def test_signatures():
    softmax = (
        "scale=None, causal=False, window=None, key_ranges=None, alibi_slopes=None, softcap=None, "
        "sinks=None, deterministic=None, compare_ranks=True)"
    )
    expected = {
        "shard": "(tensor, *, dim=-2, order='contiguous', group=None)",
        "ring_attention": f"(q, k, v, *, group=None, order='contiguous', {softmax}",
        "ulysses_attention": f"(q, k, v, *, group=None, {softmax}",
        "linear_attention": "(q, k, v, *, group=None, causal=False, feature_map=None, "
        "normalize=False, eps=1e-06, scale=1.0, log_decay=None, key_lengths=None, "
        "initial_state=None, return_state=False, compare_ranks=True)",
    }
    assert set(expected) == set(distributed.__all__)
    for name, signature in expected.items():
        parameters = inspect.signature(getattr(distributed, name)).parameters.values()
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        assert str(bare) == signature
