"""Whether a call goes through `ops`, and why it may not."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from moe_plugin.backends.interface import Weights, whole_tensors
from moe_plugin.functional import Call, Routing
from moe_plugin.functional.observed import is_counting_flops


def is_traced() -> bool:
    """By the compiler, or by selective activation checkpointing."""
    if torch.compiler.is_compiling():
        return True
    modes = _get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def are_temporary(weights: Weights) -> bool:
    """Whether some may have been computed for this call, as LoRA's are.

    The eager path holds its weights by identity, so checkpointing could not free these.
    """
    w1, w2 = whole_tensors(weights.fc1.weight)[0], whole_tensors(weights.fc2.weight)[0]
    if isinstance(w1, nn.Parameter) and isinstance(w2, nn.Parameter):
        return False
    return not (w1.is_meta or is_counting_flops())


def through_ops(
    call: Call, x: Tensor, choices: Any, probs: Tensor, weights: Weights, obstacle: str = ""
) -> Tensor | None:
    """The result, or None after a graph break that gives the reason."""
    from moe_plugin.functional import ops

    flat, routed = weights.flat(), isinstance(choices, Routing)
    if any(hasattr(tensor, "main_grad") or hasattr(tensor, "get_main_grad") for tensor in flat):
        obstacle = obstacle or "its gradients go to main_grad"
    if routed and choices.most_rows is not None:
        obstacle = obstacle or "DeepEP's counts are read on the host"
    if not obstacle and (plan := ops.plan_for(call, flat[0], routed)):
        choices = choices.indices if routed else choices
        choices = choices if isinstance(choices, Tensor) else torch.tensor(choices, device="cpu")
        return ops.run(plan, x, choices, probs, weights)
    if torch.compiler.is_compiling():
        obstacle = obstacle or "its backend is Transformer Engine, which runs a graph of its own"
        torch._dynamo.graph_break(msg="moe_plugin's experts cannot be traced: " + obstacle)
    return None
