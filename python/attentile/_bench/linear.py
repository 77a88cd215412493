"""The benchmark's cases of linear attention, with their peers and their reference."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from attentile import linear_attention
from attentile._bench.calls import imported, replayed, with_tokens_first
from attentile._bench.case import BACKWARD, FORWARD, OURS, Contender, HeadsCase, Reference, words
from attentile._bench.samples import first_and_last, on_samples

_REFERENCE_CHUNK = 512
_STEEPEST_DECAY = 0.1


@dataclass(frozen=True)
class LinearCase(HeadsCase):
    """The causal product. Each type has the memory layout that its peer wants."""

    name = "linear"
    normalize: bool = False
    elu: bool = False  # the feature map is elu + 1
    decay: Literal["fixed", "learned"] | None = None  # the fourth input, [B, H, L, 1]
    passes: Sequence[str] = (FORWARD, BACKWARD)

    @property
    def label(self) -> str:
        decay = self.decay and f"{self.decay} decay"
        return words(super().label, self.elu and "elu+1", self.normalize and "normalised", decay)

    @property
    def operations(self) -> float:
        """Those of the recurrence: each token adds to the state and is multiplied by it."""
        return 4.0 * self.batch * self.heads * self.length * self.features**2

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        shape = (self.batch, self.length, self.heads, self.features)
        drawn = [self.normal(device, *shape).transpose(1, 2) for _ in "qkv"]
        q, k, v = (x.contiguous() if self.dtype == torch.float32 else x for x in drawn)
        if self.normalize and not self.elu:  # a denominator needs positive features
            q, k = q.abs(), k.abs()
        inputs = [each.requires_grad_() for each in (q, k, v)]
        if self.decay:
            log_decay = torch.rand(*q.shape[:-1], 1, device=device) * -_STEEPEST_DECAY
            inputs.append(log_decay.requires_grad_(self.decay == "learned"))
        return inputs

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        attend: Callable[..., Tensor] = functools.partial(
            linear_attention,
            causal=True,
            feature_map="elu+1" if self.elu else None,
            normalize=self.normalize,
        )

        def ours(q: Tensor, k: Tensor, v: Tensor, *decay: Tensor) -> Tensor:
            return attend(q, k, v, log_decay=decay[0].squeeze(-1) if decay else None)

        yield Contender(OURS, ours)
        if self.decay:
            if peer := imported("fla.ops.simple_gla", "chunk_simple_gla"):
                gated = with_tokens_first(peer, scale=1.0)
                yield Contender("fla-chunk", self._mapped(lambda *x: gated(*x[:3], x[3][..., 0])))
        elif self.dtype == torch.float32:
            if peer := imported("fast_transformers.causal_product", "causal_dot_product"):
                yield Contender("fast-transformers", self._mapped(peer))
        else:
            for name in ("chunk", "fused_chunk"):
                if peer := imported("fla.ops.linear_attn", f"{name}_linear_attn"):
                    function = with_tokens_first(peer, scale=1.0, normalize=self.normalize)
                    yield Contender("fla-" + name.replace("_", "-"), self._mapped(function))

    def _mapped(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Applies the feature map first."""
        if not self.elu:
            return function
        elu = torch.nn.functional.elu
        return lambda q, k, *others: function(elu(q) + 1, elu(k) + 1, *others)

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        return on_samples(self._mapped(self._formula), first_and_last, inputs, grad_out)

    def _formula(self, *inputs: Tensor) -> Tensor:
        q, k, v, *decay = inputs
        if self.normalize:  # the denominator is the result for values of 1
            v = torch.cat([v, torch.ones_like(v[..., :1])], dim=-1)
        columns = (q, k, v, decay[0] if decay else torch.zeros_like(v[..., :1]))
        state, rows = q.new_zeros(self.features, v.shape[-1]), []
        for q, k, v, g in zip(*(x.split(_REFERENCE_CHUNK, dim=-2) for x in columns), strict=True):
            since_start, whole = g.cumsum(-2), g.sum(-2, keepdim=True)
            between = since_start - since_start.mT
            future = torch.ones_like(between, dtype=torch.bool).triu(1)
            weights = q @ k.mT * between.masked_fill(future, -math.inf).exp()
            rows.append(q * since_start.exp() @ state + weights @ v)
            state = state * whole.exp() + (k * (whole - since_start).exp()).mT @ v
        out = torch.cat(rows, dim=-2)
        return out[..., :-1] / (out[..., -1:] + 1e-6) if self.normalize else out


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
