"""Takes the tasks through a worker, and reports after each, so that a later fault loses nothing."""

import dataclasses
import importlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moe_plugin.bench import report
from moe_plugin.bench.modes import experts
from moe_plugin.bench.results import Result, Task, environment
from moe_plugin.bench.worker import Worker, WorkerError
from moe_plugin.errors import or_refuse

# The module of each mode. `host` replaces the CUDA driver, so the wheel leaves it out.
MODES = {
    "experts": "moe_plugin.bench.modes.experts",
    "layer": "moe_plugin.bench.modes.layer",
    "step": "moe_plugin.bench.modes.step",
    "lora": "moe_plugin.bench.modes.lora",
    "packed": "moe_plugin.bench.modes.packed",
    "host": "scripts.host_time.race",
}


def run_benchmark(
    worker: Worker, mode: str, tasks: Sequence[Task], output: Path | None, chart: Path | None
) -> bool:
    """Return whether all of our backends passed. A peer that fails is only reported."""
    machine = worker.call(environment)
    header = machine | {
        "mode": mode,
        "dtype": str(tasks[0].dtype).removeprefix("torch."),
        "fp8": tasks[0].fp8,
        "layout": tasks[0].layout,
        "fp32_router": tasks[0].fp32_router,
        "ranks": tasks[0].ranks,
        "repeats": tasks[0].repeats,
        "shapes": {task.name: vars(task.shape) for task in tasks},
    }
    if mode == "lora":
        header |= {"lora_rank": tasks[0].lora_rank, "top_k": tasks[0].top_k}
    if mode == "packed":
        header["layers"] = tasks[0].layers
    by_task: dict[str, list[Result]] = {}

    def save() -> list[Result]:
        results = [result for results in by_task.values() for result in results]
        write_json(output, header | {"results": [*map(dataclasses.asdict, results)]})
        return results

    save()
    print(", ".join(f"{name} {value}" for name, value in machine.items() if value), flush=True)
    passed = True
    for task in tasks:
        try:
            by_task[task.name] = worker.call(call_in, mode, "race", task)
        except WorkerError as error:
            by_task[task.name] = [Result(task.name, "any", "all", failure=str(error))]
            passed = False
        print(report.shape_report(task.name, by_task[task.name]), flush=True)
        results = save()
    if tasks[0].fp8:
        print(report.fp8_report({task.name: task.shape for task in tasks}, results), flush=True)
    if chart is not None:
        from moe_plugin.bench.chart import draw

        draw(results, f"{mode}, {header['dtype']}, {machine['device']}", chart)

    if mode == "experts" and machine["device"] != "CPU":
        try:
            for task in tasks:
                by_task[task.name] = worker.call(experts.count_launches, task, by_task[task.name])
                results = save()
        except WorkerError as error:
            print(f"\nCounting launches failed: {error}")
        print(report.launches_report(results))
    return passed and not any(result.failure and result.ours for result in results)


def call_in(mode: str, function: str, *arguments: object) -> Any:
    """Call into a mode. Some import Megatron or Triton, so only workers do."""
    return getattr(importlib.import_module(MODES[mode]), function)(*arguments)


def write_json(path: Path | None, document: dict[str, Any]) -> None:
    if path is not None:
        with or_refuse(f"--output {path} cannot be written", "name another file"):
            path.write_text(json.dumps(document, indent=2) + "\n")
