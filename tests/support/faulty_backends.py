"""Loaders for the self-check's process, which imports them by name."""

import os
import signal
import time
from pathlib import Path

from moe_plugin.backends.torch.kernels import TorchKernels


class _OneWrongGradient(TorchKernels):
    def wgrad(self, groups, operands, into):
        super().wgrad(groups, operands, into)
        if operands.gemm == "fc1_wgrad":
            into.weight.tensors.view(-1)[into.weight.tensors.argmax()] = 0


class _NotANumber(TorchKernels):
    def fc1_dgrad(self, *operands):
        return super().fc1_dgrad(*operands).fill_diagonal_(float("nan"))


def sound(problem, named):
    return TorchKernels(problem)


def one_wrong_gradient(problem, named):
    return _OneWrongGradient(problem)


def not_a_number(problem, named):
    return _NotANumber(problem)


def raises(problem, named):
    raise RuntimeError("CUDA error: an illegal memory access\nFor debugging, consider this.")


def crashes(problem, named):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(problem, named):
    Path(os.environ["HANG_REACHED"]).touch()
    time.sleep(600)
