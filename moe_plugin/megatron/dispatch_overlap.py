"""Runs delayed wgrads under schedules that never call `backward_dw()` themselves.

An autograd node stands before the layer's dispatch. Backward reaches it once the dispatch's
all-to-all is enqueued, and it puts the wgrad on a side stream, so that the two run together.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from moe_plugin.layer.delay import are_hidden
from moe_plugin.layer.wgrad_queue import WgradQueue
from moe_plugin.megatron.experts import FusedExperts


def run_wgrad_after_backward_of(dispatch_input: Tensor, experts: FusedExperts) -> Tensor:
    """Return the tensor to dispatch in place of the given one."""
    if (queue := experts._queue) is None or not (
        torch.is_grad_enabled() and experts.need_backward_dw()
    ):
        return dispatch_input
    # Parameters that the experts hide from autograd are visited from here, after their wgrad.
    # Otherwise an anchor keeps the node in the graph, even if all before the layer is frozen.
    owner = experts._owners_policy(weights := experts._held_weights())
    queue.next_call_is_linked = are_hidden(leaves := owner.graph_inputs(weights), owner)
    if not queue.next_call_is_linked:
        leaves = (torch.empty((), device="cpu", requires_grad=True),)
    return _WgradAfterDispatch.apply(queue, dispatch_input, *leaves)


class _WgradAfterDispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queue: WgradQueue, hidden_states: Tensor, *leaves: Tensor) -> Tensor:
        ctx.queue, ctx.leaves = queue, leaves
        return hidden_states

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queue: WgradQueue = ctx.queue
        if queue and grad.is_cuda:
            side = _side_stream(grad.device)
            with torch.cuda.stream(side):
                announcements = queue.run_oldest()
            torch.cuda.current_stream().wait_stream(side)
        else:  # Nothing waits after a backward pass that asked for no weight gradients.
            announcements = queue.run_oldest()
        return None, grad, *map((announcements or {}).get, ctx.leaves)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
