"""The models of transformers that list the keys of each query."""

from unittest import mock

import pytest
import torch

import attentile

transformers = pytest.importorskip("transformers")
attentile.register_transformers()

from attentile._transformers import layer  # noqa: E402
from attentile._transformers.lazy_mask import LazyMask  # noqa: E402
from attentile._transformers.selection import Selection  # noqa: E402
from attentile._transformers.visibility import Visibility  # noqa: E402
from support import sweep, tiny_models  # noqa: E402

pytestmark = pytest.mark.per_device

FIRST = ("deepseek_v32", "minimax_m3_vl_text")
OTHERS = ("glm_moe_dsa", "axk2", "hy_v4", "glm5_next", "qwen4_text", "qwen4_exp_text")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in FIRST else [pytest.mark.long])
        for name in FIRST + OTHERS
        if name in tiny_models.TYPES
    ],
)
@pytest.mark.parametrize("route", ["lists", "mask"])
def test_either_route_gives_eagers_results(family, monkeypatch, name, route):
    if route == "mask":
        monkeypatch.setattr(Selection, "beats_a_mask", lambda *_: False)
    trials = ("left", "dynamic cache")
    with (
        mock.patch.object(layer, "sparse_attention", wraps=layer.sparse_attention) as calls,
        mock.patch.object(Selection, "mask", autospec=True, side_effect=Selection.mask) as masks,
    ):
        outcome = sweep.compare(name, family.device, trials)
    assert (outcome.verdict, tuple(outcome.errors)) == ("right", trials), outcome.detail
    if name in FIRST:
        assert (calls.called, masks.called) == (route == "lists", route == "mask")


def test_lists_in_place_of_a_mask_can_still_be_read(draw):
    selection = Selection.of(draw.int32([[[[0, -1], [2, 1]], [[1, 1], [7, 0]]]]))
    outline = draw.normal(1).expand(1, 2, 2, 3)
    mask = LazyMask.of(outline, Visibility(selection=selection)).repeat_interleave(2, dim=1)
    assert (mask.shape, mask.written) == ((1, 4, 2, 3), None)
    first, second = [[1, 0, 0], [0, 1, 1]], [[0, 1, 0], [1, 0, 0]]
    assert (mask == 0).int().tolist() == [[first, first, second, second]]
    assert mask.to(torch.float64).shape == (1, 4, 2, 3)
