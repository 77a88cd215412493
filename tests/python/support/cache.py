"""Builds caches that hold NaN wherever no token is, and holds calls over them to the oracle."""

import math
import random

import torch

import attentile
from support.check import check


def same(a, b):
    return torch.equal(a.isnan(), b.isnan()) and torch.equal(a.nan_to_num(), b.nan_to_num())


class Caches:
    """The first `lengths` tokens of dense `k` and `v`. Pages are in random order, with spares."""

    def __init__(self, k, v, lengths, page_size=None, layout=lambda tensor: tensor):
        self.dense, self.page_size, self.table = (k, v), page_size, None
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=k.device)
        batch, _, capacity, _ = k.shape
        if page_size:
            self._pages = batch * capacity // page_size + 2
            order = random.Random(0).sample(range(self._pages), self._pages - 2)
            self.table = self.lengths.new_tensor(order).view(batch, capacity // page_size)
        self.k, self.v = (layout(each) for each in self.holding(self.lengths))

    def holding(self, lengths):
        """What the two caches should be at these lengths."""
        keys = torch.arange(self.dense[0].shape[2], device=lengths.device)
        past = (keys >= lengths[:, None])[:, None, :, None]
        return [self._paged(each.masked_fill(past, math.nan)) for each in self.dense]

    def _paged(self, dense):
        if not self.page_size:
            return dense
        pool = dense.new_full(
            (self._pages, dense.shape[1], self.page_size, dense.shape[3]), math.nan
        )
        pool[self.table.long()] = dense.unflatten(2, (-1, self.page_size)).transpose(1, 2)
        return pool

    def next_tokens(self, count):
        """The keyword arguments that append each sequence's next tokens."""
        starts = list(enumerate(self.lengths.tolist()))
        return {
            name: torch.stack([each[item, :, first : first + count] for item, first in starts])
            for name, each in zip("kv", self.dense, strict=True)
        }

    def attend(self, q, function=attentile.attention_with_cache, **keywords):
        return function(q, self.k, self.v, self.lengths, **{"page_table": self.table} | keywords)


def check_cache(family, q, caches, appended=0, *, large_logits=False, allocates=True, **options):
    """Checks the results, and that the caches have the new tokens and no other change."""
    before = caches.lengths.clone()
    totals = before + appended
    new = caches.next_tokens(appended) if appended else {}
    ranges = torch.stack([torch.zeros_like(totals), totals], -1)[:, None, None]
    if (given := options.get("key_ranges")) is not None:
        ranges = torch.minimum(given, totals[:, None, None, None])
    dense = {"causal": True, "query_offset": totals - q.shape[2]} | options | {"key_ranges": ranges}
    dense.pop("function", None)
    dense.pop("page_table", None)

    results = check(
        family,
        q,
        *caches.dense,
        function=lambda *_, **__: caches.attend(q, **new, **options),
        wanted=[],
        large_logits=large_logits,
        allocates=allocates,
        **dense,
    )
    assert results is not None, "no family declines a call over a cache"
    assert torch.equal(caches.lengths, before)
    assert all(map(same, (caches.k, caches.v), caches.holding(totals))), "a cache is wrong"
    return results
