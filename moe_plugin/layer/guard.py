"""A stand-in for a parameter's gradient, through which the layer learns that it is being read.

Every update reads the gradients first, whether an optimizer makes it or a loop written by hand.
So that is the moment to finish delayed wgrads, and to stop trusting cached weights.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from moe_plugin.backends.weight_cache import WeightCache
from moe_plugin.functional.gradients import BUFFER_LOCK

Ticket = Callable[[], None]  # stands for a wgrad that is still to come, and runs it when called

_ADD = torch.ops.aten.add_.Tensor
_ZEROING = (torch.ops.aten.zero_.default, torch.ops.aten._foreach_zero_.default)


def _on_the_gradient(method: str) -> Callable[..., Any]:
    return lambda guard, *args, **kwargs: getattr(guard.read(), method)(*args, **kwargs)


class GradientGuard(Tensor):
    """It has no storage. Any operation on it but an addition or a zeroing counts as a read."""

    __slots__ = ("attribute", "awaited", "buffer", "caches", "form", "gradient", "parameter")
    parameter: "weakref.ref[Tensor]"
    attribute: str  # "grad" or "main_grad"
    gradient: Tensor | None  # the sum so far
    awaited: list[Ticket]
    caches: tuple[WeightCache, ...]
    form: tuple[torch.dtype, tuple[int, ...]]  # its dtype and strides, which are slow to ask for
    buffer: "weakref.ref[Tensor]"  # the `main_grad` that it was made for

    @classmethod
    def on(cls, parameter: Tensor, attribute: str) -> "GradientGuard":
        """Return the attribute's guard, which is put there if need be."""
        gradient = getattr(parameter, attribute)
        if type(gradient) is cls:
            if gradient.parameter() is parameter and gradient.attribute == attribute:
                return gradient
            gradient = gradient.read()
        if attribute == "grad":
            guard = cls._like(parameter, gradient)
        elif (spare := _spares.pop(id(gradient), None)) is not None:
            guard = spare
        else:
            guard = cls._like(parameter, gradient)
            guard.buffer = weakref.ref(gradient, functools.partial(_spares.pop, id(gradient)))
        guard.parameter, guard.attribute = weakref.ref(parameter), attribute
        guard.gradient, guard.caches = gradient, ()
        setattr(parameter, attribute, guard)
        return guard

    @classmethod
    def _like(cls, parameter: Tensor, gradient: Tensor | None) -> "GradientGuard":
        if gradient is None:
            like, dtype = parameter, getattr(parameter, "grad_dtype", None) or parameter.dtype
        else:
            like, dtype = gradient, gradient.dtype
        shape, strides = like.shape, like.stride()
        guard = cls._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=like.device)
        torch._C._set_throw_on_mutable_data_ptr(guard)  # Native code would get a null pointer.
        guard.awaited, guard.form = [], (dtype, strides)
        return guard

    @property
    def is_in_place(self) -> bool:
        """If it is not, the gradient has been replaced, as by `zero_grad()`."""
        return getattr(self.parameter(), self.attribute, None) is self

    def accumulate(self, term: Tensor, adopt: bool = False) -> None:
        """With `adopt`, nobody else holds the term, so it may become the gradient."""
        if self.gradient is not None:
            self.gradient.add_(term)
        elif adopt and (term.dtype, term.stride()) == self.form:
            self.gradient = term
        else:
            self._allocated().add_(term)

    def leave_if_idle(self) -> None:
        is_watched = self.caches and any(cache.promise for cache in self.caches)
        parameter, attribute = self.parameter(), self.attribute
        if not (self.awaited or is_watched) and getattr(parameter, attribute, None) is self:
            setattr(parameter, attribute, self.gradient)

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
    storage_offset = _on_the_gradient("storage_offset")
    untyped_storage = _on_the_gradient("untyped_storage")
    apply_ = _on_the_gradient("apply_")
    numpy = _on_the_gradient("numpy")
    tolist = _on_the_gradient("tolist")
    __deepcopy__ = _on_the_gradient("__deepcopy__")
    __dlpack__ = _on_the_gradient("__dlpack__")
    __reduce_ex__ = _on_the_gradient("__reduce_ex__")

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.read().data = value


# Making a guard is the largest host cost that a step has for a parameter, so each `main_grad`'s
# guard is reused between steps. It is stored under the buffer's `id` until the buffer is freed.
_spares: dict[int, GradientGuard] = {}


def release(guards: dict[int, GradientGuard], ticket: Ticket) -> None:
    """Stop awaiting the ticket, and empty `guards`."""
    unshared = object()
    while guards:
        _, guard = guards.popitem()
        if ticket in guard.awaited:
            guard.awaited.remove(ticket)
        guard.leave_if_idle()
        # Whoever else holds the guard must still find the gradient behind it.
        is_spare = not guard.awaited and sys.getrefcount(guard) == sys.getrefcount(unshared)
        if is_spare and guard.attribute == "main_grad":
            _spares[id(guard.gradient)] = guard
            del guard.parameter, guard.gradient, guard.caches


def incomplete_gradient(event: str, passes: int) -> RuntimeError:
    return RuntimeError(
        f"{event} without the experts' gradients from {passes} backward pass(es). Call "
        "backward_dw() once for each first, call discard_wgrads() after a batch that you skip, or "
        "turn delay_wgrad off."
    )
