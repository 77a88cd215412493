"""Random calls: shapes, broadcasts, layouts, types and options all vary at once.

A test's number is its seed. ATTENTILE_TEST_SEEDS sets how many there are.
"""

import os
import random

import pytest
import torch

from support import options
from support.check import DIFFERENTIABLE, check
from support.tensors import LAYOUTS, Source

SEEDS = int(os.environ.get("ATTENTILE_TEST_SEEDS", "120"))


def _length(choose, longest):
    kind = choose.random()
    if kind < 0.15:
        return choose.randint(1, 8)
    if kind < 0.6:
        tile = choose.choice([64, 80, 96, 128, 160, 176, 192, 256])
        return tile * choose.randint(1, longest // tile) + choose.choice([-1, 0, 1])
    return choose.randint(9, longest)


def _features(choose):
    if choose.random() < 0.15:
        return choose.randint(4, choose.choice([130, 512]))
    return choose.choice([8 * choose.randint(1, 32), 64, 128])


def _random_call(family, seed):
    choose = random.Random(seed)
    draw = Source(family.device, choose.choice(family.dtypes), seed)
    longest = 1000 if family.device == "cuda" else 330
    batch, key_heads = choose.randint(1, 3), choose.randint(1, 3)
    heads = key_heads * choose.choice([1, 1, 2, 4])
    features = _features(choose)
    q, k, v = draw.qkv(
        _length(choose, longest),
        _length(choose, longest),
        batch=(batch,),
        heads=(heads, key_heads, choose.choice([key_heads] * 6 + [1, heads])),
        features=(features, features if choose.random() < 0.7 else _features(choose)),
    )

    chosen = {}
    for name in options.EXAMPLES:
        if choose.random() < 0.15:
            chosen |= options.example(name, draw, q, k)
    if "scale" in chosen:
        chosen["scale"] = choose.uniform(-1, 1) / features**0.5

    def vary(tensor, broadcast_axes):
        for axis in broadcast_axes:
            if choose.random() < 0.15:
                tensor = tensor.narrow(axis, 0, 1)
        return LAYOUTS[choose.choice([*LAYOUTS, *["contiguous", "token-major"] * 4])](tensor)

    # One of the three keeps its batch axis, for the sake of the options that have it.
    whole = choose.randrange(3)
    q, k, v = (vary(each, [] if i == whole else [0]) for i, each in enumerate((q, k, v)))
    for name, value in chosen.items():
        if isinstance(value, torch.Tensor):
            chosen[name] = vary(value, range(value.dim() - (name == "key_ranges")))
    wanted = [name for name in DIFFERENTIABLE if choose.random() < 0.9]
    return q, k, v, chosen | {"wanted": wanted, "gradient_layout": lambda each: vary(each, [])}


@pytest.mark.also_unforced
@pytest.mark.also_unfused
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_call(family, seed):
    q, k, v, keywords = _random_call(family, seed)
    check(family, q, k, v, **keywords)
