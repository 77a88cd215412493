"""The calls that go to PyTorch's own operators."""

import pytest
import torch

import attentile
from support import options
from support.check import check
from support.tensors import Source
from support.watchers import use_pytorchs_operators


@pytest.mark.per_device("cpu")
@pytest.mark.parametrize("name", options.NAMES)
def test_option(family, monkeypatch, name):
    use_pytorchs_operators(monkeypatch)
    draw = Source("cpu", torch.float64)
    q, k, v = draw.qkv(20, 30, heads=(6, 2, 3), features=(8, 5))
    check(family, q, k[:1], v, **options.example(name, draw, q, k))


def test_other_devices_get_the_right_shapes():
    q = torch.empty(2, 4, 5, 8, device="meta", requires_grad=True)
    k = torch.empty(7, 8, device="meta")
    results = attentile.attention(q, k, k, causal=True, return_lse=True, return_weights=True)
    assert [each.shape for each in results] == [(2, 4, 5, 8), (2, 4, 5), (2, 4, 5, 7)]
    assert all(each.is_meta and each.requires_grad for each in results)
    assert attentile.attention(k, k, k).shape == (7, 8)


def test_it_is_validated_as_every_call_is():
    q = torch.empty(2, 4, 5, 8, device="meta")
    with pytest.raises(ValueError, match="q has 4 heads and k has 3"):
        attentile.attention(q, q[:, :3], q)


@pytest.mark.per_device
@pytest.mark.card
def test_explain_says_when_it_applies(family, draw):
    inputs = draw.qkv(dtype=torch.float64)
    on_meta = attentile.explain(attentile.attention, *(each.to("meta") for each in inputs))
    assert "PyTorch's own operators" in on_meta
    text = attentile.explain(attentile.attention, *inputs)
    assert ("PyTorch's own operators" in text) == (family.device == "cuda")


@pytest.mark.slow
def test_it_compiles():
    q = torch.empty(2, 4, 5, 8, device="meta")
    compiled = torch.compile(attentile.attention, backend="aot_eager", fullgraph=True, dynamic=True)
    assert compiled(q, q[:, :2], q[:, :2], causal=True).shape == q.shape
