"""Dense calls with short queries: the GPU's decode kernel, and the shortcut for repeated calls."""

import math
import re

import pytest
import torch

import attentile
from support import options
from support.check import check
from support.families import each_type
from support.tensors import LAYOUTS, leaves

pytestmark = pytest.mark.per_device
on_gpu = pytest.mark.per_device("cuda")


def _plan(*inputs, **keywords):
    return attentile.explain(attentile.attention, *inputs, **keywords)


def _decodes(*inputs, **keywords):
    return "kernel: cuda decode" in _plan(*inputs, **keywords)


@on_gpu
def test_short_queries_take_the_decode_kernel(draw, monkeypatch):
    inputs = draw.qkv(4, 200)
    assert _decodes(*inputs)
    assert _decodes(*leaves(*inputs))
    assert _decodes(*draw.qkv(32, 8000, batch=(1,), heads=(1, 1)))
    assert not _decodes(*inputs, dropout_p=0.5)
    assert not _decodes(*inputs, return_weights=True)
    assert not _decodes(*leaves(*draw.qkv(4, 200, dtype=torch.float32)))
    long = draw.qkv(256, 256)
    assert not _decodes(*long)
    monkeypatch.setenv("ATTENTILE_KERNEL", "decode")
    assert _decodes(*long)
    monkeypatch.setenv("ATTENTILE_KERNEL", "sm80")
    assert not _decodes(*inputs)


@pytest.mark.parametrize("name", options.NAMES)
def test_option(family, draw, name):
    q, k, v = draw.qkv(2, 300)
    k, v = LAYOUTS["token-major"](k), LAYOUTS["token-major"](v)
    check(family, q, k, v, **options.example(name, draw, q, k))


@on_gpu
@pytest.mark.parametrize("queries", [1, 11, 45])
@pytest.mark.parametrize("features", [64, 128, 256, (72, 300)], ids=str)
@pytest.mark.parametrize(("keys", "blocks"), [(60, "to each task"), (4500, "equal shares")])
def test_both_schedules(family, draw, monkeypatch, keys, blocks, features, queries):
    monkeypatch.setenv("ATTENTILE_KERNEL", "decode")
    q, k, v = draw.qkv(queries, keys, heads=(2, 1), features=features)
    assert blocks in _plan(q, k, v)
    ranges = draw.int32([[keys // 7, keys - 3], [5, 6]])[:, None, None]
    for chosen in ({"causal": True, "sinks": draw.normal(2)}, {"key_ranges": ranges}):
        check(family, q, k, v, wanted=[], return_lse=True, **chosen)


@on_gpu
@pytest.mark.card
@pytest.mark.parametrize("keys", [123, 251, 507])
@each_type((torch.float16, torch.float32))
def test_clusters(family, draw, monkeypatch, keys, dtype):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper has them")
    monkeypatch.setenv("ATTENTILE_KERNEL", "decode")
    q, k, v = draw.qkv(3, keys, batch=(1,), features=40, dtype=dtype)
    assert int(re.findall(r"(\d+) to each task", _plan(q, k, v))[0]) > 1
    check(family, q, k, v, wanted=[], causal=True, query_offset=70, return_lse=True)


@on_gpu
@pytest.mark.parametrize("scale", [1.0, 1e4, 1e9])
@pytest.mark.parametrize("features", [64, 128])
def test_the_backward_kernels_agree_on_huge_logits(family, draw, scale, features):
    q, k, v = draw.qkv(2, 300, features=features)
    assert _decodes(*leaves(q, k, v))
    check(family, q, k, v, scale=scale, large_logits=True, wanted=["v"])


@each_type()
def test_many_keys_and_broadcast_batches(family, draw, dtype):
    q, k, v = draw.qkv(1, 7000, batch=(2,), heads=(4, 1), dtype=dtype)
    check(family, q, k[:1], v[:1], wanted=[], return_lse=True)


def test_padding_under_a_mask_may_hold_anything(draw):
    q, k, v = draw.qkv(1, 200)
    mask = torch.arange(200, device=q.device) >= draw.int32([70, 3])[:, None, None, None]
    for hiding in ({"mask": mask}, {"bias": torch.where(mask, 0, -math.inf)}):
        dirty = [each.masked_fill(~mask.mT, math.nan) for each in (k, v)]
        assert torch.equal(
            attentile.attention(q, *dirty, **hiding), attentile.attention(q, k, v, **hiding)
        )
