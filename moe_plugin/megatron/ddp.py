"""The gradient policy of `per_expert` parameters under Megatron's DDP.

With an autograd node and a hook for each of hundreds of parameters, the host would set the pace. So
the first expert's weight or bias leads: autograd sees only that one, and when it is visited, DDP is
told that the other experts' gradients are ready too.
"""

import operator
import weakref

from megatron.core.distributed import DistributedDataParallel
from torch import Tensor

from moe_plugin.backends.interface import Destination, Projection, Weights, whole_tensors
from moe_plugin.functional.gradients import Demand
from moe_plugin.layer.main_grad import MainGradPolicy

_FORM = operator.attrgetter("__class__", "shape", "dtype", "device")
_MAIN_GRAD = operator.attrgetter("main_grad")
_STATE = operator.attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


class LeadersPolicy(MainGradPolicy):
    """Lives as long as one layer is under one DDP."""

    def __init__(self, weights: Weights, ddp: DistributedDataParallel) -> None:
        self._parameters = weights.flat()
        groups = [whole_tensors(tensors) for each in weights for tensors in each.parameters()]
        self._leaders = Weights(*map(_first_experts, weights))
        self._followers = {id(group[0]): _Followers(group, ddp) for group in groups if group}
        self._holds = all(followers.share_a_form() for followers in self._followers.values())

    def holds_for(self, weights: Weights) -> bool:
        """Once a parameter is replaced, hooked or frozen alone, autograd sees them all for good."""
        self._holds = (
            self._holds
            and all(map(operator.is_, weights.flat(), self._parameters))
            and all(followers.are_plain() for followers in self._followers.values())
        )
        return self._holds

    def leaders(self, weights: Weights) -> Weights:
        return self._leaders

    def uses_buffers(self, demand: Demand) -> bool:
        if demand.is_returned:
            raise RuntimeError(
                "Under Megatron's DDP, torch.autograd.grad cannot return the gradients of experts "
                "with layout='per_expert'; call backward() and read main_grad, or use 'stacked'."
            )
        return True

    def buffer_of(self, parameter: Tensor) -> Destination | None:
        first = super().buffer_of(parameter)
        others = map(_MAIN_GRAD, self._followers[id(parameter)].parameters)
        buffers = (*whole_tensors(first and first.tensors), *others)
        if first is None or len({*map(_FORM, buffers)}) > 1:
            raise ValueError(
                "Some experts' main_grad is no longer like the one that DDP gave them; wrap the "
                "model in DDP again."
            )
        return Destination(buffers, first.accumulate)

    def announce(self, parameter: Tensor) -> Tensor | None:
        super().announce(parameter)
        self._followers[id(parameter)].mark_ready()
        return None


def _first_experts(projection: Projection) -> Projection:
    weight, bias = projection.parameters()
    return Projection(weight[0], None if bias is None else bias[0])


class _Followers:
    """The weights, or the biases, of all of a projection's experts but the first."""

    _are_ready = _is_hooked = False

    def __init__(self, group: tuple[Tensor, ...], ddp: DistributedDataParallel) -> None:
        self._leader, self.parameters, self._ddp = group[0], group[1:], weakref.ref(ddp)

    def mark_ready(self) -> None:
        """The hook comes after the leader's own, which waits for the wgrad's stream."""
        self._are_ready = True
        if not self._is_hooked:
            self._is_hooked = True
            tell = weakref.WeakMethod(self._tell_ddp)  # The collector misses cycles through hooks.
            self._leader.register_hook(lambda _: (alive := tell()) and alive())

    def share_a_form(self) -> bool:
        """Whether one GEMM can fill their `main_grad`s, or none of them has one."""
        buffers = [getattr(each, "main_grad", None) for each in (self._leader, *self.parameters)]
        return len({None if each is None else _FORM(each) for each in buffers}) == 1

    def are_plain(self) -> bool:
        leader = self._leader
        plain = [(leader.requires_grad, None, None)] * len(self.parameters)
        has_buffer = hasattr(leader, "main_grad") or not leader.requires_grad
        return has_buffer and [*map(_STATE, self.parameters)] == plain

    def _tell_ddp(self) -> None:
        """What DDP's own hook does for a parameter whose gradient is in `main_grad` already."""
        are_ready, self._are_ready = self._are_ready, False
        if not (are_ready and (ddp := self._ddp()) and ddp.ddp_config.overlap_grad_reduce):
            return
        if ddp.param_to_bucket_group[self._leader].is_last_microbatch:
            for parameter in self.parameters:
                buckets = ddp.param_to_bucket_group[parameter]
                buckets.register_grad_ready(parameter, ddp.force_all_reduce)
