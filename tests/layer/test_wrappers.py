"""Under any wrapper and any order of calls, `delay_wgrad` gives the undelayed gradient."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from moe_plugin import GroupedMLP
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.smoke


class Model(nn.Module):
    def __init__(self, delay, calls=1, recompute=False):
        super().__init__()
        torch.manual_seed(0)
        self.dense, self.calls, self.recompute = nn.Linear(8, 8), calls, recompute
        self.experts = GroupedMLP(2, 8, 8, bias=True, delay_wgrad=delay)

    def forward(self, x):
        x, rest = self.dense(x), ([2, 3], torch.ones(5))
        for _ in range(self.calls):
            again = self.recompute and checkpoint(self.experts, x, *rest, use_reentrant=True)
            x = again if self.recompute else self.experts(x, *rest)
        return x


def ddp(**options):
    return lambda model: DistributedDataParallel(model, **options)


def ddp_after_a_trial_call(model):
    model.kept = [model.experts(torch.ones(5, 8), [2, 3], torch.ones(5))]
    return DistributedDataParallel(model)


def ddp_without_the_experts(model):
    names = [name for name, _ in model.named_parameters() if "experts" in name]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    return DistributedDataParallel(model)


def hooks_of_its_own(model):
    """As Horovod and DeepSpeed reduce."""

    def reduce(parameter):
        return lambda *_: distributed.all_reduce(parameter.grad)

    model.nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in model.parameters()]
    for node, parameter in zip(model.nodes, model.parameters(), strict=True):
        node.register_hook(reduce(parameter))
    return model


def hooks_that_count(model):
    """It reduces all the gradients at once, when each has arrived."""
    parameters, arrived = [*model.parameters()], set()

    def note(parameter):
        arrived.add(parameter)
        if len(arrived) == len(parameters):
            arrived.clear()
            for each in parameters:
                distributed.all_reduce(each.grad)

    for parameter in parameters:
        parameter.register_post_accumulate_grad_hook(note)
    return model


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.init_device_mesh("cpu", (2,))
    fully_shard(model.experts, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def replicated(model):
    from torch.distributed._composable import replicate

    return replicate(model)


# The wrapper, and how the model and the loop differ from the plainest.
CASES = {
    "DDP": (ddp(), {}),
    "accumulation under no_sync": (ddp(), {"micro_batches": 2, "no_sync": True}),
    "accumulation without it": (ddp(), {"micro_batches": 2}),
    "a layer called twice": (ddp(), {"calls": 2}),
    "an L2 penalty": (ddp(), {"penalty": True}),
    "recomputation": (ddp(), {"recompute": True, "micro_batches": 2, "no_sync": True}),
    "static_graph": (ddp(static_graph=True), {}),
    "find_unused_parameters": (ddp(find_unused_parameters=True), {}),
    "bucket views": (ddp(gradient_as_bucket_view=True), {"micro_batches": 2, "no_sync": True}),
    "a call before wrapping": (ddp_after_a_trial_call, {"recompute": True, "micro_batches": 2}),
    "replicate": (replicated, {"penalty": True}),
    "another wrapper's hooks": (hooks_of_its_own, {"calls": 2}),
    "hooks on the parameters": (hooks_that_count, {"penalty": True}),
    "fully_shard": (sharded, {"micro_batches": 2}),
    "experts that DDP ignores": (ddp_without_the_experts, {"micro_batches": 2, "calls": 2}),
    "no wrapper": (lambda model: model, {"micro_batches": 2}),
}
STILL_DELAYED = {"experts that DDP ignores", "no wrapper"}


def train(wrap, delay, micro_batches=1, no_sync=False, penalty=False, **options):
    """Each step's gradients, and whether the experts' ever waited for `backward_dw()`."""
    wrapped = wrap(model := Model(delay, **options))
    optimizer, steps, waited = torch.optim.SGD(model.parameters(), lr=0.1), [], False
    generator = torch.Generator().manual_seed(distributed.get_rank())
    for _ in range(3):
        optimizer.zero_grad()
        for index in range(micro_batches):
            is_early = no_sync and index < micro_batches - 1
            with wrapped.no_sync() if is_early else contextlib.nullcontext():
                loss = wrapped(torch.randn(5, 8, generator=generator)).square().sum()
                if penalty:
                    loss = loss + sum(p.square().sum() for p in model.experts.parameters())
                loss.backward()
        waited |= bool(model.experts._queue)
        for _ in range(micro_batches * model.calls):
            model.experts.backward_dw()
        grads = [p.grad for p in model.parameters()]
        steps.append(copy.deepcopy([getattr(g, "to_local", lambda g=g: g)() for g in grads]))
        optimizer.step()
    return steps, waited


def compare_all():
    outcomes, told = {}, set()
    for name, (wrap, options) in CASES.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            (wanted, _), (actual, waited) = (train(wrap, d, **options) for d in (False, True))
        torch.testing.assert_close(actual, wanted, msg=lambda text, n=name: f"{n}: {text}")
        outcomes[name] = waited
        told |= {name for warning in caught if "delay_wgrad" in str(warning.message)}
    return outcomes, told


def test_every_wrapper_gives_the_undelayed_gradient_and_one_that_ends_the_delay_says_so():
    for outcomes, told in on_ranks(2, compare_all, cpu_mode=False):
        assert {name for name, waited in outcomes.items() if waited} == STILL_DELAYED
        assert told == CASES.keys() - STILL_DELAYED
