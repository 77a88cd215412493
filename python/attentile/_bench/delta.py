"""The benchmark's cases of the delta rule, with their peers and their reference."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attentile import delta_rule, delta_rule_with_states
from attentile._bench.calls import built_once, imported, replayed, with_tokens_first
from attentile._bench.case import BACKWARD, FORWARD, OURS, Case, Contender, Reference, words
from attentile._bench.floor import FLOOR
from attentile._bench.samples import on_samples

_REFERENCE_CHUNK = 128
_STEEPEST_DECAY = 0.2


@dataclass(frozen=True)
class DeltaCase(Case):
    """With the L2 norm. The inputs are q, k, v, the decays and beta, `[B, L, H, ...]` in memory.

    A peer's name says which of its functions is timed.
    """

    batch: int
    key_heads: int
    heads: int
    length: int
    features: int = 128
    per_feature: bool = False  # a decay for each feature, as in KDA
    peers: Sequence[str] = ("fla",)
    passes: Sequence[str] = (FORWARD, BACKWARD)

    @property
    def _rule(self) -> str:
        return "KDA" if self.per_feature else "gated"

    @property
    def label(self) -> str:
        sizes = f"B{self.batch} H{self.key_heads}/{self.heads} L{self.length} D{self.features}"
        return words(self._rule, self.type_name, sizes)

    @property
    def groups(self) -> Sequence[str]:
        return (self._rule,)

    @property
    def leniency(self) -> float:
        return 5 if self.dtype == torch.float32 else 2

    @property
    def operations(self) -> float:
        """Those of the recurrence: the state is read with k, added to, and read with q."""
        return 6.0 * self.batch * self.heads * self.length * self.features**2

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        tokens = (self.batch, self.length)
        q, k = (self.normal(device, *tokens, self.key_heads, self.features) for _ in "qk")
        v = self.normal(device, *tokens, self.heads, self.features)
        beta = self.normal(device, *tokens, self.heads).sigmoid()
        decay = torch.rand(v.shape if self.per_feature else beta.shape, device=device)
        inputs = (q, k, v, decay * -_STEEPEST_DECAY, beta)
        return [each.transpose(1, 2).requires_grad_(BACKWARD in self.passes) for each in inputs]

    def gradient(self, inputs: Sequence[Tensor]) -> Tensor:
        return torch.randn_like(inputs[2])

    def _options(self, decay: Tensor) -> dict[str, Any]:
        return {"feature_log_decay" if self.per_feature else "log_decay": decay, "l2_norm": True}

    def _fla(self, form: str) -> tuple[str, Any]:
        rule = "kda" if self.per_feature else "gated_delta_rule"
        function = imported(f"fla.ops.{rule}", f"{form}_{rule}") if "fla" in self.peers else None
        return f"fla.{form}_{rule}", function

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        def ours(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Any:
            return delta_rule(q, k, v, beta, **self._options(decay))

        yield Contender(OURS, ours)
        name, peer = self._fla("chunk")
        if peer:
            yield Contender(name, with_tokens_first(peer, use_qk_l2norm_in_kernel=True))
        model, name = "qwen3_next", "torch_chunk_gated_delta_rule"
        if self.per_feature:
            model, name = "kimi_linear", "chunk_kimi_delta_attention"
        module = f"transformers.models.{model}.modeling_{model}"
        if "transformers" in self.peers and (peer := imported(module, name)):
            # Its wrapper would call fla, where that is installed.
            own = with_tokens_first(inspect.unwrap(peer), use_qk_l2norm_in_kernel=True)
            yield Contender(f"transformers.{name}", own)

    def _sample(self, tensor: Tensor) -> Tensor:
        """The last key head of the last sequence, with the value heads that share it."""
        return tensor[-1, -(tensor.shape[1] // self.key_heads) :]

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        return on_samples(_formula, self._sample, inputs, grad_out)


def _formula(*inputs: Tensor) -> Tensor:
    """For one sequence, a chunk at a time. The cases' decays are mild enough to divide by."""
    q, k, v, decay, beta, *initial = inputs
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    columns = (q, k, v, decay if decay.dim() == 3 else decay[..., None], beta[..., None])
    state, rows = initial[0] if initial else v.new_zeros(len(v), k.shape[-1], v.shape[-1]), []
    for q, k, v, g, b in zip(*(x.split(_REFERENCE_CHUNK, dim=-2) for x in columns), strict=True):
        kept = g.cumsum(-2).exp()
        overlaps = (b * k * kept @ (k / kept).mT).tril(-1)
        errors = b * (v - k * kept @ state)
        updates = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
        rows.append(q * kept @ state + (q * kept @ (k / kept).mT).tril() @ updates)
        state = kept[:, -1, :, None] * (state + (k / kept).mT @ updates)
    return torch.cat(rows, dim=-2) / math.sqrt(k.shape[-1])


@dataclass(frozen=True)
class DeltaStepCase(DeltaCase):
    """Decoding, as the replay of a graph. The states are a sixth input; the floor copies them."""

    passes: Sequence[str] = (FORWARD,)

    @property
    def groups(self) -> Sequence[str]:
        return ("one token",)

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        states = torch.randn(self.batch, self.heads, self.features, self.features, device=device)
        return [*super().tensors(device), states]

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        yield Contender(OURS, built_once(self._in_place))
        name, peer = self._fla("fused_recurrent")
        if peer:
            yield Contender(name, replayed(functools.partial(_fla_step, peer)))
        yield Contender(FLOOR, built_once(_copy_states), computes=False)

    def _in_place(self, *inputs: Tensor) -> Callable[..., Any]:
        """Works on shuffled states of its own, which are the input's again after the capture."""
        q, k, v, decay, beta, given = inputs
        states, slots = torch.zeros_like(given), torch.randperm(len(given), device=given.device)
        indices, options = slots.int(), self._options(decay)
        step = replayed(
            lambda *_: delta_rule_with_states(q, k, v, beta, states, indices, **options)
        )
        step(q)
        states[slots] = given
        return step


def _fla_step(peer: Callable[..., Any], *inputs: Tensor) -> Any:
    q, k, v, decay, beta = (each.transpose(1, 2) for each in inputs[:5])
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return peer(q, k, v, g=decay, beta=beta, initial_state=inputs[5], **options)[0].transpose(1, 2)


def _copy_states(*inputs: Tensor) -> Callable[..., Any]:
    target = torch.empty_like(inputs[5])
    return replayed(lambda *inputs: target.copy_(inputs[5]))
