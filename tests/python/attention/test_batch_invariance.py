"""Under batch_invariant a sequence's results have the same bits alone and in any batch."""

import itertools
import math

import pytest
import torch

import attentile
from support.check import check
from support.families import HALF_TYPES, each_type
from support.step import Step, same_bits
from support.varlen import check_packed, packed

pytestmark = pytest.mark.also_unforced

INVARIANT = {"batch_invariant": True, "return_lse": True}
_OPTIONS = {
    "causal": {"causal": True},
    "window": {"causal": True, "window": (700, None), "softcap": 30.0},
}
each_option = pytest.mark.parametrize("options", _OPTIONS.values(), ids=_OPTIONS)


@each_option
@pytest.mark.parametrize("kind", ["plain", "float8", "latent"])
def test_over_a_cache(draw, set_threads, options, kind):
    sequences = [(1900, 1), (0, 100), (1200, 3), (1700, 40), (5, 1), (300, 1)]
    sizes = {"heads": (4, 1), "features": (576, 512)} if kind == "latent" else {}
    scales = (0.1, 0.2) if kind == "float8" else None
    step = Step(draw, sequences, scales=scales, latent=bool(sizes), **sizes)
    out, lse = step.check(batch_invariant=True, **options)
    set_threads(9)
    for item, keys in enumerate(step.totals):
        rows = step.tokens(item)
        alone = {"q": step.q[rows], "k": None, "v": None, "cache_lengths": draw.int32([keys])}
        alone |= {"page_table": step.table[item : item + 1, : -(-keys // 16)]} | options | INVARIANT
        own_out, own_lse = step.run(**alone, cu_seqlens_q=draw.int32([0, len(alone["q"])]))
        assert same_bits(own_out, out[rows]), item
        assert same_bits(own_lse, lse[:, rows]), item
        alone["q"] = alone["q"].transpose(0, 1)[None]
        assert same_bits(step.run(**alone, cu_seqlens_q=None)[0][0], own_out.transpose(0, 1)), item


@each_option
@pytest.mark.parametrize(("queries", "keys"), [(1, 2500), (20, 1900), (90, 90), (300, 400)])
@pytest.mark.parametrize("features", [64, 128])
def test_dense(family, draw, set_threads, options, queries, keys, features):
    q, k, v = draw.qkv(queries, keys, batch=(1,), features=features)
    set_threads(9)
    alone = check(family, q, k, v, **options, **INVARIANT)
    set_threads(1)
    copies = 80 if family.device == "cuda" else 2
    for batch in [(copies,), (2, 3)]:
        inputs = [x.expand(*batch, -1, -1, -1).clone() for x in (q, k, v)]
        if len(batch) > 1:  # axes that cannot be merged
            inputs[0] = inputs[0].transpose(0, 1).contiguous().transpose(0, 1)
        for result, name in zip(
            attentile.attention(*inputs, **options, **INVARIANT), alone, strict=False
        ):
            assert same_bits(result, alone[name].expand_as(result)), (batch, name)


@each_type((torch.float32, *HALF_TYPES))
@pytest.mark.parametrize("features", [64, 128])
@pytest.mark.parametrize("neighbours", [1.0, 300.0, math.nan])
def test_packed(family, draw, set_threads, dtype, features, neighbours):
    lengths = [37, 1, 200, 0, 75, 330, 2, 130]
    offsets = list(itertools.accumulate(lengths, initial=0))
    q, k, v = (draw.normal(offsets[-1], heads, features, dtype=dtype) for heads in (4, 2, 2))
    spans = [slice(*ends) for ends in itertools.pairwise(offsets)]
    for span, x in itertools.product(spans[1::2], (q, k, v)):
        x[span] *= neighbours
    options = {"causal": True} | INVARIANT
    with family.skip_if_declined():
        out, lse = attentile.attention_varlen(q, k, v, *[draw.int32(offsets)] * 2, **options)
    set_threads(5)
    for span in spans[:: 1 if neighbours == 1 else 2]:
        length = span.stop - span.start
        bounds = {"max_seqlen_q": length, "max_seqlen_k": length}
        own_out, own_lse = attentile.attention_varlen(
            q[span], k[span], v[span], *[draw.int32([0, length])] * 2, **bounds, **options
        )
        assert same_bits(own_out, out[span]), span
        assert same_bits(own_lse, lse[:, span]), span


@pytest.mark.parametrize("lengths", [[1, 150, 2, 97], [1, 1]], ids=str)
def test_packed_results_and_gradients_are_accurate(family, draw, lengths):
    slopes = draw.normal(4, dtype=torch.float32).abs() / 8
    arguments = packed(draw, lengths, [n + 110 for n in lengths], slack=(3, 1))
    with family.skip_if_declined():
        check_packed(*arguments, causal=True, alibi_slopes=slopes, batch_invariant=True)
