"""DTensors that are sharded over batch or heads run where they lie."""

import functools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as imported_earlier

import attentile
from support.accuracy import assert_accurate
from support.operations import OPERATIONS, WITHOUT_BACKWARD, arguments_of
from support.ranks import World
from support.tensors import Source, leaves
from support.watchers import Recorder

pytestmark = pytest.mark.slow

WHOLE, BATCH, HEADS, TOKENS = Replicate(), Shard(0), Shard(1), Shard(2)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    made = World(4, "cpu", tmp_path_factory)
    yield made
    made.stop()


@functools.cache
def _mesh(*shape):
    return init_device_mesh("cpu", shape)


class _Messages(Recorder):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in operator.namespace:
            self.calls.append(str(operator))
        return operator(*args, **kwargs or {})


def _check(function, tensors, placements, *, talks=False, trains=True):
    """A tensor without placements stays a plain one. The first one's are the result's too."""
    first = next(iter(placements.values()))
    mesh = _mesh(*((2, 2) if len(first) == 2 else (4,)))
    spread = {
        name: distribute_tensor(x.clone(), mesh, placements[name], src_data_rank=None)
        if name in placements
        else x
        for name, x in tensors.items()
    }
    trained = [name for name in placements if trains and tensors[name].is_floating_point()]
    for group in (tensors, spread):
        group |= {name: group[name].detach().requires_grad_() for name in trained}
    expected = function(**tensors)
    with _Messages() as messages:
        out = function(**spread)
        inputs = [spread[name] for name in trained]
        found = torch.autograd.grad(out, inputs, out.detach()) if trains else ()
    assert bool(messages.calls) == talks, messages.calls
    assert talks or list(out.placements) == first
    assert_accurate("out", out.full_tensor(), expected)
    inputs = [tensors[name] for name in trained]
    true = torch.autograd.grad(expected, inputs, expected.detach()) if trains else ()
    for name, gradient, truth in zip(trained, found, true, strict=True):
        assert_accurate(name, gradient.full_tensor(), truth, gradient=True)
    for name in placements:  # some are written
        assert_accurate(name, spread[name].full_tensor(), tensors[name], torch.float32)


def _attention(placed, heads, talks):
    draw = Source("cpu", torch.float64)
    tensors = dict(zip("qkv", draw.qkv(8, 8, batch=(6,), heads=heads, features=8), strict=True))
    tensors |= {"bias": draw.normal(heads[0], 8, 8), "sinks": draw.normal(heads[0])}
    tensors["mask"] = draw.flags(6, 1, 8, 8)
    whole = [WHOLE] * len(placed)
    of_keys = [WHOLE if each == HEADS and heads[1] == 1 else each for each in placed]
    placements = {"q": placed, "k": of_keys, "v": of_keys, "bias": whole, "sinks": whole}
    _check(functools.partial(attentile.attention, causal=True), tensors, placements, talks=talks)


@pytest.mark.parametrize(
    ("placed", "heads", "talks"),
    [
        ([BATCH], (4, 2), False),  # the last rank has no item
        ([HEADS], (8, 4), False),
        ([HEADS], (7, 7), False),
        ([HEADS], (4, 1), False),
        ([BATCH, HEADS], (4, 2), False),
        ([HEADS, HEADS], (8, 4), False),
        ([WHOLE, HEADS], (4, 2), False),
        ([HEADS], (4, 2), True),
        ([BATCH, TOKENS], (4, 2), True),
    ],
    ids=str,
)
def test_attention(world, placed, heads, talks):
    world.run(_attention, placed, heads, talks)


def _as_in_a_tensor_parallel_layer():
    x = distribute_tensor(torch.randn(2, 6, 32), _mesh(4), [Shard(2)], src_data_rank=None)
    heads = x.requires_grad_().view(2, 6, 4, 8).transpose(1, 2)
    out = attentile.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2)
    out.view(2, 6, 32).sin().sum().backward()
    assert x.grad.placements == x.placements


def test_the_result_can_be_viewed_with_one_head_on_each_rank(world):
    world.run(_as_in_a_tensor_parallel_layer)


