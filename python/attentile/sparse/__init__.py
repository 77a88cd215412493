"""Sparse attention, and batched sparse products."""

from attentile._attention.sparse import attention
from attentile.sparse._bmm import bmm
from attentile.sparse._csr import BatchedCSR
from attentile.sparse._scores import scores
from attentile.sparse._select import select
from attentile.sparse._vnm import VNM

__all__ = ["VNM", "BatchedCSR", "attention", "bmm", "scores", "select"]
