"""Shares the time for tuning among the backends and shapes, and keeps the tile table."""

import time
from collections.abc import Sequence
from pathlib import Path

from moe_plugin.backends.gpu.tile_table import TABLE_VARIABLE, Key, read_table, write_table
from moe_plugin.bench.contestants import runnable_backends
from moe_plugin.bench.results import Task
from moe_plugin.bench.tune import sweep
from moe_plugin.bench.worker import Worker, WorkerError
from moe_plugin.errors import SettingError
from moe_plugin.installed import current_device


def run_tuning(worker: Worker, tasks: Sequence[Task], seconds: float, path: Path) -> bool:
    """Entries for other problems stay in the table. Return whether every sweep finished."""
    table = read_table(path) if path.exists() else {}
    sweeps: dict[Key, Task] = {}
    for task in tasks:
        for key in worker.call(_tunable, task):
            if sweeps.setdefault(key, task) is not task:
                print(f"{task.name} takes the tiles of {sweeps[key].name}, which has its sizes.")
    if not sweeps:
        raise SettingError(
            "--tune found no backend that has tiles; run it on a GPU, not for torch."
        )
    write_table(path, table)

    end, finished = time.time() + seconds, True
    for index, (key, task) in enumerate(sweeps.items()):
        print(f"\n{task.name}, {key.backend}, {key.arch}", flush=True)
        if (left := end - time.time()) <= 0:
            print("not tuned: the time is up")
            continue
        try:
            deadline = time.time() + left / (len(sweeps) - index)
            tiles, log = worker.call(sweep.sweep, key, task, deadline)
        except WorkerError as error:
            print(f"failed: {error}")
            finished = False
            continue
        if log:
            table[key] = tiles
            write_table(path, table)
        print("\n".join(log) or "not tuned: no candidate was tried in time", flush=True)
    print(f"\nTo use the table: export {TABLE_VARIABLE}={path.resolve()}")
    return finished


def _tunable(task: Task) -> list[Key]:
    problem = task.shape.problem(task.dtype, current_device())
    keys = (sweep.key_for(name, problem) for name in task.backends or runnable_backends(problem))
    return [key for key in keys if key is not None]
