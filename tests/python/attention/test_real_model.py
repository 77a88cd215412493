"""Activations of a trained model, whose logits are large and whose keys have outliers."""

import pytest

from support import real_model
from support.check import check
from support.families import ALL_TYPES, each_type


@pytest.mark.slow
@each_type(ALL_TYPES[:3])
@pytest.mark.parametrize("layer", real_model.LAYERS)
def test_captured_activations_meet_the_accuracy_rule(family, layer, dtype):
    q, k, v = (each.to(family.device, dtype) for each in real_model.captured()[layer])
    check(family, q, k, v, causal=True, large_logits=True)
