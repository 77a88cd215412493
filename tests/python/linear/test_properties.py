"""Random calls of linear attention: shapes, broadcasts, layouts, types and options vary at once.

A test's number is its seed. ATTENTILE_TEST_SEEDS sets how many there are.
"""

import math
import os
import random

import pytest
import torch

from support.linear import TYPES, check, draw_decay, draw_state
from support.tensors import LAYOUTS, Source

SEEDS = int(os.environ.get("ATTENTILE_TEST_SEEDS", "16"))


def _length(choose):
    return choose.choice(
        [choose.randint(20, 300), 64 * choose.randint(1, 4) + choose.randint(-1, 1)]
    )


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_call(family, seed):
    choose = random.Random(seed)
    draw = Source(family.device, choose.choice(TYPES if family.gpu else family.dtypes), seed)
    batch, key_heads, keys = choose.randint(1, 3), choose.randint(1, 3), _length(choose)
    causal = choose.random() < 0.6
    q, k, v = draw.qkv(
        keys if causal else _length(choose),
        keys,
        batch=(batch,),
        heads=(key_heads * choose.choice([1, 1, 2, 3]), key_heads),
        features=tuple(choose.choice([64, 128, choose.randint(8, 150)]) for _ in "kv"),
    )

    def vary(tensor, broadcast_axes=()):
        for axis in broadcast_axes:
            if choose.random() < 0.2:
                tensor = tensor.narrow(axis, 0, 1)
        return LAYOUTS[choose.choice([*LAYOUTS, *["contiguous", "token-major"] * 3])](tensor)

    options = {"causal": causal, "feature_map": choose.choice([None, "relu", "elu+1"])}
    # A denominator of mixed signs could be near zero, and the result then has no accuracy.
    options["normalize"] = options["feature_map"] == "elu+1" and choose.random() < 0.6
    if choose.random() < 0.5:
        options["scale"] = choose.uniform(0.1, 1)
    if choose.random() < 0.3:
        options["key_lengths"] = draw.integers(keys // 2, keys + 1, batch)
    if choose.random() < 0.4:
        options["initial_state"] = [vary(each) for each in draw_state(draw, k, v)]
    if causal and choose.random() < 0.5:
        log_decay = draw_decay(draw, batch, key_heads, keys)
        if choose.random() < 0.3:
            log_decay[..., choose.randrange(1, keys)] = -math.inf
        options["log_decay"] = vary(
            log_decay.to(torch.promote_types(q.dtype, torch.float32)), [0, 1]
        )
    check((vary(q), vary(k, [0]), vary(v, [0])), **options)
