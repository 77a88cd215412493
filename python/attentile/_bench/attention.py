"""The benchmark's cases of softmax attention, with their peers and their reference."""

import contextlib
import functools
import math
import os
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from attentile import attention
from attentile._bench.calls import BACKENDS, PACKAGES, built_once, imported, with_tokens_first
from attentile._bench.case import BACKWARD, FORWARD, OURS, Case, Contender, Reference, words
from attentile._bench.floor import FLOOR, memory_floor

_BLOCK_ELEMENTS = 1 << 24
_CHECKED_QUERIES = 512  # short sequences are checked until they add up to this many
_COUNTED_QUERIES = 512  # a mask's visible share is counted on about this many

DENSE_GPU_PEERS = ("deterministic", "cudnn", "flash", "efficient", *PACKAGES)

# The order in memory. "fused" is one [B, L, Hq + 2 Hkv, D] buffer, as a single projection leaves.
Layout = Literal["BHLD", "BLHD", "LBHD", "BHDL", "fused"]


@dataclass(frozen=True)
class Mask:
    """`keeps(batch, head, query, key)` is a mask_mod of FlexAttention's."""

    name: str
    keeps: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class AttentionCase(Case):
    """At most one of `causal`, `mask` and `bias` is given, as PyTorch's back ends need."""

    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    features: int
    value_features: int | None = None  # by default, `features`
    causal: bool = False  # the last query sees the last key
    window: int | None = None  # a causal query sees this many keys
    mask: Mask | None = None  # a bool [B, 1, L, S], or [B, 1, 1, S] if it ignores the query
    bias: Literal["fixed", "learned"] | None = None  # [1, H, L, S]
    softcap: float | None = None
    dropout: float = 0.0
    spread: float = 1  # multiplies the queries, and so the logits
    layout: Layout = "BHLD"
    kernel: str | None = None  # the family that attentile is forced to use
    peers: Sequence[str] = ("pytorch",)
    passes: Sequence[str] = (FORWARD, BACKWARD)
    groups: Sequence[str] = ("all",)

    @property
    def label(self) -> str:
        return words(
            f"{self.type_name} B{self.batch} H{self.heads}/{self.key_heads} L{self.queries}",
            self.keys != self.queries and f"S{self.keys}",
            f"D{self.features}" + (f"/{self.value_features}" if self.value_features else ""),
            self.causal and "causal",
            self.window and f"window {self.window}",
            self.mask and self.mask.name,
            self.bias and f"{self.bias} bias",
            self.softcap and f"softcap {self.softcap:g}",
            self.dropout and f"dropout {self.dropout:g}",
            self.spread != 1 and f"queries x{self.spread:g}",
        )

    @property
    def _value_features(self) -> int:
        return self.value_features or self.features

    @functools.cached_property
    def operations(self) -> float:
        visible, step = 1.0, math.ceil(self.queries / _COUNTED_QUERIES)
        queries = torch.arange(step // 2, self.queries, step)
        if self.mask or self.window:
            kept = self._kept(self.mask, queries) if self.mask else self._band(queries)
            visible = int(kept.count_nonzero()) / kept.numel()
        elif self.causal:
            visible = 1 - self.queries / self.keys / 2
        scores = self.batch * self.heads * self.queries * self.keys * visible
        return 2 * scores * (self.features + self._value_features)

    @property
    def noise(self) -> float:
        """Dropout multiplies each weight by a random number with this standard deviation."""
        return math.sqrt(self.dropout / (1 - self.dropout))

    def _kept(self, mask: Mask, queries: Tensor) -> Tensor:
        item, head, key = (
            torch.arange(size, device=queries.device) for size in (self.batch, 1, self.keys)
        )
        keeps = mask.keeps(item[:, None, None, None], head, queries[:, None], key)
        return keeps.expand(self.batch, 1, -1, self.keys).contiguous()

    def _band(self, queries: Tensor) -> Tensor:
        """Which keys these queries of a causal case see."""
        last = (queries + (self.keys - self.queries))[:, None]
        keys = torch.arange(self.keys, device=queries.device)
        return (keys <= last) & (keys > last - (self.window or self.keys))

    def _matrices(self, device: torch.device, heads: int, tokens: int, features: int) -> Tensor:
        order = "BLHD" if self.layout == "fused" else self.layout
        sizes = {"B": self.batch, "H": heads, "L": tokens, "D": features}
        drawn = self.normal(device, *(sizes[axis] for axis in order))
        return drawn.permute([order.index(axis) for axis in "BHLD"])

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        """The inputs are q, k, v, and then the mask or the bias if there is one."""
        matrices = functools.partial(self._matrices, device)
        if self.layout == "fused":
            heads = [self.heads, self.key_heads, self.key_heads]
            q, k, v = matrices(sum(heads), self.queries, self.features).split(heads, dim=1)
        else:
            k = matrices(self.key_heads, self.keys, self.features)
            v = matrices(self.key_heads, self.keys, self._value_features)
            q = matrices(self.heads, self.queries, self.features)
        inputs = [each.detach().requires_grad_() for each in (q.detach().mul_(self.spread), k, v)]
        if self.mask:
            inputs.append(self._kept(self.mask, torch.arange(self.queries, device=device)))
        if self.bias:
            bias = self.normal(device, 1, self.heads, self.queries, self.keys)
            inputs.append(bias.requires_grad_(self.bias == "learned"))
        return inputs

    def gradient(self, inputs: Sequence[Tensor]) -> Tensor:
        return self._matrices(inputs[0].device, self.heads, self.queries, self._value_features)

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        """Ours, then those of the case's peers that are installed and have this pass."""
        variables = {"ATTENTILE_KERNEL": self.kernel} if self.kernel else {}
        forced = functools.partial(mock.patch.dict, os.environ, variables)
        yield Contender(OURS, self._ours(deterministic=False), forced)
        for name in self.peers:
            if name == "deterministic":
                if pass_name == BACKWARD:
                    yield Contender(name, self._ours(deterministic=True), forced, mode=True)
            elif name == FLOOR:
                yield memory_floor(pass_name)
            elif name == "unfused":
                yield Contender(name, self._unfused)
            elif name == "flex":
                yield Contender(name, built_once(self._flex))
            elif name not in PACKAGES:
                setting = contextlib.nullcontext if name == "pytorch" else BACKENDS[name]
                yield Contender(name, built_once(functools.partial(self._pytorch, name)), setting)
            elif peer := imported(PACKAGES[name], "flash_attn_func"):
                yield Contender(name, with_tokens_first(peer, **self.flash_options))

    @property
    def flash_options(self) -> dict[str, Any]:
        """Only those that are used, since each release of FlashAttention lacks some."""
        window = self.window and (self.window - 1, 0)
        options = {"window_size": window, "softcap": self.softcap, "dropout_p": self.dropout}
        return {"causal": self.causal} | {name: value for name, value in options.items() if value}

    def _ours(self, deterministic: bool) -> Callable[..., Tensor]:
        attend = functools.partial(
            attention,
            causal=self.causal,
            window=(self.window - 1, 0) if self.window else None,
            softcap=self.softcap,
            dropout_p=self.dropout,
            deterministic=deterministic,
        )
        if self.mask:
            return lambda q, k, v, mask: attend(q, k, v, mask=mask)
        if self.bias:
            return lambda q, k, v, bias: attend(q, k, v, bias=bias)
        return attend

    def _pytorch(self, backend: str, q: Tensor, *_: Tensor) -> Callable[..., Tensor]:
        """Makes the copies that a back end needs before it accepts the call, as its users must."""
        if self.softcap:
            raise ValueError("scaled_dot_product_attention has no softcap")
        band: Tensor | None = None
        if self.window:
            band = self._band(torch.arange(self.queries, device=q.device))
        elif self.causal and self.queries != self.keys:
            band = causal_lower_right(self.queries, self.keys)
        group = self.heads // self.key_heads
        repeats = group > 1 and backend == "efficient"
        attend = functools.partial(
            torch.nn.functional.scaled_dot_product_attention,
            dropout_p=self.dropout,
            is_causal=self.causal and band is None,
            enable_gqa=group > 1 and not repeats,
        )

        def call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = band) -> Tensor:
            if repeats:
                k, v = (each.repeat_interleave(group, dim=1) for each in (k, v))
            if self.layout == "BHDL" and backend != "math":
                q, k, v = (each.contiguous() for each in (q, k, v))
            return attend(q, k, v, mask)

        return call

    def _unfused(self, q: Tensor, k: Tensor, v: Tensor, *mask_or_bias: Tensor) -> Tensor:
        """The formula in the case's own type, as models with a softcap write it."""
        if self.heads != self.key_heads:
            k, v = (each.repeat_interleave(self.heads // self.key_heads, dim=1) for each in (k, v))
        weights = self._weights(slice(0, self.queries), q, k, *mask_or_bias)
        return torch.nn.functional.dropout(weights, self.dropout) @ v

    def _flex(self, q: Tensor, *_: Tensor) -> Callable[..., Any]:
        """Compiled, with its block mask built beforehand."""
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        torch.compiler.reset()  # or the cases together would pass the limit on recompiling
        compiled = torch.compile(flex_attention, fullgraph=True, dynamic=False)
        keeps = self.mask.keeps if self.mask else lambda item, head, query, key: key <= query
        blocks = create_block_mask(keeps, self.batch, None, self.queries, self.keys, q.device)
        options: dict[str, Any] = {"block_mask": blocks, "enable_gqa": self.heads != self.key_heads}
        if cap := self.softcap:
            options["score_mod"] = lambda score, *_: cap * torch.tanh(score / cap)
        return lambda q, k, v, *_: compiled(q, k, v, **options)

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        """Covers one key head and the query heads that share it."""
        choice = random.Random(self.label)
        item, head = choice.randrange(self.batch), choice.randrange(self.key_heads)
        group = self.heads // self.key_heads
        items = slice(max(item - _CHECKED_QUERIES // self.queries, 0), item + 1)
        # A mask differs between sequences, and the gradient of a bias is a sum over them.
        items = slice(None) if self.mask or self.bias else items
        of_queries = (items, slice(head * group, (head + 1) * group))
        of_keys = (items, slice(head, head + 1))
        places: list[Any] = [of_queries, of_keys, of_keys, of_queries if self.bias else ...]

        samples = []
        for tensor, place in zip(inputs, places, strict=False):
            sample = tensor.detach()[place]
            sample = sample.double() if sample.is_floating_point() else sample
            samples.append(sample.requires_grad_(tensor.requires_grad and grad_out is not None))

        q, k, v, *mask_or_bias = samples
        blocks = []
        step = max(_BLOCK_ELEMENTS // (len(q) * group * self.keys), 1)
        for start in range(0, self.queries, step):
            rows = slice(start, min(start + step, self.queries))
            # The heads of a group become rows, so that k and v are not repeated for them.
            weights = self._weights(rows, q, k, *mask_or_bias)
            out = (weights.flatten(1, 2) @ v[:, 0]).unflatten(1, (group, -1))
            if grad_out is not None:
                out.backward(grad_out[of_queries][:, :, rows].double())
            blocks.append(out.detach())

        expected: list[tuple[Any, Any]] = [(of_queries, torch.cat(blocks, dim=2))]
        if grad_out is not None:
            expected = [
                (at, x.grad) for at, x in zip(places, samples, strict=False) if x.requires_grad
            ]
        return lambda results: ((x[at], y) for x, (at, y) in zip(results, expected, strict=True))

    def _weights(self, rows: slice, q: Tensor, k: Tensor, *mask_or_bias: Tensor) -> Tensor:
        scores = torch.einsum("bhld,bhsd->bhls", q[:, :, rows] / math.sqrt(self.features), k)
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        if self.bias:
            scores = scores + mask_or_bias[0][:, :, rows]
        if self.mask:
            mask = mask_or_bias[0].expand(-1, -1, self.queries, -1)
            scores = scores.masked_fill(~mask[:, :, rows], -math.inf)
        if self.causal:
            band = self._band(torch.arange(rows.start, rows.stop, device=q.device))
            scores = scores.masked_fill(~band, -math.inf)
        return scores.softmax(dim=-1)
