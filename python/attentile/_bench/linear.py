"""The benchmark's cases of linear attention, with their peers and their reference."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attentile import linear_attention
from attentile._bench.calls import imported, replayed, with_tokens_first
from attentile._bench.case import BACKWARD, FORWARD, OURS, Contender, HeadsCase, Reference, words
from attentile._bench.samples import first_and_last, on_samples

_REFERENCE_CHUNK = 512


@dataclass(frozen=True)
class LinearCase(HeadsCase):
    """The causal product. Each type has the memory layout that its peer wants."""

    name = "linear"
    normalize: bool = False
    passes: Sequence[str] = (FORWARD, BACKWARD)

    @property
    def label(self) -> str:
        return words(super().label, self.normalize and "normalised")

    @property
    def operations(self) -> float:
        """Those of the recurrence: each token adds to the state and is multiplied by it."""
        return 4.0 * self.batch * self.heads * self.length * self.features**2

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        shape = (self.batch, self.length, self.heads, self.features)
        drawn = [self.normal(device, *shape).transpose(1, 2) for _ in "qkv"]
        q, k, v = (x.contiguous() if self.dtype == torch.float32 else x for x in drawn)
        if self.normalize:  # a denominator needs positive features
            q, k = q.abs(), k.abs()
        return [each.requires_grad_() for each in (q, k, v)]

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        ours = functools.partial(linear_attention, causal=True, normalize=self.normalize)
        yield Contender(OURS, ours)
        if self.dtype == torch.float32:
            if peer := imported("fast_transformers.causal_product", "causal_dot_product"):
                yield Contender("fast-transformers", peer)
            return
        for name in ("chunk", "fused_chunk"):
            if peer := imported("fla.ops.linear_attn", f"{name}_linear_attn"):
                function = with_tokens_first(peer, scale=1.0, normalize=self.normalize)
                yield Contender("fla-" + name.replace("_", "-"), function)

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        return on_samples(self._formula, first_and_last, inputs, grad_out)

    def _formula(self, *inputs: Tensor) -> Tensor:
        state, rows = inputs[0].new_zeros(self.features, self.features), []
        for q, k, v in zip(*(x.split(_REFERENCE_CHUNK, dim=-2) for x in inputs), strict=True):
            rows.append(q @ state + (q @ k.mT).tril() @ v)
            state = state + k.mT @ v
        out = torch.cat(rows, dim=-2)
        if self.normalize:
            return out / ((inputs[0] * inputs[1].cumsum(-2)).sum(-1, keepdim=True) + 1e-6)
        return out


def _reassociated(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return q.relu() @ (k.relu().mT @ v)


@dataclass(frozen=True)
class ReluCase(LinearCase):
    """relu(q) @ relu(k).mT @ v, forward."""

    passes: Sequence[str] = (FORWARD,)
    groups = ("ReLU attention",)

    @property
    def label(self) -> str:
        return f"ReLU attention {self.type_name} B{self.batch} N{self.length} D{self.features}"

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        yield Contender(OURS, replayed(functools.partial(linear_attention, feature_map="relu")))
        yield Contender("reassociated", replayed(_reassociated))
        yield Contender("as-written", replayed(lambda q, k, v: q.relu() @ k.relu().mT @ v))

    def _formula(self, *inputs: Tensor) -> Tensor:
        return _reassociated(*inputs)
