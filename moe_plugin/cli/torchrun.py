"""Runs this node's ranks of `moe-plugin train` under torchrun, and lets them save on a signal."""

import contextlib
import logging
import os
import signal
from collections.abc import Sequence
from types import FrameType

import psutil
import torch
from torch.distributed import DistError
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import api as ranks_api
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from moe_plugin.cli.exits import say_error
from moe_plugin.errors import RunError, SettingError, first_line


def launch(arguments: Sequence[str]) -> int:
    options = torchrun.parse_args([*_placement(), "--module", "moe_plugin", "train", *arguments])
    if int(options.nproc_per_node) > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun would, under a banner
    _let_ranks_save_on_a_signal()
    ranks_api.logger.setLevel(logging.CRITICAL)  # it would bury a rank's own message
    try:
        torchrun.run(options)
    except ChildFailedError as error:
        return _report(error)
    except ranks_api.SignalException as error:
        return 128 + error.sigval
    except DistError as error:
        cause = first_line(error)
        raise RunError(
            f"The nodes did not meet; check NNODES, MASTER_ADDR and MASTER_PORT on each. {cause}."
        ) from error
    return 0


def _placement() -> list[str]:
    """torchrun's flags for this node's place in the job."""
    nodes = _integer("NNODES", default=1, low=1)
    for name in ("NODE_RANK", "MASTER_ADDR"):
        if nodes > 1 and not _variable(name):
            raise SettingError(f"NNODES={nodes} needs {name}; set it on every node.")
    node = _integer("NODE_RANK", default=0, low=0)
    if node >= nodes:
        raise SettingError(f"NODE_RANK={node} must be less than NNODES={nodes}; change one.")

    flags = [f"--nnodes={nodes}", f"--nproc-per-node={_ranks_per_node()}"]
    if nodes > 1:
        port = _integer("MASTER_PORT", default=29500, low=1, high=65535)
        address = _variable("MASTER_ADDR")
        return [*flags, f"--node-rank={node}", f"--master-addr={address}", f"--master-port={port}"]
    # A free port on loopback, so that runs can share a machine, whatever its name resolves to.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    return [*flags, *meeting, "--local-addr=127.0.0.1"]


def _ranks_per_node() -> int:
    gpus = torch.cuda.device_count()
    if _variable("NPROC_PER_NODE") in ("", "auto", "gpu"):
        return gpus or 1
    ranks = _integer("NPROC_PER_NODE", default=1, low=1)
    if ranks > gpus > 0:
        raise SettingError(f"NPROC_PER_NODE={ranks} exceeds this node's {gpus} GPUs; lower it.")
    return ranks


def _variable(name: str) -> str:
    """Kubernetes operators set the spelling that torchrun itself reads, with PET_ in front."""
    return os.environ.get(name) or os.environ.get(f"PET_{name}", "")


def _integer(name: str, default: int, low: int, high: int | None = None) -> int:
    text = _variable(name) or str(default)
    if text.isdecimal() and low <= int(text) <= (high or int(text)):
        return int(text)
    bounds = f"from {low} to {high}" if high else f"of {low} or more"
    raise SettingError(f"{name}={text} is not valid; use an integer {bounds}.")


def _let_ranks_save_on_a_signal() -> None:
    """Pass SIGTERM and the first Ctrl-C on, and watch the ranks for as long as their save takes.

    torchrun would kill them after 30 s, which torch 2.11 has no setting for, and would then
    report a failure however they had ended. It installs this handler as it starts the ranks, so
    until then SIGTERM ends the launcher at once, even while it waits for other nodes.
    """
    shut_down = ranks_api._terminate_process_handler
    passed_on: set[int] = {signal.SIGTERM, signal.SIGINT}

    def handle(signum: int, frame: FrameType | None) -> None:
        ranks = psutil.Process().children()
        if signum not in passed_on or not ranks:
            shut_down(signum, frame)
        if signum == signal.SIGINT:
            passed_on.remove(signum)
        for rank in ranks:  # and not their process groups, whose helpers write the checkpoint
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.send_signal(signum)

    ranks_api._terminate_process_handler = handle


def _report(error: ChildFailedError) -> int:
    """Name the ranks that were killed. Those that exited have said why themselves."""
    _, first = error.get_first_failure()
    for rank, failure in error.failures.items():
        # torchrun ends the others with SIGTERM, and 30 s later kills those stuck in a collective.
        terminated = failure is not first and failure.exitcode == -signal.SIGTERM
        killed_later = failure.timestamp > first.timestamp + 1  # in whole seconds
        if failure.exitcode < 0 and not (terminated or killed_later):
            say_error(f"Rank {rank} was killed by {failure.signal_name()}.")
    return first.exitcode if first.exitcode > 0 else 128 - first.exitcode
