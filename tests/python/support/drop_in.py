"""For comparisons with PyTorch's function."""

import torch
from torch.nn import functional

from support.accuracy import assert_accurate


def formula(q, k, v, mask=None):
    scores = q.double() @ k.double().mT * q.shape[-1] ** -0.5
    scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1) @ v.double()


def assert_all_accurate(actual, expected):
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_accurate(f"result {index}", *pair, gradient=True)


def by_name(*args, **kwargs):
    return functional.scaled_dot_product_attention(*args, **kwargs)
