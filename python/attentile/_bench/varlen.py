"""Packed sequences of uneven lengths, beside the same work as a dense batch."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from attentile import attention_varlen
from attentile._bench.attention import AttentionCase
from attentile._bench.calls import imported
from attentile._bench.case import BACKWARD, FORWARD, OURS, Case, Contender, Reference, words


@dataclass(frozen=True)
class VarlenCase(Case):
    lengths: Sequence[int]
    heads: int
    features: int
    causal: bool
    passes: Sequence[str] = (FORWARD, BACKWARD)
    groups: Sequence[str] = ("packed",)

    @property
    def label(self) -> str:
        sizes = f"H{self.heads} L{min(self.lengths)}-{max(self.lengths)} D{self.features}"
        return words(self.type_name, len(self.lengths), "packed", sizes, self.causal and "causal")

    def alone(self, length: int) -> AttentionCase:
        shape = (1, self.heads, self.heads, length, length, self.features)
        return AttentionCase(self.dtype, *shape, causal=self.causal)

    @property
    def operations(self) -> float:
        return sum(self.alone(length).operations for length in self.lengths)

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        shape = (sum(self.lengths), self.heads, self.features)
        offsets = list(accumulate(self.lengths, initial=0))
        on_device = torch.tensor(offsets, dtype=torch.int32, device=device)
        return [*(self.normal(device, *shape).requires_grad_() for _ in "qkv"), on_device]

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        varlen_attn = imported("torch.nn.attention.varlen", "varlen_attn")
        longest = max(self.lengths)

        def ours(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Any:
            limits = {"max_seqlen_q": longest, "max_seqlen_k": longest}
            return attention_varlen(q, k, v, offsets, offsets, causal=self.causal, **limits)

        def flash(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Any:
            window = (-1, 0 if self.causal else -1)
            return varlen_attn(q, k, v, offsets, offsets, longest, longest, window_size=window)

        def loop(*inputs: Tensor) -> Tensor:
            attend = functools.partial(
                torch.nn.functional.scaled_dot_product_attention, is_causal=self.causal
            )
            pieces = (_as_batch(each).split(list(self.lengths), dim=2) for each in inputs[:3])
            return torch.cat([each[0].transpose(0, 1) for each in map(attend, *pieces)])

        yield Contender(OURS, ours)
        if varlen_attn and self.dtype != torch.float32:
            yield Contender("flash", flash)
        # Without cuDNN, which would take seconds to compile anew for every length.
        backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        yield Contender("loop", loop, functools.partial(sdpa_kernel, backends))

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        """That of the middle sequence alone."""
        index = len(self.lengths) // 2

        def own(packed: Tensor) -> Tensor:
            return _as_batch(packed.narrow(0, sum(self.lengths[:index]), self.lengths[index]))

        dense = self.alone(self.lengths[index]).reference(
            [own(each) for each in inputs[:3]], None if grad_out is None else own(grad_out)
        )
        return lambda results: dense([own(each) for each in results])


def _as_batch(packed: Tensor) -> Tensor:
    return packed.transpose(0, 1)[None]
