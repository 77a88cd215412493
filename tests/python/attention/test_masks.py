"""Dense masks and bias, whose hidden tiles the kernels skip."""

import math

import pytest
import torch

from support.check import check
from support.families import HALF_TYPES, each_type
from support.tensors import LAYOUTS


def _as(option, keep, dtype):
    """The mask as itself, or as a bias of 0 and -inf."""
    if option == "mask":
        return {"mask": keep}
    return {"bias": torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, -math.inf)}


def _cells(draw, leading, queries, keys, size):
    """Each square is at random hidden, whole or ragged."""
    kinds = draw.integers(0, 4, *leading, queries // size + 1, keys // size + 1)
    kinds = kinds.repeat_interleave(size, -2).repeat_interleave(size, -1)[..., :queries, :keys]
    return (kinds == 0) | ((kinds == 1) & draw.flags(*leading, queries, keys))


@pytest.mark.parametrize("shape", ["LS", "B1LS", "B11S", "1HLS", "BHL1", "S"])
@pytest.mark.parametrize("option", ["mask", "bias"])
def test_mask_and_bias_broadcast(family, draw, option, shape):
    sizes = [{"B": 2, "H": 4, "L": 70, "S": 150, "1": 1}[axis] for axis in shape]
    tensor = draw.flags(*sizes) if option == "mask" else draw.normal(*sizes)
    check(family, *draw.qkv(), return_lse=True, **{option: tensor})


@pytest.mark.per_device
@pytest.mark.parametrize("shape", [(2, 4, 70, 1), (1, 4, 70, 1), (4, 1, 1), (1, 1)], ids=str)
def test_a_bias_that_shifts_whole_rows_has_a_gradient_only_through_sinks(family, draw, shape):
    inputs, bias = draw.qkv(), draw.normal(*shape)
    assert not check(family, *inputs, bias=bias, return_weights=True)["dbias"].any()
    assert check(family, *inputs, bias=bias, sinks=draw.normal(4) + 4)["dbias"].all()


@pytest.mark.parametrize(
    ("leading", "size", "geometry"),
    [
        ((2, 1), 64, {}),
        ((1, 4), 128, {"deterministic": True}),
        ((), 256, {"causal": True}),
        ((2, 4), 100, {"window": (300, 70)}),
    ],
    ids=str,
)
@pytest.mark.parametrize("option", ["mask", "bias"])
def test_block_sparse(family, draw, option, leading, size, geometry):
    keep = _cells(draw, leading, 530, 777, size)
    hiding = _as(option, keep, family.dtype)
    check(family, *draw.qkv(530, 777), return_lse=True, **hiding, **geometry)


@pytest.mark.parametrize("option", ["mask", "bias"])
def test_one_element_decides_what_a_tile_is(family, draw, option):
    keep = torch.zeros(260, 520, dtype=torch.bool, device=family.device)
    keep[:128, :256] = True
    keep[127, 255] = keep[0, 64] = False
    keep[128, 519] = keep[128, 0] = keep[259, 256] = keep[259, 383] = True
    check(family, *draw.qkv(260, 520), return_lse=True, **_as(option, keep, family.dtype))


@pytest.mark.parametrize("option", ["mask", "bias"])
def test_padding_with_holes(family, draw, option):
    keep = torch.ones(3, 1, 1, 700, dtype=torch.bool, device=family.device)
    keep[0, ..., 100:420] = keep[1, ..., ::2] = keep[2] = False
    check(family, *draw.qkv(140, 700, batch=(3,)), causal=True, **_as(option, keep, family.dtype))


def test_mask_together_with_a_bias_that_hides_too(family, draw):
    mask, visible = (_cells(draw, (2, 1), 300, 400, size) for size in (64, 128))
    bias = draw.normal(2, 1, 300, 400).masked_fill(~visible, -math.inf)
    check(family, *draw.qkv(300, 400), mask=mask, bias=bias)


@pytest.mark.parametrize("layout", ["odd-pitch", "misaligned", "column-major", "every-other"])
def test_layouts(family, draw, layout):
    mask, bias = map(LAYOUTS[layout], (draw.flags(2, 1, 70, 150), draw.normal(4, 70, 150)))
    check(family, *draw.qkv(), mask=mask, bias=bias)


@pytest.mark.also_unforced
@pytest.mark.also_unfused
@pytest.mark.parametrize(("keys", "features"), [(1, 64), (131, 128), (257, 256)])
@pytest.mark.parametrize("wide_bias", [False, True])
@each_type(HALF_TYPES)
def test_bias_whose_rows_are_not_aligned(family, draw, dtype, wide_bias, keys, features):
    bias = draw.normal(1, 4, 77, keys, dtype=torch.float32 if wide_bias else dtype)
    check(family, *draw.qkv(77, keys, features=features, dtype=dtype), bias=bias)
