"""Other tests accept a GPU family's refusal, so these make sure that it is the exception."""

import pytest
import torch

import attentile
from support.check import check

pytestmark = [pytest.mark.also_unforced, pytest.mark.also_unfused]


def test_every_family_takes_the_usual_options_in_both_passes(family, draw):
    q, k, v = draw.qkv(40, 40, features=64)
    options = {"causal": True, "softcap": 30.0, "bias": draw.normal(40, 40), "return_weights": True}
    results = check(family, q, k, v, through=("out",), **options)
    assert results is not None


def test_only_forced_hopper_kernels_decline_float32(family, draw):
    inputs = [each.to(torch.float32) for each in draw.qkv(40, 40, features=64)]
    if family.kernel != "sm90":
        assert check(family, *inputs) is not None
        return
    with pytest.raises(NotImplementedError, match="q is float32") as caught:
        attentile.attention(*inputs)
    assert family.declined(caught.value)
