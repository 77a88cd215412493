"""Every option of attention, alone and together, forward and backward."""

import itertools
import math

import pytest
import torch

import attentile
from attentile._attention.arguments import Inputs, Options
from attentile._attention.operations import DENSE
from support import options
from support.check import check, with_gradients
from support.families import each_type
from support.tensors import Source


@each_type()
@pytest.mark.parametrize("name", options.NAMES)
def test_option(family, name, dtype):
    draw = Source(family.device, dtype)
    q, k, v = draw.qkv(141, 200)
    check(family, q, k, v, **options.example(name, draw, q, k))


@pytest.mark.also_unforced
@pytest.mark.also_unfused
@pytest.mark.parametrize("queries", [1, 3, 150])
@pytest.mark.parametrize("deterministic", [False, True])
def test_all_options_at_once(family, draw, queries, deterministic):
    q, k, v = draw.qkv(queries, 300)
    chosen = options.example("everything", draw, q, k)
    check(family, q, k, v, **chosen | {"deterministic": deterministic})


@pytest.mark.parametrize("window", [(0, 0), (0, None), (1, 0), (63, 64), (128, 0), (10**12, 2**62)])
@pytest.mark.parametrize("offset", [None, 0, -200, 129, 10**6])
def test_window_edges(family, draw, window, offset):
    q, k, v = draw.qkv(260, 300, batch=(1,), heads=(2, 1))
    check(family, q, k, v, window=window, query_offset=offset, return_lse=True)


def test_any_values_are_valid_ranges_and_offsets(family, draw):
    low, high = -(2**31), 2**31 - 1
    ranges = draw.int32(
        [[low, high], [high, low], [5, 5], [9, 2], [-7, 3], [149, high], [150, 151]]
    )
    q, k, v = draw.qkv(7, 150, batch=(3,))
    check(family, q, k, v, key_ranges=ranges, return_lse=True)
    check(family, q, k, v, causal=True, query_offset=draw.int32([low, high, 4]))
    check(family, q, k, v, window=(5, None), query_offset=draw.int32([low, high, 4]))


def test_packed_documents(family, draw):
    starts = torch.tensor([0, 1, 130, 256, 300, 640], device=family.device)
    document = torch.bucketize(torch.arange(640, device=family.device), starts, right=True)
    ranges = torch.stack([starts[document - 1], starts[document]], dim=-1).int()
    check(family, *draw.qkv(640, 640, batch=(1,)), causal=True, key_ranges=ranges)


def test_sinks_take_all_of_a_row_with_no_key(family, draw):
    sinks = draw.normal(4)
    check(family, *draw.qkv(), causal=True, query_offset=-30, sinks=sinks, return_lse=True)


@pytest.mark.parametrize("features", [64, 128, 256, 264])
@pytest.mark.parametrize(
    "wanted",
    [each for count in (0, 1, 2) for each in itertools.combinations("qkv", count)],
    ids=lambda wanted: "".join(wanted) or "none",
)
def test_some_inputs_need_a_gradient(family, draw, wanted, features):
    check(family, *draw.qkv(features=features), causal=True, wanted=wanted)


@pytest.mark.parametrize("wanted", ["bias", "sinks"])
def test_only_a_score_modifier_needs_a_gradient(family, draw, wanted):
    bias, sinks = draw.normal(4, 70, 150), draw.normal(4)
    check(family, *draw.qkv(), bias=bias, sinks=sinks, wanted=[wanted])


@pytest.mark.parametrize("result", ["lse", "weights"])
def test_gradient_through_one_result_alone(family, draw, result):
    check(family, *draw.qkv(), causal=True, through=[result], **{f"return_{result}": True})


@pytest.mark.parametrize("chance", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_independently(draw, chance):
    q, k, v = draw.qkv(128, 256, features=8)
    first, second = (
        attentile.attention(q * 0, k, v, dropout_p=chance, return_weights=True)[1] == 0
        for _ in range(2)
    )

    def assert_share(flags, expected):
        deviation = math.sqrt(expected * (1 - expected) / flags.numel())
        assert abs(flags.double().mean() - expected) < 5 * deviation

    assert_share(first, chance)
    assert_share(first & second, chance**2)
    for axis in range(4):
        even, odd = first.unflatten(axis, (-1, 2)).unbind(axis + 1)
        assert_share(even & odd, chance**2)


def test_dropout_of_one_drops_everything(draw):
    q, k, v = draw.qkv()
    results = with_gradients(lambda *qkv: attentile.attention(*qkv, dropout_p=1.0), (q, k, v), q)
    assert not any(result.any() for result in results)


@pytest.mark.card
@pytest.mark.per_device("cuda")
@pytest.mark.parametrize("batch", [(3,), (2, 3)], ids=str)
def test_one_seed_drops_the_same_weights_on_every_device(draw, batch):
    q, k, v = draw.qkv(150, 333, batch=batch)
    # Batch axes that cannot be merged are numbered as if they could.
    tensors = (q * 0, k[:1], v, torch.tensor([2**61 + 12345]))

    def kept(device):
        q, k, v, seed = (each.to(device) for each in tensors)
        call = Options(None, 0.4, causal=False, query_offset=None, return_weights=True)
        return DENSE.run(Inputs(q, k, v, dropout_seed=seed), call)[2].cpu() != 0

    assert torch.equal(kept("cuda"), kept("cpu"))


@pytest.mark.per_device
def test_positions_may_be_int64(draw):
    q, k, v = draw.qkv(9, 150)
    offsets = torch.tensor([70, 1 << 32], device=q.device)
    ranges = torch.tensor([5 - (1 << 32), 120], device=q.device)
    narrow = {"query_offset": draw.int32([70, 150]), "key_ranges": draw.int32([0, 120])}
    for name, wide in (("query_offset", offsets), ("key_ranges", ranges)):
        torch.testing.assert_close(
            attentile.attention(q, k, v, causal=True, **{name: wide}),
            attentile.attention(q, k, v, causal=True, **{name: narrow[name]}),
        )
