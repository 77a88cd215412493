"""One row of a softmax attention suite."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from attentile._bench.attention import contenders, reference
from attentile._bench.case import BACKWARD, FORWARD, Case, Contender, Reference, words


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

    def contenders(self, pass_name: str) -> Iterable[Contender]:
        return contenders.of(self, pass_name)

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        return reference.of(self, inputs, grad_out)
