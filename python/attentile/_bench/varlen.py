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
from attentile._bench.calls import PACKAGES, imported
from attentile._bench.case import BACKWARD, FORWARD, OURS, Case, Contender, Reference, words
from attentile._bench.floor import FLOOR, memory_floor

# Without cuDNN, which would take seconds to compile anew for every length.
_LOOP_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class VarlenCase(Case):
    lengths: Sequence[int]
    heads: int
    features: int
    causal: bool
    dropout: float = 0.0
    peers: Sequence[str] = ("flash", *PACKAGES, "loop")
    passes: Sequence[str] = (FORWARD, BACKWARD)
    groups: Sequence[str] = ("packed",)

    @property
    def label(self) -> str:
        sizes = f"H{self.heads} L{min(self.lengths)}-{max(self.lengths)} D{self.features}"
        options = self.causal and "causal", self.dropout and f"dropout {self.dropout:g}"
        return words(self.type_name, len(self.lengths), "packed", sizes, *options)

    def alone(self, length: int) -> AttentionCase:
        shape = (1, self.heads, self.heads, length, length, self.features)
        return AttentionCase(self.dtype, *shape, causal=self.causal, dropout=self.dropout)

    @property
    def noise(self) -> float:
        return self.alone(1).noise

    @property
    def operations(self) -> float:
        return self.alone(1).operations * sum(length**2 for length in self.lengths)

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        shape = (sum(self.lengths), self.heads, self.features)
        offsets = list(accumulate(self.lengths, initial=0))
        on_device = torch.tensor(offsets, dtype=torch.int32, device=device)
        return [*(self.normal(device, *shape).requires_grad_() for _ in "qkv"), on_device]

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        longest = max(self.lengths)
        options = self.alone(longest).flash_options

        def ours(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Any:
            limits = {"max_seqlen_q": longest, "max_seqlen_k": longest}
            return attention_varlen(q, k, v, offsets, offsets, **limits, **options)

        def flash(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Any:
            # The operator behind `varlen_attn` and nested tensors; the former lacks dropout.
            return torch.ops.aten._flash_attention_forward(
                q, k, v, offsets, offsets, longest, longest, self.dropout, self.causal, False
            )[0]

        def package(peer: Any, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Any:
            out = peer(q, k, v, offsets, offsets, longest, longest, **options)
            return out[0] if isinstance(out, tuple) else out

        def loop(*inputs: Tensor) -> Tensor:
            attend = functools.partial(
                torch.nn.functional.scaled_dot_product_attention,
                dropout_p=self.dropout,
                is_causal=self.causal,
            )
            pieces = (_as_batch(each).split(list(self.lengths), dim=2) for each in inputs[:3])
            return torch.cat([each[0].transpose(0, 1) for each in map(attend, *pieces)])

        yield Contender(OURS, ours)
        for name in self.peers:
            if name == "flash":
                yield Contender(name, flash)
            elif name == "loop":
                yield Contender(name, loop, functools.partial(sdpa_kernel, _LOOP_BACKENDS))
            elif name == FLOOR:
                yield memory_floor(pass_name)
            elif peer := imported(PACKAGES[name], "flash_attn_varlen_func"):
                yield Contender(name, functools.partial(package, peer))

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        """That of the longest sequence alone."""
        index = self.lengths.index(max(self.lengths))

        def own(packed: Tensor) -> Tensor:
            return _as_batch(packed.narrow(0, sum(self.lengths[:index]), self.lengths[index]))

        dense = self.alone(self.lengths[index]).reference(
            [own(each) for each in inputs[:3]], None if grad_out is None else own(grad_out)
        )
        return lambda results: dense([own(each) for each in results])


def _as_batch(packed: Tensor) -> Tensor:
    return packed.transpose(0, 1)[None]
