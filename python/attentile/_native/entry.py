"""Calls one function of the C API on PyTorch tensors, at little cost to the host.

All the structs of a call lie in one block of memory. The first call with a given signature (shapes,
strides, types, devices and options) packs the block, has the library validate it, and asks for its
workspace size. Later calls copy that block and write only the pointers into it. A call that is like
the last one with its options does not even build a signature: the library compares the tensors.
"""

import ctypes
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from attentile._errors import ArgumentError
from attentile._layout import Spec
from attentile._native.abi import Context
from attentile._native.huge_pages import ask_for_huge_pages
from attentile._native.library import (
    PARALLEL_FOR,
    THREAD_POOL,
    WORKSPACE_TOO_SMALL,
    check,
    library,
)
from attentile._native.pattern import Pattern
from attentile._storage import bytes_held, bytes_spanned, check_storage

Options = TypeVar("Options", bound=Hashable)
Tensors = Sequence[Tensor | None]

# Decoding with a growing cache makes a new signature at every step.
_MAX_PLANS = 1024
# On the CPU the library can allocate a workspace itself, and a small one sooner than PyTorch.
_SMALL_WORKSPACE_BYTES = 64 << 10
_WORD = 8
_ALIGNMENT = 16
_CPU = torch.device("cpu")

# torch.cuda.current_stream() builds a Python object, which takes longer than the rest of a call.
_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
allocate = torch.empty_strided
# What compiled code uses. It skips the parser and the dispatcher, and with them most of the time.
allocate_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


class Plan(NamedTuple):
    block: bytes
    # For each result that is wanted: its index, its pointer's word in the block, and its Spec.
    results: Sequence[tuple[int, int, Sequence[int], Sequence[int], torch.dtype]]
    workspace_bytes: int
    device: torch.device
    gpu: int | None
    spans: Sequence[int]  # the bytes of each input that is given


