"""A training step of a randomly initialised Llama in Hugging Face transformers."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attentile import register_transformers
from attentile._bench.calls import built_once
from attentile._bench.case import OURS, TRAINING, Case, Contender, Reference

_HEADS, _KEY_HEADS = 16, 4
_CHECKED_TOKENS = 256


@dataclass(frozen=True)
class LlamaCase(Case):
    """Forward, backward and AdamW. The default sizes make 309 million parameters."""

    batch: int
    length: int
    layers: int = 16
    width: int = 1024
    vocabulary: int = 32000
    passes: Sequence[str] = (TRAINING,)
    effort = 6  # a turn is a single step

    @property
    def _layer_weights(self) -> float:
        return self.layers * self.width**2 * (14 + 2 * _KEY_HEADS / _HEADS)

    @property
    def label(self) -> str:
        millions = (self._layer_weights + 2 * self.vocabulary * self.width) / 1e6
        return f"Llama {millions:.0f}M {self.type_name} B{self.batch} L{self.length}"

    @property
    def operations(self) -> float:
        """Six for each weight and token, with causal attention counted as more weights."""
        others = (self.vocabulary + self.layers * self.length) * self.width
        return 6 * (self._layer_weights + others) * self.batch * self.length

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        return [torch.randint(self.vocabulary, (self.batch, self.length), device=device)]

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        for name in (OURS, "sdpa"):
            yield Contender(name, built_once(functools.partial(self._trainer, name)))

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        """The first step's log-probabilities at the start of the first sequence."""
        tokens = inputs[0][:1, :_CHECKED_TOKENS]
        with torch.no_grad():
            expected = self._model("eager", tokens.device).double()(tokens).logits.log_softmax(-1)
        return lambda logits: [(logits[0][:1, :_CHECKED_TOKENS].double().log_softmax(-1), expected)]

    def _model(self, implementation: str, device: torch.device) -> Any:
        from transformers import AutoModelForCausalLM, LlamaConfig

        register_transformers()
        config = LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=4 * self.width,
            num_hidden_layers=self.layers,
            num_attention_heads=_HEADS,
            num_key_value_heads=_KEY_HEADS,
            max_position_embeddings=self.length,
            use_cache=False,
        )
        torch.manual_seed(0)  # so that every model starts from the same weights
        with device:
            return AutoModelForCausalLM.from_config(
                config, dtype=self.dtype, attn_implementation=implementation
            )

    def _trainer(self, implementation: str, tokens: Tensor) -> Callable[[Tensor], Any]:
        model = self._model(implementation, tokens.device).train()
        optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def step(tokens: Tensor) -> Any:
            out = model(tokens, labels=tokens)
            out.loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            return out.logits.detach()

        return step
