"""Loaders for the self-check's process, which imports them by name."""

import os
import signal
import time
from pathlib import Path

from moe_plugin.backends.torch.kernels import TorchKernels


def sound(problem, named):
    kernels = TorchKernels(problem)
    kernels.problem, kernels.tiles = problem, ()
    return kernels


def one_wrong_gradient(problem, named):
    kernels = sound(problem, named)
    right = kernels.wgrad

    def wgrad(groups, grad_output, inputs, bias_scale, weight, bias):
        right(groups, grad_output, inputs, bias_scale, weight, bias)
        if bias_scale is None:
            weight.tensors.view(-1)[weight.tensors.argmax()] = 0

    kernels.wgrad = wgrad
    return kernels


def not_a_number(problem, named):
    kernels = sound(problem, named)
    right = kernels.fc1_dgrad
    kernels.fc1_dgrad = lambda *operands: right(*operands).fill_diagonal_(float("nan"))
    return kernels


def raises(problem, named):
    raise RuntimeError("CUDA error: an illegal memory access\nFor debugging, consider this.")


def crashes(problem, named):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(problem, named):
    Path(os.environ["HANG_REACHED"]).touch()
    time.sleep(600)
