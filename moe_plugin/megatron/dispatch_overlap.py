"""Runs delayed wgrads under schedules that never call `backward_dw()` themselves.

An autograd node stands before the layer's dispatch. Backward reaches it once the dispatch's
all-to-all is enqueued, and it puts the wgrad on a side stream, so that the two run together.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from moe_plugin.layer.grouped_mlp import GroupedMLP


def run_wgrad_after_backward_of(dispatch_input: Tensor, experts: GroupedMLP) -> Tensor:
    """Return the tensor to dispatch in place of the given one."""
    if not (torch.is_grad_enabled() and experts.need_backward_dw()):
        return dispatch_input
    # The anchor keeps the node in the graph even if everything before the layer is frozen.
    anchor = torch.empty((), device="cpu", requires_grad=True)
    return _WgradAfterDispatch.apply(experts, anchor, dispatch_input)


class _WgradAfterDispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, experts: GroupedMLP, anchor: Tensor, hidden_states: Tensor) -> Tensor:
        ctx.experts = experts
        return hidden_states

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        queue = ctx.experts._queue
        if queue and grad.is_cuda:
            side = _side_stream(grad.device)
            with torch.cuda.stream(side):
                queue.run_oldest()
            torch.cuda.current_stream().wait_stream(side)
        elif queue:  # empty after a backward pass that asked for no weight gradients
            queue.run_oldest()
        return None, None, grad


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
