"""The maps that linear attention and the score products apply to q and k."""

import torch
from torch import Tensor

from attentile._errors import ArgumentError

_NAMES = (None, "relu", "elu+1")  # numbered as attentile_feature_map
_RELU, _ELU_PLUS_ONE = 1, 2


def read_feature_map(operation: str, name: object) -> int:
    if not isinstance(name, str | None) or name not in _NAMES:
        raise ArgumentError(
            f"{operation}: feature_map is {name!r}; expected None, 'relu' or 'elu+1'"
        )
    return _NAMES.index(name)


def mapped(x: Tensor, feature_map: int) -> Tensor:
    if feature_map == _ELU_PLUS_ONE:
        return torch.where(x < 0, x.clamp(max=0).exp(), x + 1)
    return x.relu() if feature_map == _RELU else x


def times_slope(grad: Tensor, x: Tensor, feature_map: int) -> Tensor:
    if feature_map == _ELU_PLUS_ONE:
        return grad * x.clamp(max=0).exp()
    return grad.masked_fill(x <= 0, 0) if feature_map == _RELU else grad
