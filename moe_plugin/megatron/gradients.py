"""Gradient policies for Megatron-FSDP and for Megatron's CUDA graphs of a layer.

Both act only on a gradient that autograd really carries, so it is given zeros.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from moe_plugin.backends.interface import Destination
from moe_plugin.functional.gradients import Demand
from moe_plugin.layer.main_grad import MAIN_GRAD, MainGradPolicy


def is_under_megatron_fsdp(parameter: Tensor) -> bool:
    """A frozen parameter has only the second of these."""
    return hasattr(parameter, "get_main_grad") or hasattr(parameter, "__fsdp_param__")


def policy_for(parameter: Tensor, is_replayed: bool) -> MainGradPolicy:
    """`is_replayed` says that Megatron captures the layer, and fires the hooks after a replay."""
    if is_under_megatron_fsdp(parameter):
        return _FsdpPolicy(is_replayed)
    is_under_ddp = MAIN_GRAD.is_reduced_by_hook(parameter) or not parameter.requires_grad
    return _ZerosPolicy(is_replayed) if is_replayed and is_under_ddp else MAIN_GRAD


class _ZerosPolicy(MainGradPolicy):
    def __init__(self, is_replayed: bool) -> None:
        self._is_replayed = is_replayed

    def uses_buffers(self, demand: Demand) -> bool:
        """Megatron captures a layer's backward pass with `torch.autograd.grad`."""
        return self._is_replayed or not demand.is_returned

    def announce(self, parameter: Any) -> Tensor:
        if (hook := _hooks.get(parameter)) is None:
            hook = _hooks[parameter] = _AddOtherUses(parameter, self)
            parameter.register_hook(hook)
        parameter.grad_added_to_main_grad = True
        return hook.zeros.detach()  # Autograd adopts a new alias without a copy.


class _FsdpPolicy(_ZerosPolicy):
    """Megatron-FSDP lends a parameter a bucket for one backward pass."""

    lends_buffers = True

    def buffer_of(self, parameter: Any) -> Destination:
        parameter.main_grad = parameter.get_main_grad()
        # A lent bucket holds nothing until the layer's first call. `overwrite_main_grad` cannot
        # tell: before 0.20, it is set even where the bucket holds the earlier micro-batches.
        is_lent = parameter._gbuf.is_data_distributed
        is_begun = getattr(parameter, "grad_added_to_main_grad", False)
        return Destination(parameter.main_grad, accumulate=is_begun or not is_lent)


_hooks = WeakIdKeyDictionary()
# Parameters of one shape share their zeros, which go with the last of them.
_zeros: "weakref.WeakValueDictionary[object, Tensor]" = weakref.WeakValueDictionary()


class _AddOtherUses:
    """A hook. Megatron would drop what a regulariser, say, has added to the zeros."""

    def __init__(self, parameter: Tensor, policy: MainGradPolicy) -> None:
        self._parameter, self._policy = weakref.ref(parameter), policy
        shape, dtype, device = key = parameter.shape, parameter.dtype, parameter.device
        if (zeros := _zeros.get(key)) is None:
            zeros = _zeros[key] = torch.zeros(shape, dtype=dtype, device=device)
        self.zeros = zeros

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        parameter = self._parameter()
        is_announced = getattr(parameter, "grad_added_to_main_grad", False)
        if grad is None or not is_announced or grad.data_ptr() == self.zeros.data_ptr():
            return None
        buffer = self._policy.buffer_of(parameter)
        assert buffer is not None
        buffer._replace(accumulate=True).receive(grad)
        return self.zeros.detach()
