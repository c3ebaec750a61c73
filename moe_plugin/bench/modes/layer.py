"""A whole `MoELayer` on one rank or several: the router, the dispatcher and the experts."""

from typing import Any

import torch
from torch import Tensor, distributed

from moe_plugin.bench import contestants, footprint
from moe_plugin.bench.contestants import rivals, stock
from moe_plugin.bench.contestants.peers import Experts
from moe_plugin.bench.modes.experts import autograd_step
from moe_plugin.bench.race import Race
from moe_plugin.bench.results import Result, Task, compare
from moe_plugin.bench.timing import Mark, Step, unmarked
from moe_plugin.bench.workload import Workload, checked_error, move_grad
from moe_plugin.errors import SettingError
from moe_plugin.installed import current_device


def race(task: Task) -> list[Result]:
    stock.start_megatron()  # which gives each rank its GPU
    seed = distributed.get_rank()
    work = Workload(task.shape, task.dtype, current_device(), task.fp8, task.layout, seed)
    work.fp32_router, work.top_k = task.fp32_router, task.top_k
    if task.shape.rows % (top_k := stock.top_k(work)):
        raise SettingError(
            f"--mode layer routes each token of {task.name} to {top_k} experts, but it has "
            f"{task.shape.rows} rows; use a multiple of {top_k}."
        )
    backends = task.backends or contestants.runnable_backends(work.problem, task.shape.bias)
    usual = contestants.LAYER_PEERS if rivals.suit(work) else stock.STOCK
    usual = contestants.PEERS_ON_RANKS if task.ranks > 1 else usual
    peers = contestants.installed_peers(usual) if task.peers is None else task.peers
    reference = [tensor.clone() for tensor in _Layer("sequential", work).outcome()]
    names = (*contestants.ours_against(peers, backends, work), *peers)
    results = [Result(task.name, "routed", name) for name in names]

    def qualify(result: Result) -> dict[str, Step]:
        layer = _Layer(name := result.contestant, work)
        result.relative_error = checked_error(layer.outcome(), reference, work.tolerance_for(name))
        if task.ranks == 1 or work.device.type == "cuda":  # gloo's threads free memory unseen
            result.peak_bytes = footprint.peak_bytes(layer.step)
            result.saved_bytes = footprint.allocated(layer.graph, work.device).held
        if task.ranks > 1:
            result.sent_bytes = footprint.sent_bytes(lambda: layer.step(unmarked), work.device)
        elif name not in rivals.RIVALS:  # which take no sorted rows
            return {"step": layer.step, "experts": layer.experts_step}
        return {"step": layer.step}

    race = Race().enter(results, qualify)
    reference.clear()
    for result, timed in race.run(task.repeats):
        result.record_flops(task.shape.forward_flops)
        if experts := timed.get("experts"):
            result.outside_experts_ms = result.step_ms - experts.total_ms
    return compare(results)


class _Layer:
    def __init__(self, name: str, work: Workload) -> None:
        self.work = work
        self.layer = (rivals if name in rivals.RIVALS else stock).moe_layer(name, work)
        self.tokens = work.shape.rows // stock.top_k(work)
        self.counts = work.balanced  # until `outcome` has seen the router's
        generator = torch.Generator().manual_seed(0)  # the same router for everyone
        for parameter in self.layer.router.to(work.device).parameters():
            values = torch.randn(parameter.shape, generator=generator) / work.x.shape[1] ** 0.5
            parameter.data.copy_(values)
            parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
            move_grad(parameter, parameter.main_grad)

    def step(self, mark: Mark) -> list[Any]:
        x = self.work.x[: self.tokens, None].detach().requires_grad_()
        y, _ = self.layer(x)
        mark("forward")
        y.backward(self.work.dy[: self.tokens, None])
        mark("backward")
        return [y.detach(), x.grad]

    def graph(self) -> Any:
        """All that a forward keeps for backward, with the tokens and without the output."""
        tokens = self.work.x[: self.tokens, None].clone().requires_grad_()
        return self.layer(tokens)[0].grad_fn

    def experts_step(self, mark: Mark) -> None:
        """The experts' share of `step`: the same counts, and no routing."""
        experts = Experts(lambda x, counts, probs: self.layer.experts(x, counts.host, probs)[0])
        autograd_step(experts, self.work, self.counts, mark)

    def outcome(self) -> list[Tensor]:
        def note_counts(_: object, __: object, routes: tuple[Tensor, Tensor]) -> None:
            self.counts = self.work.counts("routed", routes[1].sum(0))

        with self.work.collecting_grads(), self.layer.router.register_forward_hook(note_counts):
            outputs = self.step(unmarked)
        router_grads = [parameter.main_grad for parameter in self.layer.router.parameters()]
        return [*outputs, *router_grads, *self.work.main_grads.values()]
