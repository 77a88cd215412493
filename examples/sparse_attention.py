"""Selects keys and attends to them over 128K tokens, and does the same with dense attention.

    python examples/sparse_attention.py [--tokens N] [--top-k N] [--device cpu]

On a GPU the layer has the sizes of GLM-5's and needs about 25 GB. On a CPU it is much narrower, and
the run takes a minute or two.
"""

import argparse
import sys
import time
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

import attentile
from attentile import sparse


class Layer(NamedTuple):
    heads: int
    features: int
    value_features: int
    indexer_heads: int
    indexer_features: int


LAYERS = {"cuda": Layer(64, 576, 512, 32, 128), "cpu": Layer(16, 64, 32, 2, 32)}


def measured(name: str, call: Callable[[], Tensor]) -> Tensor:
    """Prints the call's time, and the most memory that it held at once, its result included."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        start = time.perf_counter()
        result = call()
        result[(0,) * result.dim()].item()  # waits for the device
        seconds = time.perf_counter() - start
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    print(f"{name:<20}{seconds * 1e3:>12,.1f} ms{peak / 2**20:>12,.0f} MiB")
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, default=128 * 1024)
    parser.add_argument("--top-k", type=int, default=2048)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    device, tokens = torch.device(options.device), options.tokens
    layer = LAYERS[device.type]

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    # All heads share one latent row for each token, whose first features are also its value.
    q, k = normal(layer.heads, tokens, layer.features), normal(1, tokens, layer.features)
    v = k[..., : layer.value_features]
    # The indexer is a small layer of its own, which only ranks the keys.
    index_q = normal(layer.indexer_heads, tokens, layer.indexer_features)
    index_k, weights = normal(tokens, layer.indexer_features), normal(layer.indexer_heads, tokens)

    def select() -> Tensor:
        return sparse.select(index_q, index_k, weights, options.top_k, causal=True)

    print(f"{tokens:,} tokens on {device}, of which each query keeps {options.top_k:,}; {layer}")
    indices = measured("sparse.select", select)
    last = measured("sparse.attention", lambda: sparse.attention(q, k, v, indices))
    last = last[:, -1].float()
    measured("dense attention", lambda: attentile.attention(q, k, v, causal=True))
    print(f"One float32 matrix of all the scores would take {tokens**2 * 4 / 2**20:,.0f} MiB.")

    chosen = indices[-1][indices[-1] >= 0]
    logits = q[:, -1].float() @ k[0, chosen].float().T * layer.features**-0.5
    expected = logits.softmax(dim=-1) @ v[0, chosen].float()
    error = float((last - expected).norm() / expected.norm())
    print(f"The last token differs from the formula on its keys by {error:.1e}.")
    return 0 if error < 5e-3 else 1


if __name__ == "__main__":
    sys.exit(main())
