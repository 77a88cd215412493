"""A true mask that takes no memory until something reads it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attentile._transformers.visibility import CAUSAL, Visibility, read_mask

# Methods and properties that do not depend on a tensor's elements. torch.compile asks for most.
_ABOUT_THE_OUTLINE = frozenset(
    {
        *("__get__", "__len__", "size", "dim", "ndimension", "numel", "element_size", "get_device"),
        *("stride", "storage_offset", "untyped_storage", "is_contiguous", "_is_view"),
        *("is_floating_point", "is_complex", "is_conj", "is_neg", "is_inference"),
    }
)
_VIEWS = tuple(getattr(Tensor, name).__get__ for name in ("data", "T", "mT", "H", "mH", "real"))
_SET_REQUIRES_GRAD = Tensor.requires_grad.__set__  # type: ignore[attr-defined]
_BYPASSED = "attentile: this attention mask is computed on demand; pass mask.clone() here instead"
_forbid_reading = getattr(torch._C, "_set_storage_access_error_msg", None)


class LazyMask(Tensor):
    """To a model it is a `[B, 1, L, S]` mask, bool or additive. To a layer it is a `Visibility`.

    The first operation that needs the elements writes them out, and every operation runs on that
    tensor from then on.
    """

    outline: Tensor  # one element, expanded: it has the mask's shape, type and device
    visibility: Visibility
    written: Tensor | None
    written_version: object

    @staticmethod
    def of(outline: Tensor, visibility: Visibility) -> Tensor:
        mask = outline.as_subclass(LazyMask)
        mask.outline, mask.visibility = outline, visibility
        mask.written = mask.written_version = None
        if not torch.compiler.is_compiling():
            # torch.tensor and C++ extensions bypass __torch_function__, and would read the outline.
            if _forbid_reading is None:
                return write_out(outline, visibility)
            _forbid_reading(mask, _BYPASSED)
        return mask

    def current_visibility(self) -> Visibility:
        """`visibility`, unless the model may have edited the mask in place."""
        if self.written is None:
            return self.visibility
        if not torch.compiler.is_compiling() and _edits(self.written) == self.written_version:
            return self.visibility
        return read_mask(self.written, "the model")

    def elements(self) -> Tensor:
        if self.written is None and torch.compiler.is_compiling():
            self.written = write_out(self.outline, self.visibility)
        elif self.written is None:
            with torch.inference_mode(False):  # a tensor made in that mode does not count its edits
                self.written = write_out(self.outline, self.visibility)
            self.written_version = _edits(self.written)
        return self.written

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        mask = args[0] if args else None
        if isinstance(mask, LazyMask):
            about_the_outline = func.__name__ in _ABOUT_THE_OUTLINE and func not in _VIEWS
            if about_the_outline or func == _SET_REQUIRES_GRAD:
                return func(mask.outline, *args[1:], **kwargs)
            # generate, checkpointing and sharding do these to masks that they never read.
            if mask.written is None and func in (Tensor.contiguous, Tensor.detach):
                return mask
            if mask.written is None and func is Tensor.repeat_interleave:
                repeated = mask.with_heads_repeated(*args[1:], **kwargs)
                if repeated is not None:
                    return repeated
            if mask.written is None and func is Tensor.to and not kwargs.get("copy"):
                target = mask.outline.new_empty(0).to(*_plain(args[1:]), **kwargs)
                if target.is_floating_point() and mask.outline.is_floating_point():
                    return mask.moved(target)
                if target.dtype == mask.outline.dtype:
                    return mask.moved(target)
        return func(*_plain(args), **{name: _plain(each) for name, each in kwargs.items()})

    def with_heads_repeated(self, repeats: Any, dim: int | None = None, **_: Any) -> Tensor | None:
        """Lists serve groups of heads as they are. None for any other use of repeat_interleave."""
        if self.visibility.selection is None or dim != 1 or not isinstance(repeats, int):
            return None
        batch, heads, *sizes = self.outline.shape
        outline = self.outline.new_empty(()).expand(batch, heads * repeats, *sizes)
        return LazyMask.of(outline, self.visibility)

    def moved(self, target: Tensor) -> Tensor:
        """The same mask with the type and device of `target`."""
        if (target.dtype, target.device) == (self.outline.dtype, self.outline.device):
            return self
        ranges, mask = (
            None if each is None else each.to(target.device)
            for each in (self.visibility.ranges, self.visibility.mask)
        )
        visibility = self.visibility._replace(ranges=ranges, mask=mask)
        if (lists := visibility.selection) is not None:
            visibility = visibility.among(lists._replace(indices=lists.indices.to(target.device)))
        return LazyMask.of(target.new_empty(()).expand(self.outline.shape), visibility)


def write_out(outline: Tensor, visibility: Visibility) -> Tensor:
    """The elements: True or 0 where a key is seen, and False or the lowest number elsewhere."""
    heads, queries, keys = outline.shape[-3:]
    visibility = visibility.without_lists(heads, keys)
    key = torch.arange(keys, device=outline.device)
    if visibility.window == CAUSAL:
        kept = key <= torch.arange(keys - queries, keys, device=outline.device)[:, None]
    elif visibility.ranges is not None:
        kept = (visibility.ranges[..., :1] <= key) & (key < visibility.ranges[..., 1:])
    else:
        assert visibility.mask is not None
        kept = visibility.mask
    if outline.is_floating_point():
        kept = torch.where(kept, outline.new_zeros(()), torch.finfo(outline.dtype).min)
    return kept.expand(outline.shape).contiguous()


def _edits(tensor: Tensor) -> object:
    """How often it was written. Should PyTorch stop saying so, a value that equals no other."""
    return getattr(tensor, "_version", object())


def _plain(value: Any) -> Any:
    if isinstance(value, LazyMask):
        return value.elements()
    if type(value) in (list, tuple):
        return type(value)([_plain(each) for each in value])
    return value
