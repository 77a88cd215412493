"""Linear attention as PyTorch's users meet it: errors, autograd, compilers and the stand-ins."""

import functools
import math
from types import SimpleNamespace

import pytest
import torch
import torch.utils.checkpoint

import attentile
from attentile import linear_attention
from attentile.compat import fast_transformers
from support import linear
from support.accuracy import assert_accurate
from support.linear import both_passes, check, draw_state, every_option, oracle
from support.tensors import leaves
from support.watchers import use_pytorchs_operators

pytestmark = pytest.mark.per_device

BAD_CALLS = {
    "k has 9 tokens and v has 8": lambda q, k, v: {"v": v[..., :8, :]},
    "q has 8 tokens and k has 9; with causal": lambda q, k, v: {"q": q[..., :8, :]},
    "q has 16 features and k has 8": lambda q, k, v: {"k": k[..., :8]},
    "q has 3 heads and k has 2": lambda q, k, v: {"q": q[:, :3]},
    "k has 2 heads and v has 1": lambda q, k, v: {"v": v[:, :1]},
    "log_decay is given without causal": lambda q, k, v: {"causal": False, "log_decay": k[..., 0]},
    r"log_decay has shape \[2, 4, 9\]": lambda q, k, v: {"log_decay": q[..., 0]},
    "feature_map is 'gelu'": lambda q, k, v: {"feature_map": "gelu"},
    "eps is -1": lambda q, k, v: {"eps": -1},
    "scale is nan": lambda q, k, v: {"scale": math.nan},
    r"scale is 1e\+40; unless q is float64": lambda q, k, v: {"scale": 1e40},
    "scale is -1e-50; unless q is float64": lambda q, k, v: {"scale": -1e-50},
    r"initial_kv has shape \[2, 2, 1, 16\]; expected \[2, 2, 16, 16\]": lambda q, k, v: {
        "initial_state": (k[:, :, :1].float(), k[:, :, 0].float())
    },
    "v has 2049; the limit is 2048": lambda q, k, v: {"v": v.new_zeros(2, 2, 9, 2049)},
}
BAD_TYPES = {
    "initial_state is of type Tensor": lambda q, k, v: {"initial_state": k},
    "initial_kv has type float16; expected float32": lambda q, k, v: {
        "initial_state": (k.half(), k.half())
    },
    "key_lengths is of type list": lambda q, k, v: {"key_lengths": [9, 9]},
    "key_lengths has type float32": lambda q, k, v: {"key_lengths": k[:, 0, 0, 0].float()},
}


