"""The benchmark's cases of sparse attention."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attentile import sparse
from attentile._bench.calls import built_once
from attentile._bench.case import BACKWARD, FORWARD, OURS, Case, Contender, Reference, words

# PyTorch gathers about this many elements of k at a time, which on a CPU stay in its caches.
_GATHERED = {"cpu": 1 << 21, "cuda": 1 << 28}
# Under autograd each part gets a whole gradient, so the parts are as large as is safe. The backward
# kernels of PyTorch's attention compute some offsets in 32 bits.
_GATHERED_WITH_GRADIENTS = 1 << 30


@dataclass(frozen=True)
class ListedCase(Case):
    """One sequence. Each key head has lists of its own, which name distinct random blocks."""

    heads: int
    key_heads: int
    queries: int
    keys: int
    features: int
    entries: int
    block_size: tuple[int, int] = (1, 1)
    latent: int | None = None  # the values are this many of the keys' first features
    peers: Sequence[str] = ("gather",)
    passes: Sequence[str] = (FORWARD, BACKWARD)

    @property
    def label(self) -> str:
        block = " x ".join(map(str, self.block_size))
        return words(
            f"{self.type_name} H{self.heads}/{self.key_heads} L{self.queries} S{self.keys}",
            f"D{self.features}" + (f"/{self.latent}" if self.latent else ""),
            self.entries,
            "keys" if self.block_size == (1, 1) else f"blocks of {block}",
        )

    @property
    def operations(self) -> float:
        scores = self.heads * self.queries * self.entries * self.block_size[1]
        return 2 * scores * (self.features + (self.latent or self.features))

    def tensors(self, device: torch.device) -> Sequence[Tensor]:
        """The inputs are q, k, v unless it lies in k, and the indices."""
        sizes = [
            (self.heads, self.queries),
            *[(self.key_heads, self.keys)] * (1 if self.latent else 2),
        ]
        inputs = [self.normal(device, 1, *each, self.features).requires_grad_() for each in sizes]
        blocks = self.queries // self.block_size[0], self.keys // self.block_size[1]
        chosen = torch.rand(1, self.key_heads, *blocks, device=device).topk(self.entries).indices
        return [*inputs, chosen.sort().values.int()]

    def gradient(self, inputs: Sequence[Tensor]) -> Tensor:
        return torch.randn_like(inputs[0][..., : self.latent])

    def contenders(self, pass_name: str) -> Iterator[Contender]:
        yield Contender(OURS, self._ours)
        for name in self.peers:
            yield Contender(name, built_once(self._flex) if name == "flex" else self._gathered)

    def _ours(self, q: Tensor, k: Tensor, *rest: Tensor) -> Any:
        v = k[..., : self.latent] if self.latent else rest[0]
        return sparse.attention(q, k, v, rest[-1], block_size=self.block_size)

    def _gathered(self, q: Tensor, k: Tensor, *rest: Tensor) -> Tensor:
        most = _GATHERED_WITH_GRADIENTS if q.requires_grad else _GATHERED[q.device.type]
        step = self._blocks_within(most)
        parts = zip(q.split(step * self.block_size[0], 2), rest[-1].split(step, 2), strict=True)
        return torch.cat([self._part(rows, lists, k, *rest[:-1]) for rows, lists in parts], dim=2)

    def _blocks_within(self, elements: int) -> int:
        each = self.key_heads * self.entries * self.block_size[1] * self.features
        return max(elements // each, 1)

    def _part(self, q: Tensor, lists: Tensor, *keys_and_values: Tensor) -> Tensor:
        """Each list is a batch item, whose queries are all the rows that share it."""
        block_queries, block_keys = self.block_size
        first = torch.arange(self.key_heads, device=q.device) * (self.keys // block_keys)
        blocks = (lists[0] + first[:, None, None]).flatten()
        k, *v = (
            each.view(-1, block_keys, self.features)
            .index_select(0, blocks)
            .view(*lists.shape[1:3], -1, self.features)
            for each in keys_and_values
        )
        rows = q.reshape(self.key_heads, -1, lists.shape[2], block_queries, self.features)
        rows = rows.transpose(1, 2).flatten(2, 3)
        # The fused back ends want values as wide as the keys.
        out: Tensor = torch.nn.functional.scaled_dot_product_attention(rows, k, v[0] if v else k)
        out = out[..., : self.latent].unflatten(2, (-1, block_queries)).transpose(1, 2)
        return out.reshape(*q.shape[:-1], -1)

    def _flex(self, *inputs: Tensor) -> Callable[..., Any]:
        """Compiled, with a block mask of whole blocks that is built beforehand."""
        from torch.nn.attention.flex_attention import BlockMask, flex_attention

        torch.compiler.reset()
        compiled = torch.compile(flex_attention, fullgraph=True, dynamic=False)
        lists = inputs[-1].repeat_interleave(self.heads // self.key_heads, dim=1)
        counts = torch.full_like(lists[..., 0], self.entries)
        lists = torch.nn.functional.pad(lists, (0, self.keys // self.block_size[1] - self.entries))
        mask = BlockMask.from_kv_blocks(counts * 0, lists * 0, counts, lists, self.block_size)
        grouped = self.heads != self.key_heads
        # Its tiles must divide the blocks. Its backward pass ignores these, and so refuses.
        small: Any = {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4}
        options = small if min(self.block_size) < 128 else None
        return lambda q, k, v, _: compiled(
            q, k, v, block_mask=mask, enable_gqa=grouped, kernel_options=options
        )

    def reference(self, inputs: Sequence[Tensor], grad_out: Tensor | None) -> Reference:
        """The first few blocks of the result, or the whole of each gradient."""
        step = self._blocks_within(_GATHERED[inputs[0].device.type])
        q, *others = (each.detach().double() for each in inputs[:-1])
        parts = q.split(step * self.block_size[0], 2), inputs[-1].split(step, 2)
        if grad_out is None:
            out = self._part(parts[0][0], parts[1][0], *others)
            return lambda results: [(results[0][:, :, : out.shape[2]], out)]

        others, grad_q = [each.requires_grad_() for each in others], []
        for rows, lists, given in zip(*parts, grad_out.split(parts[0][0].shape[2], 2), strict=True):
            leaf = rows.detach().requires_grad_()
            self._part(leaf, lists, *others).backward(given.double())
            grad_q.append(leaf.grad)
        expected: list[Any] = [torch.cat(grad_q, dim=2), *(each.grad for each in others)]
        return lambda results: zip(results, expected, strict=True)