class Entry(Generic[Options]):
    """attentile_<name>, with its _workspace and _explain companions.

    Args:
        structs: the structs that the function takes before its context, by name.
        inputs: the tensors that it reads, as "struct.field". The first one sets the device.
        results: likewise, the tensors that it writes.
        result_specs: gives the layout of each result, or None for one that is not wanted. It must
            accept invalid inputs too, which the library then refuses.
        set_options: writes the options into the block.
    """

    def __init__(
        self,
        name: str,
        *,
        structs: dict[str, type[ctypes.Structure]],
        inputs: Sequence[str],
        results: Sequence[str],
        result_specs: Callable[[Any, Options], Sequence[Spec | None]],
        set_options: Callable[[Any, Options], None],
    ) -> None:
        members: dict[str, Any] = {**structs, "context": Context}
        block: Any = type("Block", (ctypes.Structure,), {"_fields_": list(members.items())})

        def word_of(struct: str, field: str) -> int:
            offset = getattr(block, struct).offset + getattr(members[struct], field).offset
            return int(offset) // _WORD

        self.name = name
        self.result_specs = result_specs
        self._set_options = set_options
        self._members = members
        self._block_type = block
        self._words_type = ctypes.c_uint64 * (ctypes.sizeof(block) // _WORD)
        self.copy_block = self._words_type.from_buffer_copy
        self._struct_offsets = [getattr(block, struct).offset for struct in members]
        self._inputs = [path.split(".") for path in inputs]
        self._input_names = [
            f"the gradient of {field}" if struct == "gradients" else field
            for struct, field in self._inputs
        ]
        self._results = [path.split(".") for path in results]
        self._input_words = [word_of(*path) for path in self._inputs]
        self.input_offsets = [word * _WORD for word in self._input_words]
        self._result_words = [word_of(*path) for path in self._results]
        self._workspace_word = word_of("context", "workspace")
        self._stream_word = word_of("context", "stream")
        self._threads_word = word_of("context", "threads")
        self._run = self._function("", len(members))
        self._workspace = self._function("_workspace", len(members) + 1)
        self._explain = self._function("_explain", len(members) + 1)
        self._plans: dict[Hashable, Plan] = {}
        self._patterns: dict[Hashable, Pattern] = {}  # of the signatures that have come again
        self._latest: dict[Options, tuple[Pattern, Plan]] = {}

    def __call__(self, inputs: Tensors, options: Options) -> list[Any]:
        """Allocates the results, runs the function on the current stream, and returns them."""
        latest = self._latest.get(options)
        if latest is not None:
            pattern, plan = latest
            words = self.copy_block(plan.block)
            if pattern.fill(tuple(inputs), words):
                status, results = self.launch(plan, words)
                if not status:
                    return results
                if status != WORKSPACE_TOO_SMALL:
                    check(status)
        return self._call_by_signature(inputs, options)

    def _call_by_signature(self, inputs: Tensors, options: Options) -> list[Any]:
        parts: list[Hashable] = [options, torch.get_num_threads()]
        pointers, held = [], []
        for index, x in enumerate(inputs):
            if x is not None:
                pointer = x.data_ptr()
                pointers.append((self._input_words[index], pointer))
                held.append(bytes_held(x))
                parts += index, pointer % _ALIGNMENT, x.shape, x.stride(), x.dtype, x.device
        signature = tuple(parts)

        plan = self._plans.get(signature)
        if plan is not None:
            if any(map(operator.lt, held, plan.spans)):
                check_storage(self.name, self._input_names, inputs)
            status, results = self._launch_with(plan, pointers)
            # ATTENTILE_KERNEL may have changed since the plan was made, and the workspace with it.
            if status != WORKSPACE_TOO_SMALL:
                check(status)
                pattern = self._patterns.get(signature)
                if pattern is None:
                    pattern = self._patterns[signature] = Pattern(inputs, self.input_offsets)
                self._latest[options] = pattern, plan
                return results

        self._latest.pop(options, None)
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
            self._patterns.clear()
            self._latest.clear()
        plan = self._plans[signature] = self._plan(inputs, options)
        status, results = self._launch_with(plan, pointers)
        check(status)
        return results

    def explain(self, inputs: Tensors, options: Options) -> str:
        text = ctypes.c_char_p()
        block = self._pack(inputs, self.result_specs(inputs, options), options)
        check(self._explain(*self._addresses(block), ctypes.byref(text)))
        return (text.value or b"").decode()

    def validate(self, inputs: Tensors, options: Options) -> None:
        """Checks a call on a device that the library has no kernels for, as if on the CPU."""
        results = self.result_specs(inputs, options)
        self._workspace_bytes(self._pack(inputs, results, options, as_cpu=True))

    def plan_for_repeats(self, inputs: Tensors, options: Options) -> Plan:
        """A plan whose workspace leaves a cache some room to grow."""
        plan = self._plan(inputs, options)
        block = self._block_type.from_buffer_copy(plan.block)
        struct, field = self._inputs[0]
        on_cpu = getattr(getattr(block, struct), field).device_type == 0
        size = plan.workspace_bytes * 5 // 4
        block.context.workspace_bytes = 0 if on_cpu and size < _SMALL_WORKSPACE_BYTES else size
        return plan._replace(block=bytes(block), workspace_bytes=block.context.workspace_bytes)

    def launch(self, plan: Plan, words: Any) -> tuple[int, list[Any]]:
        """Runs a copy of the plan's block that has its inputs. Returns the status and results."""
        _, wanted, workspace_bytes, device, gpu, _ = plan
        results: list[Any] = [None] * len(self._results)
        if gpu is not None and gpu == _current_gpu():
            empty = allocate_on_current_gpu
        else:

            def empty(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
                return allocate(shape, strides, dtype=dtype, device=device)

        for index, word, shape, strides, dtype in wanted:
            result = results[index] = empty(shape, strides, dtype)
            words[word] = result.data_ptr()
            if gpu is None:
                ask_for_huge_pages(result)
        if workspace_bytes:
            # Freed on return, which is safe: PyTorch reuses GPU memory only in stream order.
            workspace = empty((workspace_bytes,), (1,), torch.uint8)
            words[self._workspace_word] = workspace.data_ptr()
        if gpu is None:
            words[self._threads_word] = torch.get_num_threads()
        else:
            words[self._stream_word] = _raw_stream(gpu)
        offsets = self._struct_offsets
        first = ctypes.addressof(words)
        if len(offsets) == 2:
            return self._run(first, first + offsets[1]), results
        return self._run(*map(first.__add__, offsets)), results

    def _launch_with(self, plan: Plan, pointers: list[tuple[int, int]]) -> tuple[int, list[Any]]:
        words = self.copy_block(plan.block)
        for word, pointer in pointers:
            words[word] = pointer
        return self.launch(plan, words)

    def _plan(self, inputs: Tensors, options: Options) -> Plan:
        results = self.result_specs(inputs, options)
        block = self._pack(inputs, results, options)
        size = block.context.workspace_bytes = self._workspace_bytes(block)
        device = _device_of(inputs)
        wanted = [
            (i, self._result_words[i], tuple(spec.shape), tuple(spec.strides), spec.dtype)
            for i, spec in enumerate(results)
            if spec
        ]
        spans = [bytes_spanned(Spec.of(x)) for x in inputs if x is not None]
        gpu = device.index if device != _CPU else None
        return Plan(bytes(block), wanted, size, device, gpu, spans)

    def _pack(
        self,
        inputs: Tensors,
        results: Sequence[Spec | None],
        options: Options,
        as_cpu: bool = False,
    ) -> Any:
        """The block of a call, with stand-ins for pointers that have the real ones' alignment."""
        check_storage(self.name, self._input_names, inputs)
        block = self._block_type()
        for struct, kind in self._members.items():
            getattr(block, struct).size = ctypes.sizeof(kind)
        device = _device_of(inputs)
        for (struct, field), tensor in zip(self._inputs, inputs, strict=True):
            if tensor is None:
                continue
            label = f"{self.name}: {field}"
            if tensor.device != device:
                raise ArgumentError(
                    f"{label} is on {tensor.device} and {self._inputs[0][1]} is on {device}; "
                    "all tensors must be on one device"
                )
            view = getattr(getattr(block, struct), field)
            view.describe(label, Spec.of(tensor), _CPU if as_cpu else device)
            view.data = _ALIGNMENT + (0 if as_cpu else tensor.data_ptr() % _ALIGNMENT)
        for (struct, field), spec in zip(self._results, results, strict=True):
            if spec is not None:
                view = getattr(getattr(block, struct), field)
                view.describe(f"{self.name}: {field}", spec, _CPU if as_cpu else device)
                view.data = _ALIGNMENT
        self._set_options(block, options)
        block.context.parallel_for = PARALLEL_FOR
        block.context.pool = THREAD_POOL
        block.context.threads = torch.get_num_threads()
        return block

    def _workspace_bytes(self, block: Any) -> int:
        size = ctypes.c_size_t()
        check(self._workspace(*self._addresses(block), ctypes.byref(size)))
        return size.value

    def _addresses(self, block: Any) -> Iterator[int]:
        return map(ctypes.addressof(block).__add__, self._struct_offsets)

    def _function(self, suffix: str, pointers: int) -> Any:
        function = getattr(library, f"attentile_{self.name}{suffix}")
        function.argtypes = [ctypes.c_void_p] * pointers
        return function


def _device_of(inputs: Tensors) -> torch.device:
    return next(tensor.device for tensor in inputs if tensor is not None)