@pytest.mark.parametrize("message", BAD_CALLS | BAD_TYPES)
def test_errors(draw, message):
    q, k, v = draw.qkv(9, 9, features=16)
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "causal": True,
        **(BAD_CALLS | BAD_TYPES)[message](q, k, v),
    }
    with pytest.raises(ValueError if message in BAD_CALLS else TypeError, match=message):
        linear_attention(**arguments)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("key_lengths", [9, 10], "key_lengths holds 10; expected 0 to 9"),
        ("key_lengths", [9, -1], "key_lengths holds -1"),
        ("log_decay", [[[0.0]], [[0.5]]], "log_decay holds 0.5; expected at most 0"),
    ],
)
def test_bad_values(family, draw, monkeypatch, name, values, message):
    options = {name: torch.tensor(values, device=draw.device), "causal": True}
    call = functools.partial(linear_attention, *draw.qkv(9, 9), **options)
    if family.gpu:
        out = call()
        assert out[0].isfinite().all()
        assert out[1].isnan().all()
        monkeypatch.setenv("ATTENTILE_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        call()


def test_explain_covers_both_passes(draw):
    q, k, v = leaves(*draw.qkv(9, 9))
    text = attentile.explain(linear_attention, q, k, v, causal=True, normalize=True)
    for words in ("kernel: ", "sweep for out", "sweep for the gradient of v", "workspace: "):
        assert words in text


def test_the_gradient_of_a_sum_has_zero_strides(draw):
    inputs = leaves(*draw.qkv(70, 70))
    out = attentile.causal_dot_product(*inputs)
    dense = torch.autograd.grad(out, inputs, torch.ones_like(out), retain_graph=True)
    assert all(map(torch.equal, torch.autograd.grad(out.sum(), inputs), dense))


def test_only_the_state_is_used(draw):
    q, k, v = leaves(*draw.qkv(70, 70))
    linear_attention(q, k, v, causal=True, return_state=True)[1].k_sum.sum().backward()
    assert not q.grad.any()
    assert not v.grad.any()
    assert (k.grad == 1).all()


def test_a_second_derivative_is_refused(draw):
    q, k, v = leaves(*draw.qkv(9, 9))
    out = linear_attention(q, k, v, normalize=True)
    (gradient,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        gradient.sum().backward()


def test_autocast_leaves_the_state_in_float32(draw):
    q, k, v = draw.qkv(70, 70, dtype=torch.float32)
    options = every_option(draw, k, v)
    with torch.autocast(draw.device, torch.bfloat16):
        found = linear.ours(q, k, v, **options)
    expected = linear.ours(q.bfloat16(), k.bfloat16(), v.bfloat16(), **options)
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("wrapper", ["compile", "checkpoint"])
@pytest.mark.parametrize("return_state", [True, False])
def test_wrappers_change_no_bit(draw, wrapper, return_state):
    def call(q, k, v, **options):
        return linear.ours(q, k, v, **options) if return_state else [linear_attention(q, k, v)]

    if wrapper == "compile":
        wrapped = torch.compile(call, fullgraph=True, dynamic=return_state, backend="aot_eager")
    else:
        wrapped = functools.partial(torch.utils.checkpoint.checkpoint, call, use_reentrant=False)
    q, k, v = draw.qkv(70, 70)
    options = every_option(draw, k, v) if return_state else {}
    found, expected = (both_passes(each, (q, k, v), options) for each in (wrapped, call))
    assert all(torch.equal(found[name], expected[name]) for name in expected)


@pytest.mark.card
@pytest.mark.per_device("cuda")
def test_a_graph_replays_with_new_lengths(draw):
    q, k, v = draw.qkv(300, 300)
    options = every_option(draw, k, v)
    linear_attention(q, k, v, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = linear_attention(q, k, v, **options)
    options["key_lengths"].fill_(77)
    graph.replay()
    assert torch.equal(out, linear_attention(q, k, v, **options))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.card
def test_the_fallback(draw, monkeypatch, causal):
    use_pytorchs_operators(monkeypatch)
    q, k, v = draw.qkv(150, 150, features=16, dtype=torch.float64)
    check((q, k, v), **every_option(draw, k, v, causal))
    assert "PyTorch's own operators" in attentile.explain(linear_attention, q, k, v)


class Squares:
    """A feature map in the style of fast-transformers."""

    def __init__(self, query_dimensions):
        self.forward_queries = self.forward_keys = torch.square

    def new_feature_map(self, device):
        self.device = device


class FullMask(SimpleNamespace):
    pass


@pytest.mark.parametrize("feature_map", [None, Squares])
@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize(("causal", "queries"), [(True, 40), (True, 30), (True, 50), (False, 30)])
def test_fast_transformers_layers(draw, feature_map, holes, causal, queries):
    q, k, v = draw.qkv(queries, 40, heads=(2, 2), features=16, dtype=torch.float32)
    lengths = draw.int32([40, 25]).long()
    seen = draw.flags(2, 40) if holes else torch.arange(40, device=draw.device) < lengths[:, None]
    key_mask = FullMask(bool_matrix=seen) if holes else SimpleNamespace(lengths=lengths)
    kind = fast_transformers.CausalLinearAttention if causal else fast_transformers.LinearAttention
    attn_mask = SimpleNamespace(lower_triangular=causal, all_ones=not causal)
    tokens_first = [each.transpose(1, 2) for each in (q, k, v)]
    out = kind(16, feature_map, eps=0.5)(*tokens_first, attn_mask, None, key_mask)

    mapped = torch.square if feature_map else linear.FEATURE_MAPS["elu+1"]
    weights = mapped(q.double()) @ mapped(k.double()).mT * seen[:, None, None]
    weights = weights.tril() if causal else weights
    expected = weights @ v.double() / (weights.sum(-1, keepdim=True) + 0.5)
    assert out.is_contiguous()
    assert_accurate("out", out, expected.transpose(1, 2))
    with pytest.raises(RuntimeError, match="attn_mask must be"):
        kind(16)(*tokens_first, SimpleNamespace(lower_triangular=False, all_ones=False))


def test_fast_transformers_recurrent_layer(draw):
    q, k, v = draw.qkv(6, 6, heads=(2, 2), features=(16, 8))
    layer, outs, state = fast_transformers.RecurrentLinearAttention(16), [], None
    for token in range(6):
        out, state = layer(q[:, :, token], k[:, :, token], v[:, :, token], state)
        outs.append(out)
    wide = (each.double() for each in (q, k, v))
    expected = oracle(*wide, causal=True, feature_map="elu+1", normalize=True)
    assert isinstance(state, list)
    for found, wanted in zip((torch.stack(outs, 2), *state), expected, strict=True):
        assert_accurate("a result", found, wanted, q.dtype)
    with pytest.raises(ValueError, match="the batch size changed from 1 to 2"):
        layer(q[:, :, 0], k[:, :, 0], v[:, :, 0], draw_state(draw, k[:1], v[:1]))
