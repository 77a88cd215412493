"""attentile.sparse.bmm."""

from typing import Any

import torch
from torch import Tensor

from attentile._arguments import autocast, autocast_type, check_tensors
from attentile._errors import ArgumentError, ArgumentTypeError
from attentile._products.function import batched_matmul
from attentile._storage import check_storage
from attentile.sparse._csr import BatchedCSR, as_operand, from_result
from attentile.sparse._csr_calls import to_dense, to_sparse
from attentile.sparse._csr_matrix import Matrix
from attentile.sparse._vnm import VNM, vnm_product
from attentile.sparse._vnm_csr import kept_product

_NAME = "sparse.bmm"


def bmm(a: Any, b: Any) -> Any:
    """`a @ b` for each batch item, where each operand is a BatchedCSR, a VNM or a dense tensor.

    Args:
        a: `[..., M, K]`. Batch axes of size 1 broadcast.
        b: `[..., K, N]`.

    Returns:
        `[..., M, N]`. CSR x CSR gives a BatchedCSR with sorted, unique columns, and on a GPU waits
        once, for its size. The other pairs give a dense tensor. Gradients reach the stored values.
    """
    if isinstance(a, VNM) or isinstance(b, VNM):
        dense_or_vnm = all(isinstance(each, (VNM, Tensor)) for each in (a, b))
        return vnm_product(a, b) if dense_or_vnm else _vnm_with_csr(a, b)
    left, right = _operand("a", a), _operand("b", b)
    if left.values.device != right.values.device:
        raise ArgumentError(
            f"{_NAME}: a is on {left.values.device} and b is on {right.values.device}; "
            "all tensors must be on one device"
        )
    if left.is_dense and right.is_dense:
        rank = max(a.dim(), b.dim())
        return batched_matmul(a[(None,) * (rank - a.dim())], b[(None,) * (rank - b.dim())])
    dtype = autocast_type(left.values)
    if dtype is not None:
        check_storage(_NAME, ("a", "b"), (left.values, right.values))
        left = Matrix(autocast(left.values, dtype), *left[1:])
        right = Matrix(autocast(right.values, dtype), *right[1:])
    if left.is_dense or right.is_dense:
        return to_dense(left, right)
    return from_result(to_sparse(left, right))


def _vnm_with_csr(a: Any, b: Any) -> Tensor:
    vnm_first = isinstance(a, VNM)
    vnm, csr = (a, b) if vnm_first else (b, a)
    _operand("b" if vnm_first else "a", csr)  # only to refuse what is no matrix

    def multiply(dense: Tensor, values: Tensor) -> Tensor:
        sparse = csr.with_values(values)
        out: Tensor = bmm(dense, sparse) if vnm_first else bmm(sparse, dense)
        return out

    expanded, values = vnm.to_dense(), csr.values
    kept = vnm.with_values(torch.ones_like(vnm.values)).to_dense()
    dtype = autocast_type(values)
    if dtype is None:
        return kept_product(multiply, expanded, kept, values)
    with torch.autocast(values.device.type, enabled=False):
        return kept_product(multiply, autocast(expanded, dtype), kept, autocast(values, dtype))


def _operand(name: str, given: Any) -> Matrix:
    if isinstance(given, BatchedCSR):
        return as_operand(given)
    if not isinstance(given, Tensor):
        raise ArgumentTypeError(
            f"{_NAME}: {name} is of type {type(given).__name__}; "
            "expected a BatchedCSR, a VNM or a dense tensor"
        )
    check_tensors(_NAME, (name,), (given,), required=1)
    if given.dim() < 2:
        raise ArgumentError(
            f"{_NAME}: {name} has shape {list(given.shape)}; expected [..., rows, columns]"
        )
    return Matrix(given)
