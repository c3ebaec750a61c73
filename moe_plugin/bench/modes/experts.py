"""The experts alone: checks each contestant against the loop, then times all in turns."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from moe_plugin.backends.weight_cache import WeightCache
from moe_plugin.bench import contestants, footprint
from moe_plugin.bench.contestants import deepgemm
from moe_plugin.bench.contestants.ceilings import CEILINGS
from moe_plugin.bench.contestants.peers import Experts, loop
from moe_plugin.bench.kernel_step import kernel_step
from moe_plugin.bench.results import FP8_SUFFIX, Result, Task, compare, current_device, uses_grad
from moe_plugin.bench.timing import Mark, Step, Timed, time_in_turns, unmarked
from moe_plugin.bench.worker import attempt
from moe_plugin.bench.workload import (
    FP8_TOLERANCE,
    TOLERANCES,
    Counts,
    Workload,
    checked_error,
    poisoned_memory,
)

_BARE = (*CEILINGS, deepgemm.NAME)  # GEMMs with no autograd around them


def race(task: Task) -> list[Result]:
    work = Workload(task.shape, task.dtype, current_device(), task.fp8, task.layout)
    built: dict[str, Experts] = {}
    entries = []
    for counts, names in _heats(task, work):
        reference = _reference(work, counts)
        for name in names:
            entry = _Entry(Result(task.name, counts.name, name), work, counts, built)
            entry.result.failure = attempt(name, functools.partial(entry.qualify, reference))
            entries.append(entry)
        del reference
    qualified = [entry for entry in entries if entry.result.failure is None]
    timed = [each for entry in qualified for each in entry.timed.values()]
    time_in_turns(timed, task.repeats, work.device)
    for entry in qualified:
        entry.record()
    return compare([entry.result for entry in entries])


def count_launches(task: Task, results: list[Result]) -> list[Result]:
    """Fill in the launches of a step, for each contestant's first row."""
    work = Workload(task.shape, task.dtype, current_device(), task.fp8, task.layout)
    # Not as turns: all of these have run, so a crash here is the profiler's, and would recur.
    for result in results:
        if result.failure is None and result.counts != work.skewed.name:
            step = _Entry(result, work, work.balanced, {}).steps()["step"]
            step(unmarked)  # anything that is made once is made now
            result.launches = footprint.launches(functools.partial(step, unmarked))
    return results


def autograd_step(experts: Experts, work: Workload, counts: Counts, mark: Mark) -> list[Any]:
    x, probs = work.x.detach().requires_grad_(), work.probs.detach().requires_grad_()
    y = experts.forward(x, counts, probs)
    mark("forward")
    y.backward(work.dy)
    mark("backward")
    return [y.detach(), x.grad, probs.grad]


def _heats(task: Task, work: Workload) -> list[tuple[Counts, list[str]]]:
    backends = task.backends or contestants.runnable_backends(work.problem, task.shape.bias)
    peers = contestants.installed_peers(contestants.PEERS) if task.peers is None else task.peers
    ours = contestants.ours_against(peers, backends, work)
    grouped = [*ours, *(name for name in peers if name not in _BARE)]
    races_deepgemm = deepgemm.NAME in peers and (task.fp8 or task.peers)
    bare = [deepgemm.NAME] if races_deepgemm else []
    heats = [(work.balanced, grouped + bare), (work.skewed, grouped)]
    if ceilings := [name for name in peers if name in CEILINGS]:
        all_in_first = torch.zeros_like(work.balanced.host)
        all_in_first[0] = task.shape.rows
        heats.append((work.counts("dense", all_in_first), ceilings))
    return heats


def _reference(work: Workload, counts: Counts) -> list[Tensor]:
    with work.collecting_grads():
        outputs = autograd_step(loop(work), work, counts, unmarked)
    return [*outputs, *(grad.clone() for grad in work.main_grads.values())]


