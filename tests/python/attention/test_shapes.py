"""Lengths, feature sizes, heads, batches and memory layouts."""

import pytest
import torch

import attentile
from support.check import assert_follows_formula, check, with_gradients
from support.emulator import EMULATED
from support.families import HALF_TYPES, each_type
from support.tensors import LAYOUTS, at_offset

pytestmark = [pytest.mark.also_unforced, pytest.mark.also_unfused]

LENGTHS = [(1, 1), (1, 700), (2, 129), (63, 65), (64, 64), (129, 127), (257, 3), (385, 513)]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("features", [64, 128, 256])
@pytest.mark.parametrize(("queries", "keys"), LENGTHS)
def test_lengths(family, draw, queries, keys, features, causal):
    q, k, v = draw.qkv(queries, keys, batch=(1,), features=features)
    check(family, q, k, v, causal=causal, return_lse=True)


@each_type((torch.float32, *HALF_TYPES))
@pytest.mark.parametrize(
    "features",
    [1, 7, 8, 24, 40, 72, 96, 100, 136, 192, 248, 264, 512, 513, (192, 128), (64, 256), (8, 512)],
    ids=str,
)
def test_feature_sizes(family, draw, features, dtype):
    check(family, *draw.qkv(131, 150, batch=(1,), features=features, dtype=dtype), causal=True)


@each_type((torch.float32, *HALF_TYPES))
@pytest.mark.parametrize("features", [(576, 512), (515, 3), 576], ids=str)
@pytest.mark.parametrize("queries", [1, 70])
def test_the_widest_forward_pass(family, draw, queries, features, dtype):
    q, k, v = draw.qkv(queries, 90, batch=(1,), heads=(2, 1), features=features, dtype=dtype)
    assert check(family, q, k, v, wanted=[], causal=True) or family.name == "sm90"


@pytest.mark.parametrize("heads", [(1, 1), (8, 1), (9, 3), (6, 2, 3), (4, 1, 4), (71, 1)], ids=str)
@pytest.mark.parametrize("queries", [1, 70])
def test_shared_heads(family, draw, heads, queries):
    check(family, *draw.qkv(queries, heads=heads), causal=True)


@pytest.mark.parametrize(
    "batches",
    [
        [(), (), ()],
        [(3,), (1,), (1,)],
        [(1,), (3,), (3,)],
        [(), (), (3,)],
        [(2, 1), (1, 3), (3,)],
        [(2, 1, 2, 1, 2), (2, 1, 1, 1, 2), (1, 2, 2, 1, 1)],
    ],
    ids=str,
)
def test_batch_axes_broadcast(family, draw, batches):
    q, k, v = (draw.qkv(40, 70, batch=batch)[index] for index, batch in enumerate(batches))
    check(family, q, k, v, causal=True, return_lse=True)


@pytest.mark.parametrize("axis", ["batch", "heads", "queries", "keys", "value features"])
def test_empty_axis(family, draw, axis):
    sizes = {"batch": 2, "heads": 2, "queries": 5, "keys": 6, "value features": 16} | {axis: 0}
    q, k, v = draw.qkv(
        sizes["queries"],
        sizes["keys"],
        batch=(sizes["batch"],),
        heads=(sizes["heads"], 1),
        features=(16, sizes["value features"]),
    )
    check(family, q, k, v, return_lse=True)


@pytest.mark.parametrize("operand", ["q", "k", "v", "gradients", "all"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(family, draw, layout, operand):
    def lay_out(name):
        return LAYOUTS[layout if operand in (name, "all") else "contiguous"]

    q, k, v = (lay_out(name)(tensor) for name, tensor in zip("qkv", draw.qkv(), strict=True))
    check(family, q, k, v, causal=True, return_lse=True, gradient_layout=lay_out("gradients"))


@pytest.mark.per_device
@pytest.mark.parametrize("layout", ["contiguous", "token-major", "batch-inside", "column-major"])
def test_results_follow_the_memory_order_of_their_tensors(family, draw, layout):
    q, k, v = draw.qkv()
    q, v = LAYOUTS[layout](q), LAYOUTS[layout](v)
    results = check(family, q, k, v)
    strides = [results[name].stride() for name in ("out", "dq", "dk", "dv")]
    assert strides == [q.stride(), q.stride(), k.stride(), v.stride()]


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("operand", range(3))
def test_zero_strides(family, draw, operand, axis):
    inputs = list(draw.qkv())
    inputs[operand] = inputs[operand].narrow(axis, 0, 1).expand_as(inputs[operand])
    check(family, *inputs, causal=True)


def test_packed_qkv(draw):
    def attend(packed):
        return attentile.attention(*packed.permute(2, 0, 3, 1, 4), causal=True)

    packed, grad_out = draw.normal(2, 150, 3, 4, 64), draw.normal(2, 4, 150, 64)
    out, gradient = with_gradients(attend, [packed], grad_out)
    assert out.transpose(1, 2).is_contiguous()
    results = [out, *gradient.permute(2, 0, 3, 1, 4)]
    assert_follows_formula(results, packed.permute(2, 0, 3, 1, 4), grad_out, causal=True)


@pytest.mark.parametrize("offset", [1, 2, 3])
def test_misaligned_base_equals_an_aligned_copy(family, draw, offset):
    aligned = draw.qkv(64, 64, batch=(6,), heads=(4, 4))
    # The aligned call comes first, so that anything remembered from it would be wrongly reused.
    expected = check(family, *aligned, deterministic=True)
    actual = check(family, *(at_offset(each, offset) for each in aligned), deterministic=True)
    for name, result in actual.items():
        assert torch.equal(result, expected[name]), name


def test_gradient_of_a_sum(family, draw):
    def zero_strides(tensor):
        return tensor.new_ones(()).expand_as(tensor)

    check(family, *draw.qkv(heads=(4, 1)), return_lse=True, gradient_layout=zero_strides)


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("features", "geometry"),
    [(64, {"causal": True}), (128, {}), (128, {"window": (100, 30)}), (256, {"causal": True})],
    ids=str,
)
def test_more_tiles_than_the_card_has_multiprocessors(
    family, draw, features, geometry, deterministic
):
    batch, heads = ((2,), (2, 1)) if EMULATED else ((4,), (10, 5))
    q, k, v = draw.qkv(900, 1000, batch=batch, heads=heads, features=features)
    check(family, q, k, v, deterministic=deterministic, **geometry)


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize(("queries", "keys"), [(1, 9000), (600, 600)])
@pytest.mark.per_device("cpu")
def test_one_head_on_any_number_of_threads(family, draw, set_threads, threads, queries, keys):
    set_threads(threads)
    q, k, v = draw.qkv(queries, keys, batch=(1,), heads=(1, 1))
    check(family, q, k, v, causal=True, return_lse=True)
