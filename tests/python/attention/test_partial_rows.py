"""The backward pass over some of each row's keys, which ring attention is built on."""

import math

import pytest
import torch

from attentile._attention.arguments import Inputs, Options
from attentile._attention.operations import DENSE_BACKWARD
from support.accuracy import assert_accurate
from support.check import results_and_gradients
from support.oracle import formula

pytestmark = [pytest.mark.also_unforced, pytest.mark.also_unfused]


@pytest.mark.parametrize("hidden", [0.0, math.nan])
def test_shares_add_up_to_the_gradients(family, draw, hidden):
    """The first query sees one key of the second block, whose weight is not 1."""
    q, k, v = draw.qkv(40, 80, batch=(1,), heads=(2, 1))
    mask = torch.arange(80, device=family.device) != 50
    grad_out = draw.like(q)
    arguments = {"q": q, "k": k, "v": v, "mask": mask, "causal": True}
    whole = results_and_gradients(formula, arguments, {"out": grad_out}, wide=True)
    row_stats = torch.stack([whole["lse"], torch.zeros_like(whole["lse"])], -1).float()
    v[..., 50, :] = hidden

    shares = []
    for first in (0, 40):
        keys = slice(first, first + 40)
        inputs = Inputs(q, k[..., keys, :], v[..., keys, :], mask=mask[keys])
        options = (*Options(None, 0.0, True, 40 - first), True)
        given = (whole["out"].to(q.dtype), row_stats, grad_out, None, None)
        needed = [name in "qkv" for name in Inputs._fields]
        shares.append(DENSE_BACKWARD.gradients((*inputs, *given), options, needed)[:3])
    dq, dk, dv = zip(*shares, strict=True)
    assert_accurate("dq", sum(dq), whole["dq"], gradient=True)
    assert_accurate("dk", torch.cat(dk, -2), whole["dk"], gradient=True)
    assert_accurate("dv", torch.cat(dv, -2), whole["dv"], gradient=True)
