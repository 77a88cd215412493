"""The drop-in means what PyTorch's function means. Its unfused float64 back end is the witness."""

import functools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import attentile
from attentile import scaled_dot_product_attention as sdpa
from support.accuracy import assert_accurate
from support.check import assert_follows_formula, with_gradients

pytestmark = pytest.mark.per_device


def _pytorch(q, k, v, mask=None, **options):
    if mask is not None and mask.is_floating_point():
        mask = mask.double()
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)


def _assert_like_pytorch(draw, inputs, ours, theirs):
    wide = [each.double() for each in inputs]
    grad_out = draw.normal(*theirs(*wide).shape)
    actual = with_gradients(ours, inputs, grad_out)
    expected = with_gradients(theirs, wide, grad_out.double())
    for index, (result, truth) in enumerate(zip(actual, expected, strict=True)):
        assert_accurate(f"result {index}", result, truth, gradient=index > 0)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("leading", "enable_gqa"),
    [
        ([(), (), ()], False),
        ([(3,), (3,), (3,)], False),
        ([(), (3,), (3,)], False),
        ([(2, 3), (), ()], False),
        ([(2, 1), (2, 3), (1, 3)], False),
        ([(2, 4), (2, 1), (2, 4)], False),
        ([(2, 3, 2), (1, 3, 2), (2, 1, 1)], False),
        ([(2, 1, 2, 1, 1, 2, 2), (2, 1, 1, 1, 1, 2, 2), (2, 2)], False),
        ([(2, 6), (2, 2), (2, 2)], True),
        ([(2, 6), (2, 2), (2, 3)], True),
        ([(6,), (3,), (3,)], True),
    ],
    ids=str,
)
def test_ranks_and_broadcasting(draw, leading, enable_gqa, is_causal):
    ends = [(20, 32), (45, 32), (45, 16)]
    inputs = [draw.normal(*first, *last) for first, last in zip(leading, ends, strict=True)]
    options = {"is_causal": is_causal, "enable_gqa": enable_gqa, "scale": 0.2}
    ours, theirs = (functools.partial(each, **options) for each in (sdpa, _pytorch))
    _assert_like_pytorch(draw, inputs, ours, theirs)


@pytest.mark.parametrize("batch", [(2,), (2, 1, 1, 1, 1, 2)], ids=str)
@pytest.mark.parametrize("shape", [(70, 150), (2, 1, 1, 150), (1, 4, 70, 150)], ids=str)
@pytest.mark.parametrize("option", ["mask", "bias"])
def test_attn_mask(draw, option, shape, batch):
    q, k, v = draw.qkv(batch=batch, heads=(4, 4))
    mask = draw.flags(*shape) if option == "mask" else draw.normal(*shape)
    if option == "bias":
        _assert_like_pytorch(draw, (q, k, v, mask), sdpa, _pytorch)
    else:
        theirs = functools.partial(_pytorch, mask=mask)
        _assert_like_pytorch(draw, (q, k, v), functools.partial(sdpa, attn_mask=mask), theirs)


def test_attn_mask_and_is_causal_both_apply(draw):
    inputs, mask = draw.qkv(heads=(4, 4)), draw.flags(70, 150)
    ours = functools.partial(sdpa, attn_mask=mask, is_causal=True)
    _assert_like_pytorch(draw, inputs, ours, functools.partial(_pytorch, mask=mask.tril()))


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("lengths", [(20, 45), (45, 20)], ids=str)
@pytest.mark.parametrize("make_bias", [causal_upper_left, causal_lower_right])
def test_causal_bias(draw, make_bias, lengths, is_causal):
    bias = make_bias(*lengths)
    dense = bias._materialize(draw.device)
    theirs = functools.partial(_pytorch, mask=dense.tril() if is_causal else dense)
    ours = functools.partial(sdpa, attn_mask=bias, is_causal=is_causal)
    _assert_like_pytorch(draw, draw.qkv(*lengths, heads=(2, 2)), ours, theirs)


def test_alignment_of_causal(draw):
    q, k, v = draw.qkv(1, 50, heads=(2, 2))
    assert_accurate("the drop-in sees key 0", sdpa(q, k, v, is_causal=True), v[..., :1, :])
    results = with_gradients(functools.partial(attentile.attention, causal=True), (q, k, v), q)
    assert_follows_formula(results, (q, k, v), q, causal=False)


def test_dropout_is_attentions(draw):
    inputs = draw.qkv(heads=(2, 2))
    torch.manual_seed(5)
    dropped = sdpa(*inputs, None, 0.4)
    torch.manual_seed(5)
    assert torch.equal(dropped, attentile.attention(*inputs, dropout_p=0.4))
    assert not torch.equal(dropped, sdpa(*inputs))


def _nested(tensor, layout):
    return torch.nested.as_nested_tensor(list(tensor.transpose(1, 2)), layout=layout)


BAD_CALLS = {
    "query has 4 heads, key has 2 .* enable_gqa": lambda q, k, v: sdpa(q, k, v),
    "query has 4 heads and key has 3": lambda q, k, v: sdpa(q, q[:, :3], v, enable_gqa=True),
    "key has 5 tokens and value has 6": lambda q, k, v: sdpa(q, q[:, :, :5], q[:, :, :6]),
    r"attn_mask has shape \[3, 3\]": lambda q, k, v: sdpa(q, q, q, q[0, 0, :3, :3] > 0),
    "attn_mask .*int64": lambda q, k, v: sdpa(q, q, q, q.long()),
    "attn_mask is a CausalBias for 3": lambda q, k, v: sdpa(q, q, q, causal_upper_left(3, 4)),
    "key .*float64": lambda q, k, v: sdpa(q, q.double(), q),
    r"query has shape \[64\]": lambda q, k, v: sdpa(q[0, 0, 0], q, q),
    "dropout_p is 2": lambda q, k, v: sdpa(q, q, q, dropout_p=2),
    "value is of type NoneType": lambda q, k, v: sdpa(q, q, None),
    "key is not a jagged": lambda q, k, v: sdpa(_nested(q, torch.jagged), q, q),
    "key is a nested": lambda q, k, v: sdpa(q, _nested(q, torch.strided), q),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("message", BAD_CALLS)
def test_errors_use_pytorchs_names_and_are_runtime_errors(draw, message):
    with pytest.raises(RuntimeError, match=f"^scaled_dot_product_attention: {message}") as caught:
        BAD_CALLS[message](*draw.qkv())
    assert isinstance(caught.value, (ValueError, TypeError))
