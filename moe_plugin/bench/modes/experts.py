"""The experts alone: checks each contestant against the loop, then times all in turns."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_plugin.backends.weight_cache import WeightCache
from moe_plugin.bench import contestants, footprint
from moe_plugin.bench.contestants import deepgemm
from moe_plugin.bench.contestants.ceilings import CEILINGS
from moe_plugin.bench.contestants.peers import Experts, loop
from moe_plugin.bench.kernel_step import kernel_step
from moe_plugin.bench.race import Race
from moe_plugin.bench.results import FP8_SUFFIX, Result, Task, compare, uses_grad
from moe_plugin.bench.timing import Mark, Step, unmarked
from moe_plugin.bench.workload import Counts, Workload, checked_error, poisoned_memory
from moe_plugin.installed import current_device

_BARE = (*CEILINGS, deepgemm.NAME)  # GEMMs with no autograd around them
_Build = Callable[[str], Experts]


def race(task: Task) -> list[Result]:
    work = Workload(task.shape, task.dtype, current_device(), task.fp8, task.layout)
    build = functools.cache(lambda name: contestants.build_experts(name, work))
    results, race = [], Race()
    for counts, names in _heats(task, work):
        results += (heat := [Result(task.name, counts.name, name) for name in names])
        race.enter(heat, functools.partial(_qualify, work, counts, build, _reference(work, counts)))
    for result, timed in race.run(task.repeats):
        if frozen := timed.get("frozen"):
            result.dgrad_ms = frozen.lap_ms()["backward"]
            result.wgrad_ms = timed["step"].lap_ms()["backward"] - result.dgrad_ms
        elif kernels := timed.get("step" if result.contestant in _BARE else "kernels"):
            laps = result.kernel_ms = kernels.lap_ms()
            result.forward_ms = result.forward_ms or laps["fc1_forward"] + laps["fc2_forward"]
            result.dgrad_ms = laps["fc2_dgrad"] + laps["fc1_dgrad"]
            result.wgrad_ms = laps["fc2_wgrad"] + laps["fc1_wgrad"]
        result.record_flops(task.shape.forward_flops)
    return compare(results)


def count_launches(task: Task, results: list[Result]) -> list[Result]:
    """Fill in the launches of a step, for each contestant's first row."""
    work = Workload(task.shape, task.dtype, current_device(), task.fp8, task.layout)
    build = functools.partial(contestants.build_experts, work=work)
    # Not as turns: all of these have run, so a crash here is the profiler's, and would recur.
    for result in results:
        if result.failure is None and result.counts != work.skewed.name:
            step = _steps(work, work.balanced, build, result)["step"]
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


def _steps(work: Workload, counts: Counts, build: _Build, result: Result) -> dict[str, Step]:
    """The whole step, and what else it takes to tell the dgrads from the wgrads."""
    if (name := result.contestant) == deepgemm.NAME:
        return {"step": deepgemm.step_of(work)}
    if name in CEILINGS:
        return {"step": functools.partial(CEILINGS[name], work)}
    experts = build(name)
    steps: dict[str, Step] = {"step": functools.partial(autograd_step, experts, work, counts)}
    if experts.leaves:
        steps["frozen"] = functools.partial(_frozen_step, experts, work, counts)
    engine = contestants.engine_of(name, work) if result.ours and not uses_grad(name) else None
    if engine and engine.kernels is not None:
        (cache := WeightCache()).start()
        bare = functools.partial(kernel_step, cache=cache if engine.problem.fp8 else None)
        placed = contestants.counts_for(engine, counts)
        steps["kernels"] = functools.partial(bare, engine.kernels, work, placed)
    return steps


def _qualify(
    work: Workload, counts: Counts, build: _Build, reference: list[Tensor], result: Result
) -> dict[str, Step]:
    """Check the results, and measure the memory."""
    name, steps = result.contestant, _steps(work, counts, build, result)
    with work.collecting_grads(), poisoned_memory() if result.ours else contextlib.nullcontext():
        outputs = steps["step"](unmarked)
    if name not in ("gemms", deepgemm.NAME):  # which compute no MLP
        outputs += work.main_grads.values()
        result.relative_error = checked_error(outputs, reference, work.tolerance_for(name))
    del outputs
    if name not in _BARE:
        result.peak_bytes = footprint.peak_bytes(steps["step"])
        x, probs = (rows.detach().requires_grad_() for rows in (work.x, work.probs))
        held = footprint.allocated(lambda: build(name).forward(x, counts, probs), work.device).held
        # y stands for x, which is as large. In FP8, our own kernels keep only a quantised copy.
        drops_x = name.endswith(FP8_SUFFIX) and "kernels" in steps
        result.saved_bytes = held + probs.nbytes - drops_x * x.nbytes
    return steps


def _frozen_step(experts: Experts, work: Workload, counts: Counts, mark: Mark) -> None:
    for leaf in experts.leaves:
        leaf.requires_grad_(False)
    try:
        autograd_step(experts, work, counts, mark)
    finally:
        for leaf in experts.leaves:
            leaf.requires_grad_(True)
