"""Decides whether a call goes through the custom op, and takes it there."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from moe_plugin.backends.interface import Weights, whole_tensors
from moe_plugin.backends.step import Batch, Routing
from moe_plugin.functional import ops
from moe_plugin.functional.choice import EngineChoice
from moe_plugin.functional.flops import is_dispatch_mode_active, report_flops
from moe_plugin.functional.inputs import checked_batch, compute_dtype

Eagerly = Callable[[Batch, Weights], Tensor]


def are_temporary(weights: Weights) -> bool:
    """Whether some may have been computed for this call, as a parametrization's are."""
    w2 = whole_tensors(weights.fc2.weight)[0]
    return not (isinstance(weights.first, nn.Parameter) and isinstance(w2, nn.Parameter))


def prefers_op(weights: Weights) -> bool:
    """The compiler, dispatch modes and the meta device all need an operation that PyTorch knows.

    So do temporary weights: eager mode holds them by identity, so checkpointing cannot free them.
    """
    if torch.compiler.is_compiling() or is_dispatch_mode_active():
        return True
    return are_temporary(weights) or weights.first.is_meta


def through_op(
    choice: EngineChoice, batch: Batch, weights: Weights, obstacle: str, eagerly: Eagerly
) -> Tensor:
    """Run the op or, if there is an obstacle, break the graph with the reason and run eagerly."""
    from moe_plugin.functional.plans import plan_for  # It imports the compiler.

    (x, probs, assignment), first = batch, weights.first
    if isinstance(assignment, Routing):
        if assignment.most_rows is not None:
            obstacle = obstacle or "the dispatcher's counts are read on the host"
        assignment = assignment.indices
    if forward_ad._current_level >= 0:  # The op would give zeros, where eager mode refuses.
        obstacle = obstacle or "it has no forward-mode derivative"
    plan, is_traceable, counts_on_device = plan_for(choice, batch, weights)
    if not is_traceable:
        obstacle = obstacle or "its backend runs an autograd graph of its own"
    if obstacle and not first.is_meta:
        if not torch.compiler.is_compiling():
            return eagerly(batch, weights)
        torch._dynamo.graph_break(msg="moe_plugin's experts cannot be traced: " + obstacle)
        return torch.compiler.disable(eagerly)(batch, weights)

    op = ops.experts
    if not torch.compiler.is_compiling():
        problem = ops.Plan.parse(plan).problem
        if first.is_meta:  # Only the fake kernel will run, and it checks nothing.
            checked_batch(problem, batch)
        report_flops(problem, batch.num_rows)
    elif first.is_cuda and not (counts_on_device and assignment.is_cuda):
        op = ops.uncapturable_experts
    tensors = [*weights.flat(), *weights.flat_factors()]
    y, _ = op(plan, x.to(compute_dtype(x)), assignment, probs, tensors)
    return y
