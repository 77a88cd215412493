"""The oracle of sparse.select, and the ways to compare with it."""

import math

import torch

from attentile.sparse import select
from support.poison import poisoned_allocations


def exact_scores(q, k, weights, scale=1.0):
    q, k, weights = (x.double() for x in (q, k, weights))
    products = q @ k[..., None, :, :].mT
    return ((scale * products).relu() * weights[..., None]).sum(-3)


def visible_keys(scores, causal=False, query_offset=None, key_ranges=None):
    queries, keys = scores.shape[-2:]
    i, j = (torch.arange(size, device=scores.device) for size in (queries, keys))
    visible = torch.ones_like(scores, dtype=torch.bool)
    if isinstance(query_offset, torch.Tensor):
        query_offset = query_offset[..., None, None]
    if causal:
        visible &= j - i[:, None] <= (keys - queries if query_offset is None else query_offset)
    if key_ranges is not None:
        visible &= (key_ranges[..., :1] <= j) & (j < key_ranges[..., 1:])
    return visible


def best_keys(scores, visible, top_k):
    """Row by row: the visible keys, sorted stably with NaN first and then by falling score."""
    rows = math.prod(scores.shape[:-1])
    result = torch.full((rows, top_k), -1, dtype=torch.int32)
    scores, visible = (x.cpu().reshape(rows, x.shape[-1]) for x in (scores, visible))
    for row in range(rows):
        keys = visible[row].nonzero()[:, 0]
        own = scores[row, keys]
        numbers = ~own.isnan()
        ranked = torch.cat([keys[~numbers], keys[numbers][(-own[numbers]).argsort(stable=True)]])
        best = ranked[:top_k].sort().values
        result[row, : len(best)] = best
    return result


def run_select(*inputs, **options):
    with poisoned_allocations():
        found = select(*inputs, **options)
    assert found.dtype == torch.int32
    return found


def check_exactly(q, k, weights, top_k, scale=1.0, **hiding):
    """For inputs whose scores involve no rounding."""
    found = run_select(q, k, weights, top_k, scale=scale, **hiding)
    scores = exact_scores(q, k, weights, math.copysign(scale != 0, scale))
    assert found.shape == (*scores.shape[:-1], top_k)
    expected = best_keys(scores, visible_keys(scores, **hiding), top_k)
    torch.testing.assert_close(found.cpu().view_as(expected), expected, rtol=0, atol=0)
    return found


def assert_nearly_best(found, scores, visible, slack):
    """No key that was left out beats a kept one by more than its row's slack."""
    keys, top_k = scores.shape[-1], found.shape[-1]
    listed = torch.arange(top_k, device=found.device) < visible.sum(-1, keepdim=True)
    assert torch.equal(found != -1, listed)
    assert (found.diff() > 0)[listed[..., 1:]].all()
    kept = visible.new_zeros(*scores.shape[:-1], keys + 1)
    kept = kept.scatter(-1, found.long().where(listed, keys), True)[..., :keys]
    assert not (kept & ~visible).any()
    worst_kept = scores.where(kept, math.inf).amin(-1)
    best_left = scores.where(visible & ~kept, -math.inf).amax(-1)
    assert (best_left <= worst_kept + slack).all()


def check_closely(q, k, weights, top_k, scale=1.0, **hiding):
    """Sums are float32's in every narrower type too, so one tolerance serves them all."""
    found = run_select(q, k, weights, top_k, scale=scale, **hiding)
    scores = exact_scores(q, k, weights, scale)
    visible = visible_keys(scores, **hiding)
    sizes = exact_scores(q, k, weights.abs(), scale).where(visible, 0).amax(-1)
    assert_nearly_best(found, scores, visible, sizes * (1e-14 if q.itemsize == 8 else 2e-6))
    return found


def whole_numbers(draw, heads, queries, keys, features, batch=()):
    """q, k and weights whose scores are exact in any type and any order, and are often tied."""
    shapes = (heads, queries, features), (keys, features), (heads, queries)
    return [draw.integers(-3, 4, *batch, *shape).to(draw.dtype) for shape in shapes]


def scored_as(draw, scores):
    """Inputs for one query that give these scores, which must be sums of three bfloat16 numbers."""
    rest, parts = scores.float(), []
    for _ in range(3):
        parts.append(rest.bfloat16().float())
        rest = rest - parts[-1]
    k = torch.nn.functional.pad(torch.stack(parts, -1), (0, 5))
    q = torch.tensor([1.0, -1.0])[:, None, None].expand(2, 1, 8)
    return [x.to(draw.device, draw.dtype) for x in (q, k, q[..., 0])]