class _Entry:
    """One contestant with one set of counts."""

    def __init__(
        self, result: Result, work: Workload, counts: Counts, built: dict[str, Experts]
    ) -> None:
        self.result, self.name = result, result.contestant
        self.work, self.counts, self.built = work, counts, built
        self.timed: dict[str, Timed] = {}

    def steps(self) -> dict[str, Step]:
        """The whole step, and what else it takes to tell the dgrads from the wgrads."""
        work, counts = self.work, self.counts
        if self.name == deepgemm.NAME:
            return {"step": deepgemm.step_of(work)}
        if self.name in CEILINGS:
            return {"step": functools.partial(CEILINGS[self.name], work)}
        if self.name not in self.built:
            self.built[self.name] = contestants.build_experts(self.name, work)
        experts = self.built[self.name]
        steps: dict[str, Step] = {"step": functools.partial(autograd_step, experts, work, counts)}
        if self.result.ours and not uses_grad(self.name):
            if (engine := contestants.engine_of(self.name, work)).kernels is not None:
                placed = contestants.counts_for(engine, counts)
                (cache := WeightCache()).start()
                steps["kernels"] = functools.partial(
                    kernel_step,
                    engine.kernels,
                    work,
                    placed,
                    cache=cache if engine.problem.fp8 else None,
                )
        elif experts.leaves:
            steps["frozen"] = functools.partial(_frozen_step, experts, work, counts)
        return steps

    def qualify(self, reference: list[Tensor]) -> None:
        """Check the results, and measure the memory. Raises if they are wrong."""
        work, result, steps = self.work, self.result, self.steps()
        with (
            work.collecting_grads(),
            poisoned_memory() if result.ours else contextlib.nullcontext(),
        ):
            outputs = steps["step"](unmarked)
        if self.name not in ("gemms", deepgemm.NAME):  # which compute no MLP
            outputs += work.main_grads.values()
            limit = FP8_TOLERANCE if self.name.endswith(FP8_SUFFIX) else TOLERANCES[work.dtype]
            result.relative_error = checked_error(outputs, reference, limit)
        del outputs
        if self.name not in _BARE:
            result.peak_bytes = footprint.allocated(
                lambda: steps["step"](unmarked), work.device
            ).peak
            result.saved_bytes = self._saved_bytes()
        self.timed = {kind: Timed(self.name, step) for kind, step in steps.items()}

    def record(self) -> None:
        result, step = self.result, self.timed["step"]
        result.failure = next((each.failure for each in self.timed.values() if each.failure), None)
        if result.failure:
            return
        result.record_step(step, self.work.device)
        if frozen := self.timed.get("frozen"):
            result.dgrad_ms = frozen.lap_ms()["backward"]
            result.wgrad_ms = step.lap_ms()["backward"] - result.dgrad_ms
        elif kernels := (step if self.name in _BARE else self.timed.get("kernels")):
            laps = result.kernel_ms = kernels.lap_ms()
            result.forward_ms = result.forward_ms or laps["fc1_forward"] + laps["fc2_forward"]
            result.dgrad_ms = laps["fc2_dgrad"] + laps["fc1_dgrad"]
            result.wgrad_ms = laps["fc2_wgrad"] + laps["fc1_wgrad"]
        result.record_flops(self.work.shape.forward_flops)

    def _saved_bytes(self) -> int:
        """What is still allocated after forward, with the inputs in place of y.

        In FP8 that has a quantised x already, and the layer lets go of the original.
        """
        work = self.work

        def forward() -> Tensor:
            x, probs = (rows.detach().requires_grad_() for rows in (work.x, work.probs))
            return self.built[self.name].forward(x, self.counts, probs)

        held = footprint.allocated(forward, work.device).held + work.probs.nbytes
        # Our own kernels keep only that copy.
        keeps_x = not (self.name.endswith(FP8_SUFFIX) and "kernels" in self.steps())
        return held if keeps_x else held - work.x.nbytes  # x is as large as y


def _frozen_step(experts: Experts, work: Workload, counts: Counts, mark: Mark) -> None:
    for leaf in experts.leaves:
        leaf.requires_grad_(False)
    try:
        autograd_step(experts, work, counts, mark)
    finally:
        for leaf in experts.leaves:
            leaf.requires_grad_(True)
