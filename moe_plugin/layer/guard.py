"""A stand-in for a parameter's gradient, through which the layer learns that it is being read.

Every update reads the gradients first, whether an optimizer makes it or a loop written by hand.
So that is the moment to finish delayed wgrads, and to stop trusting cached weights.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from moe_plugin.backends.weight_cache import WeightCache
from moe_plugin.functional.gradients import BUFFER_LOCK

_ADD = torch.ops.aten.add_.Tensor
_ZEROING = (torch.ops.aten.zero_.default, torch.ops.aten._foreach_zero_.default)


def _on_the_gradient(method: str) -> Callable[..., Any]:
    return lambda guard, *args, **kwargs: getattr(guard.read(), method)(*args, **kwargs)


class GradientGuard(Tensor):
    """It has no storage. Any operation on it but an addition or a zeroing counts as a read."""

    parameter: "weakref.ref[Tensor]"
    attribute: str  # "grad" or "main_grad"
    gradient: Tensor | None  # the sum so far
    awaited: list[Callable[[], None]]  # For each wgrad still to come, this runs it.
    caches: tuple[WeightCache, ...] = ()

    @classmethod
    def on(cls, parameter: Tensor, attribute: str) -> "GradientGuard":
        """Return the attribute's guard, which is put there if need be."""
        gradient = getattr(parameter, attribute)
        if isinstance(gradient, cls):
            if gradient.parameter() is parameter and gradient.attribute == attribute:
                return gradient
            gradient = gradient.read()
        dtype = getattr(parameter, "grad_dtype", None) if gradient is None else gradient.dtype
        shape, stride, dtype = parameter.shape, parameter.stride(), dtype or parameter.dtype
        guard = cls._make_wrapper_subclass(cls, shape, stride, dtype=dtype, device=parameter.device)
        guard.parameter, guard.attribute = weakref.ref(parameter), attribute
        guard.gradient, guard.awaited = gradient, []
        setattr(parameter, attribute, guard)
        return guard

    @property
    def is_in_place(self) -> bool:
        """If it is not, the gradient has been replaced, as by `zero_grad()`."""
        return getattr(self.parameter(), self.attribute, None) is self

    def accumulate(self, term: Tensor, adopt: bool = False) -> None:
        """With `adopt`, nobody else holds the term, so it may become the gradient."""
        if self.gradient is not None:
            self.gradient.add_(term)
        elif adopt and term.dtype == self.dtype and term.stride() == self.stride():
            self.gradient = term.detach()
        else:
            self._allocated().add_(term)

    def leave_if_idle(self) -> None:
        is_watched = self.caches and any(cache.promise for cache in self.caches)
        if not (self.awaited or is_watched) and self.is_in_place:
            setattr(self.parameter(), self.attribute, self.gradient)

    def read(self) -> Tensor:
        if self.awaited and self.attribute == "main_grad":
            # Its owner may have reduced it over the ranks, so running the wgrads now is too late.
            raise incomplete_gradient("main_grad was read", len(self.awaited))
        with BUFFER_LOCK:
            while self.awaited:
                self.awaited[0]()
            for cache in self.caches:
                cache.end()
            gradient = self._allocated()
            self.leave_if_idle()
        return gradient

    def _allocated(self) -> Tensor:
        if self.gradient is None:
            layout = self.shape, self.stride()
            empty = torch.empty_strided(*layout, dtype=self.dtype, device=self.device)
            self.gradient = empty.zero_()
        return self.gradient

    def _zeroed(self) -> Tensor:
        self.awaited.clear()
        return self._allocated()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: object, args: tuple[Any, ...], kwargs: dict | None = None
    ) -> Any:
        if operation is _ADD and not kwargs and not isinstance(args[1], cls):
            guard, term = args
            # Sums commute, so another use of the parameter need not wait for the wgrads.
            if not getattr(guard.parameter(), "overwrite_main_grad", False):
                with BUFFER_LOCK:
                    guard.accumulate(term)
                return guard
        unwrap = cls._zeroed if operation in _ZEROING else cls.read
        args, kwargs = tree_map_only(cls, unwrap, (args, kwargs or {}))
        return operation(*args, **kwargs)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    # These reach the storage without an operation.
    data_ptr = _on_the_gradient("data_ptr")
    untyped_storage = _on_the_gradient("untyped_storage")
    numpy = _on_the_gradient("numpy")
    tolist = _on_the_gradient("tolist")
    __deepcopy__ = _on_the_gradient("__deepcopy__")
    __reduce_ex__ = _on_the_gradient("__reduce_ex__")


def incomplete_gradient(event: str, passes: int) -> RuntimeError:
    return RuntimeError(
        f"{event} without the experts' gradients from {passes} backward pass(es). Call "
        "backward_dw() once for each first, call discard_wgrads() after a batch that you skip, or "
        "turn delay_wgrad off."
    )