def _penalty():
    def run(x, bias):
        x, bias = leaves(x, bias)
        loss = (attentile.attention(x, x, x, bias=bias) * x).sin().sum()
        of_x, of_bias = torch.autograd.grad(loss, (x, bias), create_graph=True)
        return torch.autograd.grad((of_x.square().sum(), of_bias.square().sum()), (x, bias))

    x, bias = torch.randn(1, 4, 6, 8, dtype=torch.float64), torch.randn(6, 6, dtype=torch.float64)
    found = run(_by_heads(x), distribute_tensor(bias, _mesh(4), [WHOLE], src_data_rank=None))
    torch.testing.assert_close([each.full_tensor() for each in found], [*run(x, bias)])


def test_second_derivatives(world):
    world.run(_penalty)


def _every_operation():
    draw = Source("cpu", torch.float32)
    softmax = ("sdpa", "varlen", "cache", "merge", "sparse-attention")
    for name in (*softmax, "linear", "delta", "scores", "triangular"):
        tensors = arguments_of(name, draw)
        first = next(iter(tensors.values()))
        for axis in [1] if name == "varlen" else range(first.dim() - 2):
            alike = [x for x, y in tensors.items() if y.shape[:2] == first.shape[:2]]
            placements = {x: [WHOLE, Shard(axis) if x in alike else WHOLE] for x in tensors}
            trains = name not in WITHOUT_BACKWARD
            _check(OPERATIONS[name][0], dict(tensors), placements, trains=trains)


def test_other_operations(world):
    world.run(_every_operation)


def _under_the_override():
    tensors = dict(zip("qkv", torch.randn(3, 2, 4, 8, 8), strict=True))

    def attend(q, k, v):
        return imported_earlier(q, k, v, is_causal=True)

    def ours(q, k, v):
        return attentile.scaled_dot_product_attention(q, k, v, is_causal=True)

    with attentile.override_sdpa():
        assert "kernel" in attentile.explain(attend, *(_by_heads(x) for x in tensors.values()))
        _check(attend, tensors, {name: [HEADS] for name in "qkv"})
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    inputs = leaves(*(_by_heads(x.detach()) for x in tensors.values()))
    compiled(*inputs).sum().backward()
    (expected,) = torch.autograd.grad(ours(**tensors).sum(), tensors["q"])
    assert_accurate("dq", inputs[0].grad.full_tensor(), expected, gradient=True)


def _sharded_over_tokens():
    x = distribute_tensor(torch.ones(1, 2, 8, 8), _mesh(4), [TOKENS], src_data_rank=None)
    with attentile.override_sdpa(), sdpa_kernel(SDPBackend.MATH), pytest.warns(match="its tokens"):
        imported_earlier(x, x, x)


def test_the_override_leaves_context_parallelism_to_pytorch(world):
    world.run(_sharded_over_tokens)


def _by_heads(x):
    return distribute_tensor(x, _mesh(4), [HEADS], src_data_rank=None)


@pytest.mark.long
def test_under_the_override_and_compiled(world):
    world.run(_under_the_override)


def _dropped():
    x = _by_heads(torch.ones(1, 4, 16, 8))
    _, weights = attentile.attention(x, x, x, dropout_p=0.5, return_weights=True)
    return str((weights.to_local() == 0).tolist())


def test_each_rank_drops_other_weights(world):
    assert len(set(world.run(_dropped))) == 4


def _append_to_a_whole_cache():
    x, lengths = _by_heads(torch.ones(1, 4, 2, 8)), torch.zeros(1, dtype=torch.int32)
    cache = distribute_tensor(torch.ones(1, 4, 9, 8), _mesh(4), [WHOLE], src_data_rank=None)
    with pytest.raises(ValueError, match="k_cache is written, and has the placements"):
        attentile.attention_with_cache(x, cache, cache, lengths, k=x, v=x)


def test_a_written_tensor_must_be_sharded_as_the_call_is(world):
    world.run(_append_to_a_whole_cache)
