"""Bad input gets an error that names the argument, what it is and what was expected."""

import math

import pytest
import torch
from torch.nn.attention.bias import causal_upper_left

import attentile
from attentile._attention.arguments import Options
from attentile._attention.operations import DENSE_BACKWARD
from support.check import check

pytestmark = pytest.mark.per_device


def _ints(q, *shape):
    return q.new_zeros(shape, dtype=torch.int32)


# Each changes a valid call on q of shape [2, 4, 70, 64] and k and v of shape [2, 2, 150, 64].
BAD_VALUES = {
    "k has 5 tokens and v has 6": lambda q, k: {"k": k[:, :, :5], "v": k[:, :, :6]},
    "q has 4 heads and k has 3; .* multiple": lambda q, k: {"k": q[:, :3], "v": q},
    "q has 4 heads and v has 0": lambda q, k: {"v": k[:, :0]},
    "q has 64 features and k has 32": lambda q, k: {"k": k[..., :32]},
    r"q has batch shape \[2\] and k has \[3\]": lambda q, k: {"k": k[[0, 0, 1]]},
    r"q has shape \[64\]": lambda q, k: {"q": q[0, 0, 0]},
    r"v has shape \[\]": lambda q, k: {"v": k[0, 0, 0, 0]},
    "q has 9 axes; the limit is 8": lambda q, k: {"q": q[None, None, None, None, None]},
    r"mask has shape \[70, 64\].*\[2, 4, 70, 150\]": lambda q, k: {"mask": q[0, 0] > 0},
    r"bias has shape \[3, 1, 1\]": lambda q, k: {"bias": q.new_zeros(3, 1, 1)},
    r"key_ranges has shape \[70, 3\]": lambda q, k: {"key_ranges": _ints(q, 70, 3)},
    r"key_ranges has shape \[2, 2\]": lambda q, k: {"key_ranges": _ints(q, 2, 2)},
    r"query_offsets? has shape \[3\]": lambda q, k: {"query_offset": _ints(q, 3)},
    r"alibi_slopes has shape \[2\]": lambda q, k: {"alibi_slopes": q.new_zeros(2)},
    r"sinks has shape \[2, 4\]": lambda q, k: {"sinks": q.new_zeros(2, 4)},
    "scale is nan": lambda q, k: {"scale": math.nan},
    "scale is inf": lambda q, k: {"scale": math.inf},
    "softcap is -1": lambda q, k: {"softcap": -1},
    "dropout_p is 1.5": lambda q, k: {"dropout_p": 1.5},
    "dropout_p is -0.1": lambda q, k: {"dropout_p": -0.1},
    "window has a left side of -1": lambda q, k: {"window": (-1, 0)},
    f"query_offset is {2**64}; .* 64 bits": lambda q, k: {"query_offset": 2**64},
    "k is on meta and q is on (cpu|cuda)": lambda q, k: {"k": k.to("meta")},
    "k is on (cpu|cuda:0) and q is on meta": lambda q, k: {"q": q.to("meta")},
}

BAD_TYPES = {
    "q is of type list": lambda q, k: {"q": [1.0]},
    "k is of type NoneType": lambda q, k: {"k": None},
    "mask is of type bool": lambda q, k: {"mask": True},
    "v is a torch.sparse_coo tensor": lambda q, k: {"v": k.to_sparse()},
    "q .*int32": lambda q, k: {"q": q.int(), "k": k.int(), "v": k.int()},
    "q has type torch.complex64": lambda q, k: {"q": q.to(torch.complex64)},
    "v .*float16": lambda q, k: {"v": k.half()},
    "mask .*float32.*bool": lambda q, k: {"mask": q.new_ones(1).float()},
    "bias .*bool": lambda q, k: {"bias": q.new_ones(1).bool()},
    "key_ranges .*float32.*int32": lambda q, k: {"key_ranges": _ints(q, 2).float()},
    "query_offsets? .*float32.*int32": lambda q, k: {"query_offset": _ints(q, 2).float()},
    "query_offset is of type float": lambda q, k: {"query_offset": 1.5},
    "scale is of type str": lambda q, k: {"scale": "1"},
    "scale is of type Tensor": lambda q, k: {"scale": torch.ones((), requires_grad=True)},
    "window is 128; expected a pair": lambda q, k: {"window": 128},
    "a side of window is of type float": lambda q, k: {"window": (1.0, None)},
}


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("message", [*BAD_VALUES, *BAD_TYPES])
def test_bad_argument(draw, message, needs_gradient):
    q, k, v = draw.qkv()
    arguments = {"q": q.requires_grad_(needs_gradient), "k": k, "v": v}
    attentile.attention(**arguments)  # what is remembered of a good call must not excuse a bad one
    arguments |= (BAD_VALUES | BAD_TYPES)[message](q, k)
    error = ValueError if message in BAD_VALUES else TypeError
    with pytest.raises(error, match=f"^attention: {message}"):
        attentile.attention(**arguments)


def test_a_call_works_after_a_failed_one(family, draw):
    q, k, v = draw.qkv()
    for _ in range(2):
        with pytest.raises(ValueError, match="tokens"):
            attentile.attention(q, k, v[:, :, 1:])
    check(family, q, k, v)


def test_unknown_kernel_family(draw, monkeypatch):
    monkeypatch.setenv("ATTENTILE_KERNEL", "abacus")
    with pytest.raises(ValueError, match=r"ATTENTILE_KERNEL.*abacus"):
        attentile.attention(*draw.qkv())


@pytest.mark.parametrize(
    ("message", "spoil"),
    [
        (r"gradient of out has shape \[2, 4, 69, 64\]", lambda out: out[:, :, 1:]),
        ("gradient of out .*float64", lambda out: out.double()),
    ],
)
def test_bad_gradient(draw, message, spoil):
    """Autograd would catch these first, so the operator is called by itself."""
    inputs = (*draw.qkv(), *[None] * 7)
    options = Options(scale=None, dropout_p=0.0, causal=False, query_offset=None)
    out, _, _, row_stats = torch.ops.attentile.attention(*inputs, *options)
    with pytest.raises((ValueError, TypeError), match=message):
        DENSE_BACKWARD.gradients(
            (*inputs, out, row_stats, spoil(out), None, None),
            (*options, False),
            [True] * 3 + [False] * 7,
        )


def test_a_causal_bias_is_not_read_as_numbers(draw):
    with pytest.raises(TypeError, match="bias is a CausalBias"):
        attentile.attention(*draw.qkv(6, 6), bias=causal_upper_left(6, 6))
