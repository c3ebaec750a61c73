"""Real ranks on gloo and loopback, forked from a server that has already imported Megatron."""

import contextlib
import datetime
import gc
import multiprocessing.connection
import multiprocessing.forkserver
import os
import queue
import signal
import sys
import tempfile
import traceback
from unittest import mock

_TIMEOUT = 600  # tells a hang from work: the longest run needs about 270 s on a slow CPU
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TRITON_INTERPRET": "1",
}


class RankError(Exception):
    pass


def on_ranks(size, function, /, *args, **kwargs):
    """Call a module-level function on each of `size` new ranks, and return their results.

    They are in Megatron's CPU mode, unless `cpu_mode=False`.
    """
    return _run(size, function, args, kwargs, mortal=False)


def on_mortal_ranks(size, function, /, *args, **kwargs):
    """As in a real job, each rank leaves when it is done. One that was killed gives its signal."""
    return _run(size, function, args, kwargs, mortal=True)


def _run(size, function, args, kwargs, mortal):
    context = multiprocessing.get_context("forkserver")
    # The first function's module too, which may import as much again, as for Megatron-Bridge.
    context.set_forkserver_preload(["tests.support.warm", function.__module__])
    with mock.patch.dict(os.environ, _ENVIRONMENT):
        multiprocessing.forkserver.ensure_running()

    processes, results = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, f"{folder}/store", theirs, function, args, kwargs, mortal)
            processes[ours] = context.Process(target=_rank, args=arguments)
            processes[ours].start()
            theirs.close()
        try:
            while waiting := [pipe for pipe in processes if pipe not in results]:
                if not (ready := multiprocessing.connection.wait(waiting, _TIMEOUT)):
                    raise RankError("a rank hangs")
                results[ready[0]] = _result(ready[0], processes[ready[0]], mortal)
        finally:
            for process in processes.values():
                # With its group: Megatron 0.16 forks to write a checkpoint.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.join()
    return [results[pipe] for pipe in processes]


def _result(pipe, process, mortal):
    try:
        error, result = pipe.recv()
    except EOFError:
        process.join()
        if mortal and process.exitcode < 0:
            return signal.Signals(-process.exitcode)
        error = f"a rank ended with status {process.exitcode}"
    if error:
        raise RankError(error)
    return result


def _rank(rank, size, store, pipe, function, args, kwargs, mortal):
    from torch import distributed

    from moe_plugin.megatron.compat.cpu import run_megatron_on_cpu

    os.setpgrp()
    gc.disable()  # a rank is short-lived
    filesystem_async = sys.modules.get(
        "megatron.core.dist_checkpointing.strategies.filesystem_async"
    )
    if hasattr(filesystem_async, "_results_queue"):
        # 0.16 would spawn the manager of this queue, which takes longer than most tests.
        filesystem_async._results_queue = queue.SimpleQueue()
    try:
        if kwargs.pop("cpu_mode", True):
            run_megatron_on_cpu()
        timeout = datetime.timedelta(seconds=_TIMEOUT)
        distributed.init_process_group("gloo", f"file://{store}", timeout, size, rank)
        pipe.send((None, function(*args, **kwargs)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
    if not mortal:
        pipe.poll(_TIMEOUT)  # stay connected until the other ranks have finished too
