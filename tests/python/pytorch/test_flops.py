"""FlopCounterMode."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import attentile
from support.operations import OPERATIONS, WITHOUT_BACKWARD, arguments_of
from support.tensors import leaves

pytestmark = pytest.mark.per_device


def _flops(function):
    with FlopCounterMode(display=False) as counter:
        result = function()
    return counter.get_total_flops(), result


def test_attention_counts_as_pytorchs_does(draw):
    q, k, v = leaves(*draw.normal(3, 2, 3, 40, 16))
    forward, out = _flops(lambda: attentile.scaled_dot_product_attention(q, k, v))
    assert forward == 614_400
    assert _flops(out.sum().backward)[0] == 614_400 * 5 // 2
    outlines = [x.to("meta") for x in (q, k, v)]
    assert _flops(lambda: functional.scaled_dot_product_attention(*outlines))[0] == forward


def test_a_tangent_has_five_products_more(draw):
    qkv = tuple(draw.normal(3, 2, 3, 40, 16))
    assert _flops(lambda: torch.func.jvp(attentile.attention, qkv, qkv))[0] == 614_400 * 7 // 2


# Multiply-adds of the forward pass, and how many times as many the backward pass has.
_SOFTMAX = 2 * 2 * 6 * 6 * 32, 2.5
_PACKED = 2 * (5 * 5 + 7 * 7) * 32, 2.5
_CACHED = 2 * 6 * (7 + 8) * 32, 0
_LINEAR = 2 * 2 * 6 * 2 * 16 * 16, 2
_COUNTS = {
    **dict.fromkeys(("attention", "sdpa", "flash", "flash-packed"), _SOFTMAX),
    **dict.fromkeys(("varlen", "flash-varlen"), _PACKED),
    **dict.fromkeys(("cache", "flash-cache"), _CACHED),
    **dict.fromkeys(("linear", "linear-by-feature", "fast-transformers"), _LINEAR),
    **dict.fromkeys(("scores", "triangular", "blas"), (2 * 6 * 6 * 16, 2)),
    **dict.fromkeys(("csr-from-dense", "csr-to-dense", "csr-to", "csr-through-torch"), (0, 0)),
    **dict.fromkeys(("vnm-from-dense", "vnm-to"), (0, 0)),
    "sparse-attention": (_SOFTMAX[0] // 2, 2.5),
    "select": (2 * 2 * 6 * 6 * 16, 0),
    "merge": (2 * 2 * 6 * 16, 2),
    "recurrent": (_LINEAR[0] // 6, 2),
    "delta": (_LINEAR[0] * 3 // 2, 2),
    "delta-states": (_LINEAR[0] * 3 // 2, 0),
    "batched": (2 * 3 * 6 * 6 * 16, 2),
    "csr-dense": (24 * 8, 2),
    "csr-csr": (24, 2),  # no column of an item has two entries
    "vnm-dense": (2 * 16 * 8 * 8, 2),
    "dense-vnm": (2 * 6 * 16 * 8, 2),
    "sparse-scores": (2 * 6 * 6 * 16, 1),  # half of the scores are kept
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_operation_in_both_passes(draw, operation):
    tensors = {name: x.requires_grad_() for name, x in arguments_of(operation, draw).items()}
    products, backward = _COUNTS[operation]
    forward, out = _flops(lambda: OPERATIONS[operation][0](**tensors))
    assert forward == 2 * products
    if out.requires_grad and operation not in WITHOUT_BACKWARD:
        assert _flops(out.sum().backward)[0] == forward * backward


@pytest.mark.slow
@pytest.mark.per_device("cpu")
def test_importing_attentile_loads_none_of_pytorchs_heavy_parts(family):
    program = """
import sys, torch
before = set(sys.modules)
import attentile
heavy = ("torch.distributed.tensor", "torch.utils.flop_counter", "torch._dynamo", "triton", "sympy")
assert not [name for name in heavy if name in sys.modules and name not in before]
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    attentile.attention(*torch.ones(3, 2, 3, 40, 16))
assert counter.get_total_flops() == 614400
"""
    subprocess.run([sys.executable, "-c", program], check=True)
