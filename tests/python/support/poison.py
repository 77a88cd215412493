"""Hands the library results and workspaces that are full of NaN and fenced on both sides."""

import contextlib
import ctypes
from unittest import mock

import torch

from attentile._native import operation
from attentile._native.library import binding

_FENCE_BYTES = 512
_NAN_BYTE = 0xFF  # in every floating-point type

# aoti_torch_empty_strided, which is the first of the binding's pointers into libtorch.
_SIZES = ctypes.POINTER(ctypes.c_int64)
_EmptyStrided = ctypes.CFUNCTYPE(
    *(ctypes.c_int32, ctypes.c_int64, _SIZES, _SIZES),
    *(ctypes.c_int32, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p)),
)
_allocator = ctypes.c_void_p.in_dll(binding, "attentile_libtorch")
_libtorch = ctypes.CDLL(torch._C.__file__)
_TYPES = {
    getattr(_libtorch, f"aoti_torch_dtype_{name}")(): getattr(torch, name)
    for name in ("uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64")
}
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@contextlib.contextmanager
def poisoned_allocations(expected=True, vector_stride=1):
    """Yields a list that gets the size in bytes of each allocation.

    Unless `expected` is False, it fails if there was none: a test would then check nothing.
    Results with one axis get `vector_stride`, as only a C caller can give them.
    """
    buffers, sizes, devices = [], [], []

    @_EmptyStrided
    def allocate(rank, shape, strides, type_code, device_type, device_index, handle):
        dtype, on_cpu = _TYPES[type_code], device_type == _libtorch.aoti_torch_device_type_cpu()
        device = "cpu" if on_cpu else f"cuda:{device_index}"
        step = vector_stride if rank == 1 and dtype != torch.uint8 else 1
        if step != 1:
            strides[0] = step  # in the call's own struct
        spans = [shape[axis] * strides[axis] for axis in range(rank)]  # rows may be padded
        sizes.append(max(spans, default=1) * all(shape[:rank]) * dtype.itemsize)
        try:
            total = sizes[-1] + 2 * _FENCE_BYTES
            buffers.append(torch.full((total,), _NAN_BYTE, dtype=torch.uint8, device=device))
        except RuntimeError:
            return 1
        result = torch.empty(0, dtype=dtype, device=device)
        offset = _FENCE_BYTES // dtype.itemsize
        result.set_(buffers[-1].untyped_storage(), offset, shape[:rank], strides[:rank])
        handle[0] = _open_capsule(torch._C._aoti.unsafe_alloc_void_ptr_from_tensor(result), None)
        return 0

    def kernel_device(tensor, real=operation.kernel_device):
        devices.append(real(tensor))
        return devices[-1]

    before, _allocator.value = _allocator.value, ctypes.cast(allocate, ctypes.c_void_p).value
    try:
        with mock.patch.object(operation, "kernel_device", kernel_device):
            yield sizes
    finally:
        _allocator.value = before
    in_pytorch = None in devices  # whose operators allocate for themselves
    assert buffers or in_pytorch or not expected, "the library was given no poisoned buffer"
    fences = [side for each in buffers for side in (each[:_FENCE_BYTES], each[-_FENCE_BYTES:])]
    intact = not fences or (torch.cat(fences) == _NAN_BYTE).all()
    assert intact, "a kernel wrote outside its result or workspace"
