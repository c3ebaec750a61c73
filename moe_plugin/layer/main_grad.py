"""The gradient policy of parameters that may have a `main_grad`, as Megatron's DDP gives them."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from moe_plugin.backends.interface import Destination, Weights
from moe_plugin.functional.gradients import (
    BUFFER_LOCK,
    Backward,
    Delivered,
    Demand,
    Gradients,
    Nodes,
    follow_last_writer,
    stream_of,
)
from moe_plugin.layer.guard import GradientGuard


class MainGradPolicy:
    """A GEMM adds to `main_grad` itself. A parameter that has none is left to autograd."""

    lends_buffers = False  # for one backward pass, so that no gradient stays to be guarded

    def leaders(self, weights: Weights) -> Weights:
        """The parameters that autograd sees. A subclass may let one stand for all the experts'."""
        return weights

    def graph_inputs(self, weights: Weights) -> Sequence[Tensor]:
        return self.leaders(weights).flat()

    def attribute_for(self, parameter: Tensor) -> str:
        """Where the gradient stays until the update."""
        # Megatron-FSDP leaves a `main_grad` behind that it has taken back.
        is_kept = not hasattr(parameter, "get_main_grad")
        has_buffer = getattr(parameter, "main_grad", None) is not None
        return "main_grad" if has_buffer and is_kept else "grad"

    def buffer_of(self, parameter: Any) -> Destination | None:
        if self.attribute_for(parameter) == "grad":
            return None
        buffer = parameter.main_grad
        if type(buffer) is GradientGuard:
            buffer = buffer.gradient
        return Destination(buffer, not getattr(parameter, "overwrite_main_grad", False))

    def buffers_of(
        self, parameters: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Destination | None]:
        return [self.buffer_of(each) if wanted[i] else None for i, each in enumerate(parameters)]

    def is_reduced_by_hook(self, parameter: Tensor) -> bool:
        """Whether Megatron takes autograd's visit to the parameter to mean that it may reduce."""
        is_under_ddp = hasattr(parameter, "grad_added_to_main_grad")
        return self.lends_buffers or (is_under_ddp and self.attribute_for(parameter) == "main_grad")

    def uses_buffers(self, demand: Demand) -> bool:
        return not demand.is_returned

    def announce(self, parameter: Tensor) -> Tensor | None:
        """Say that the buffer has the gradient, and return what autograd is to carry instead."""
        if hasattr(parameter, "grad_added_to_main_grad"):
            if (hook := _hooks_before_ddp.get(parameter)) is None:
                hook = _hooks_before_ddp[parameter] = _HookBeforeDdp(parameter)
                parameter.register_hook(hook)
            hook.wgrad_stream = stream_of(parameter)
        return None

    def obstacle_to_tracing(self, weights: Weights) -> str:
        """Why the call cannot be a custom op, which only returns gradients. Empty if it can."""
        is_ours = any(
            p.requires_grad and (self.lends_buffers or self.attribute_for(p) == "main_grad")
            for p in weights.flat()
        )
        return "its gradients go to main_grad" if is_ours else ""

    def backward(self, run: Backward, weights: Weights, nodes: Nodes) -> Delivered:
        parameters = (weights := self.leaders(weights)).flat()
        demand = Demand.of(parameters, nodes)
        buffered = demand.wanted if self.uses_buffers(demand) else [False] * len(parameters)
        buffers = self.buffers_of(parameters, buffered)
        gradients = Gradients(weights, demand.wanted, buffers, check_main_grad)
        if not any(buffers):
            return run(gradients.destinations), gradients.finish()
        with BUFFER_LOCK:
            follow_last_writer(parameters[0])
            dgrads, results = run(gradients.destinations), gradients.finish()
        each = zip(parameters, buffers, results, strict=True)
        return dgrads, [self.announce(p) if buffer else result for p, buffer, result in each]


MAIN_GRAD = MainGradPolicy()


def check_main_grad(buffer: Tensor, parameter: Tensor) -> None:
    """Kernels reach it by address, so they would write outside one of the wrong size."""
    if (
        buffer.shape != parameter.shape
        or buffer.device != parameter.device
        or buffer.dtype not in (torch.float32, parameter.dtype)
    ):
        raise ValueError(
            f"main_grad is {buffer.dtype} {tuple(buffer.shape)} on {buffer.device}; make it "
            f"torch.float32 or {parameter.dtype}, with its parameter's shape "
            f"{tuple(parameter.shape)}, on {parameter.device}."
        )


_hooks_before_ddp = WeakIdKeyDictionary()


class _HookBeforeDdp:
    """Prepares for the hook of Megatron's DDP, which runs when autograd has visited a parameter.

    That hook asserts that `.grad` exists, adds it to `main_grad` unless `grad_added_to_main_grad`
    is set, and drops it.
    """

    wgrad_stream: torch.cuda.Stream | None = None

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = weakref.ref(parameter)
        self._zeros = parameter.new_zeros(()).expand(parameter.shape)

    def __call__(self, grad: Tensor | None) -> None:
        parameter: Any = self._parameter()
        # Hooks run on the stream on which DDP was built. Autograd orders that stream after ours
        # only when a tensor passes between them, so the reduction could overtake the wgrad.
        stream = self.wgrad_stream
        if stream is not None and stream != (now := torch.cuda.current_stream(parameter.device)):
            now.wait_stream(stream)
        # The layer hands autograd nothing. A real gradient comes from another use of the
        # parameter, such as a regulariser, and DDP must still add that one.
        parameter.grad_added_to_main_grad = grad is None
        if grad is None and parameter.grad is None:
            parameter.grad = self._zeros
