"""A server's step: packed queries of mixed lengths, over caches that are NaN elsewhere."""

import itertools
import math

import torch

import attentile
from support.accuracy import assert_accurate
from support.cache import Caches
from support.oracle import formula
from support.poison import poisoned_allocations

FLOAT8 = torch.float8_e4m3fn
_OF_SEQUENCES = {"query_offset": 1, "alibi_slopes": 2}  # their axes, if they have one for those
_OF_TOKENS = ("mask", "bias", "key_ranges")


def quantized(x, scale):
    """`x` is [batch, heads, tokens, features]."""
    return (x.float() / _of_heads(scale, x)).clamp(-448, 448).to(FLOAT8)


def _of_heads(scale, like):
    return torch.as_tensor(scale, dtype=torch.float32, device=like.device).reshape(-1, 1, 1)


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(*(x.contiguous().view(torch.uint8) for x in (a, b)))


class Step:
    """`sequences` has each one's (cached tokens, queries). The queries' own keys get appended.

    With `scales`, a pair, the caches are float8. With `latent`, the values are a view of the keys.
    """

    def __init__(
        self,
        draw,
        sequences,
        *,
        page_size=16,
        heads=(4, 2),
        features=64,
        dtype=None,
        scales=None,
        latent=False,
        spare=(0, 0),
    ):
        self.sequences, self.latent, self.page_size = sequences, latent, page_size
        self.scales = (
            {} if scales is None else dict(zip(("k_scale", "v_scale"), scales, strict=True))
        )
        unit = page_size or 1
        capacity = -(-max([1, *map(sum, sequences)]) // unit) * unit
        _, k, v = draw.qkv(
            0, capacity, batch=(len(sequences),), heads=heads, features=features, dtype=dtype
        )
        self.dense = (k, k[..., : v.shape[-1]] if latent else v)
        self.offsets = list(itertools.accumulate([n for _, n in sequences], initial=spare[0]))
        self.cu_seqlens = draw.int32(self.offsets)

        def packed(parts, like):
            padding = [like.new_full((n, *like.shape[1::2]), math.nan) for n in spare]
            return torch.cat([padding[0], *parts, padding[1]])

        q = draw.normal(self.offsets[-1] - spare[0], heads[0], k.shape[-1], dtype=dtype)
        self.q = packed([q], k.new_empty(0, heads[0], 0, k.shape[-1]))
        self.new = {
            name: packed(
                [x[i, :, at : at + n].transpose(0, 1) for i, (at, n) in enumerate(sequences)], x
            )
            for name, x in zip("k" if latent else "kv", self.dense, strict=False)
        }
        self.stored = self.dense
        if scales is not None:
            self.stored = [quantized(x, s).float() for x, s in zip(self.dense, scales, strict=True)]
        self._caches = Caches(*self.stored, [length for length, _ in sequences], page_size)
        self.lengths, self.table = self._caches.lengths, self._caches.table
        self.k_cache, self.v_cache = self.holding(self.lengths)

    def holding(self, lengths):
        k, v = (x.to(FLOAT8) if self.scales else x for x in self._caches.holding(lengths))
        return k, k[..., : v.shape[-1]] if self.latent else v

    def holds(self, lengths):
        caches = (self.k_cache, self.v_cache)
        return all(map(same_bits, caches, self.holding(self.lengths.new_tensor(lengths))))

    @property
    def totals(self):
        return [sum(each) for each in self.sequences]

    def tokens(self, item):
        return slice(*self.offsets[item : item + 2])

    def run(self, function=attentile.attention_with_cache, **changes):
        arguments = {
            "q": self.q,
            "k_cache": self.k_cache,
            "v_cache": self.v_cache,
            "cache_lengths": self.lengths,
            "page_table": self.table,
            "cu_seqlens_q": self.cu_seqlens,
        }
        return function(**arguments | self.new | self.scales | changes)

    def expected(self, **options):
        """out and lse in float64, from the numbers that the caches should hold."""
        scales = self.scales.values() or (1, 1)
        k, v = (x.double() * _of_heads(s, x) for x, s in zip(self.stored, scales, strict=True))
        out = k.new_zeros(*self.q.shape[:2], v.shape[-1])
        lse = k.new_full(self.q.shape[1::-1], -math.inf)
        for item, keys in enumerate(self.totals):
            rows, own = self.tokens(item), {"causal": True} | options
            for name, value in options.items():
                if name in _OF_TOKENS:
                    own[name] = value[..., rows, : 2 if name == "key_ranges" else keys]
                elif torch.is_tensor(value) and value.dim() == _OF_SEQUENCES.get(name):
                    own[name] = value[item]
            q = self.q[rows].double().transpose(0, 1)
            results = formula(q, k[item, :, :keys], v[item, :, :keys], **own)
            out[rows], lse[:, rows] = results["out"].transpose(0, 1), results["lse"]
        return out, lse

    def check(self, function=attentile.attention_with_cache, allocates=True, **options):
        """Checks the results, and that the caches have the new tokens and no other change."""
        with poisoned_allocations(expected=allocates):
            out, lse = self.run(function, return_lse=True, **options)
        expected_out, expected_lse = self.expected(**options)
        assert out.dtype == self.q.dtype
        assert_accurate("lse", lse, expected_lse, out.dtype)
        # One long sequence must not hide a short one's error.
        for item in range(len(self.sequences)):
            assert_accurate("out", out[self.tokens(item)], expected_out[self.tokens(item)])
        assert not out[: self.offsets[0]].any()
        assert not out[self.offsets[-1] :].any()
        assert self.holds(self.totals), "a cache is wrong"
        return out, lse
