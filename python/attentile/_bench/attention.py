"""The benchmark's cases of softmax attention, with their peers and their reference."""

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

from attentile import attention
from attentile._bench.calls import BACKENDS, built_once, imported, with_tokens_first
from attentile._bench.case import BACKWARD, FORWARD, OURS, Case, Contender, Reference, words

_PACKAGES = {"flash-attn-2": "flash_attn", "flash-attn-3": "flash_attn_interface"}
_BLOCK_ELEMENTS = 1 << 24

DENSE_GPU_PEERS = ("deterministic", *BACKENDS, *_PACKAGES)


@dataclass(frozen=True)
class Mask:
    """`keeps(batch, head, query, key)` is a mask_mod of FlexAttention's."""

    name: str
    keeps: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class AttentionCase(Case):
    """A causal case has as many queries as keys, so that all libraries mean the same by it."""

    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    features: int
    causal: bool = False
    mask: Mask | None = None  # given as a dense bool [B, 1, L, S]
    bias: Literal["fixed", "learned"] | None = None  # [1, H, L, S]; not together with a mask
    token_major: bool = False  # [B, L, H, D] in memory
    kernel: str | None = None  # the family that attentile is forced to use
    peers: Sequence[str] = ("pytorch",)
    passes: Sequence[str] = (FORWARD, BACKWARD)
    groups: Sequence[str] = ("all",)

    @property
    def label(self) -> str:
        return words(
            f"{self.type_name} B{self.batch} H{self.heads}/{self.key_heads} L{self.queries}",
            self.keys != self.queries and f"S{self.keys}",
            f"D{self.features}",
            self.causal and "causal",
            self.mask and self.mask.name,
            self.bias and f"{self.bias} bias",
        )

    @functools.cached_property
    def operations(self) -> float:
        visible = 0.5 if self.causal else 1
        if self.mask:
            mask = self._dense(self.mask, torch.device("cpu"))
            visible = int(mask.count_nonzero()) / mask.numel()
        return 4 * self.batch * self.heads * self.queries * self.keys * self.features * visible

    def _dense(self, mask: Mask, device: torch.device) -> Tensor:
        shape = (self.batch, 1, self.queries, self.keys)
        item, head, query, key = (torch.arange(size, device=device) for size in shape)
        keeps = mask.keeps(item[:, None, None, None], head, query[:, None], key)
        return keeps.expand(shape).contiguous()

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        """The inputs are q, k, v, and then the mask or the bias if there is one."""

        def matrices(heads: int, tokens: int) -> Tensor:
            if self.token_major:
                return self.normal(device, self.batch, tokens, heads, self.features).transpose(1, 2)
            return self.normal(device, self.batch, heads, tokens, self.features)

        k, v = (matrices(self.key_heads, self.keys) for _ in "kv")
        inputs = [each.requires_grad_() for each in (matrices(self.heads, self.queries), k, v)]
        if self.mask:
            inputs.append(self._dense(self.mask, device))
        if self.bias:
            bias = self.normal(device, 1, self.heads, self.queries, self.keys)
            inputs.append(bias.requires_grad_(self.bias == "learned"))
        return inputs

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        """Ours, then those of the case's peers that are installed and have this pass."""
        variables = {"ATTENTILE_KERNEL": self.kernel} if self.kernel else {}
        forced = functools.partial(mock.patch.dict, os.environ, variables)
        pytorch = functools.partial(
            torch.nn.functional.scaled_dot_product_attention,
            is_causal=self.causal,
            enable_gqa=self.heads != self.key_heads,
        )
        yield Contender(OURS, self._ours(deterministic=False), forced)
        for name in self.peers:
            if name == "deterministic":
                if pass_name == BACKWARD:
                    yield Contender(name, self._ours(deterministic=True), forced, mode=True)
            elif name == "pytorch":
                yield Contender(name, pytorch)
            elif name in BACKENDS:
                yield Contender(name, pytorch, BACKENDS[name])
            elif name == "flex" and self.mask:
                yield Contender(name, built_once(functools.partial(self._flex, self.mask)))
            elif peer := imported(_PACKAGES[name], "flash_attn_func"):
                yield Contender(name, with_tokens_first(peer, causal=self.causal))

    def _ours(self, deterministic: bool) -> Callable[..., Tensor]:
        attend = functools.partial(attention, causal=self.causal, deterministic=deterministic)
        if self.mask:
            return lambda q, k, v, mask: attend(q, k, v, mask=mask)
        if self.bias:
            return lambda q, k, v, bias: attend(q, k, v, bias=bias)
        return attend

    def _flex(self, mask: Mask, q: Tensor, *_: Tensor) -> Callable[..., Any]:
        """Compiled, with its block mask built beforehand."""
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        torch.compiler.reset()  # or the cases together would pass the limit on recompiling
        compiled = torch.compile(flex_attention, fullgraph=True, dynamic=False)
        blocks = create_block_mask(mask.keeps, self.batch, None, self.queries, self.keys, q.device)
        grouped = self.heads != self.key_heads
        return lambda q, k, v, _: compiled(q, k, v, block_mask=blocks, enable_gqa=grouped)

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        """Covers one key head and the query heads that share it."""
        choice = random.Random(self.label)
        item, head = choice.randrange(self.batch), choice.randrange(self.key_heads)
        group = self.heads // self.key_heads
        # A mask differs between sequences, and the gradient of a bias is a sum over them.
        items = slice(None) if self.mask or self.bias else slice(item, item + 1)
        of_queries = (items, slice(head * group, (head + 1) * group))
        of_keys = (items, slice(head, head + 1))
        places: list[Any] = [of_queries, of_keys, of_keys, of_queries if self.bias else ...]

        samples = []
        for tensor, place in zip(inputs, places, strict=False):
            sample = tensor.detach()[place]
            sample = sample.double() if sample.is_floating_point() else sample
            samples.append(sample.requires_grad_(tensor.requires_grad and grad_out is not None))

        blocks = []
        step = max(_BLOCK_ELEMENTS // (len(samples[0]) * group * self.keys), 1)
        for start in range(0, self.queries, step):
            rows = slice(start, start + step)
            out = self._formula(rows, *samples)
            if grad_out is not None:
                out.backward(grad_out[of_queries][:, :, rows].double())
            blocks.append(out.detach())

        expected: list[tuple[Any, Any]] = [(of_queries, torch.cat(blocks, dim=2))]
        if grad_out is not None:
            expected = [
                (at, x.grad) for at, x in zip(places, samples, strict=False) if x.requires_grad
            ]
        return lambda results: ((x[at], y) for x, (at, y) in zip(results, expected, strict=True))

    def _formula(
        self, rows: slice, q: Tensor, k: Tensor, v: Tensor, *mask_or_bias: Tensor
    ) -> Tensor:
        scores = (q[:, :, rows] / math.sqrt(self.features)) @ k.mT
        if self.bias:
            scores = scores + mask_or_bias[0][:, :, rows]
        if self.mask:
            scores = scores.masked_fill(~mask_or_bias[0][:, :, rows], -math.inf)
        if self.causal:
            future = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(rows.start + 1)
            scores = scores.masked_fill(future, -math.inf)
        return scores.softmax(dim=-1) @ v
