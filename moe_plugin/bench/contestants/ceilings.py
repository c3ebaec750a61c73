"""The ceilings: all rows through the first expert's weights, on the vendor's dense GEMM."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin.backends.activation import Activation
from moe_plugin.bench.contestants.peers import activate
from moe_plugin.bench.timing import Mark
from moe_plugin.bench.workload import Workload


def _step(work: Workload, mark: Mark, is_mlp: bool) -> list[Tensor]:
    """The layer's arithmetic or, unless `is_mlp`, its six products alone. Wgrads add to fp32."""
    x, dy, probs, activation = work.x, work.dy, work.probs, work.problem.activation
    (w1, w2, *biases), (dw1, dw2, *bias_grads) = _of_first_expert(work)
    biases = biases if is_mlp else []
    mark("plan")

    h = F.linear(x, w1, biases[0] if biases else None)
    # For the products alone, any contiguous matrix of the right shape will do.
    a = _activation(activation, h, probs)[0] if is_mlp else h.view(-1, w2.shape[1])[: len(h)]
    mark("fc1_forward")
    y = F.linear(a, w2)
    if biases:
        y.addcmul_(probs.to(y.dtype)[:, None], biases[1])
    mark("fc2_forward")

    g = dy @ w2
    dh, a, dp = _activation(activation, h, probs, g) if is_mlp else (h, g, probs)
    if biases:
        dp = dp + dy @ biases[1]
    mark("fc2_dgrad")
    dx = dh @ w1
    mark("fc1_dgrad")

    _add_product(dw2, dy.T, a)
    if biases:
        bias_grads[1].add_(probs.to(dy.dtype) @ dy)
    mark("fc2_wgrad")
    _add_product(dw1, dh.T, x)
    if biases:
        bias_grads[0].add_(dh.sum(0, dtype=torch.float32))
    mark("fc1_wgrad")
    return [y, dx, dp]


CEILINGS = {"dense": partial(_step, is_mlp=True), "gemms": partial(_step, is_mlp=False)}


def _of_first_expert(work: Workload) -> tuple[list[Tensor], list[Tensor]]:
    """Its two weights and then any biases, and their gradients in the same order."""
    names = sorted(work.parameters, key=lambda name: name.endswith("bias"))
    return [work.parameters[n].data[0] for n in names], [work.main_grads[n][0] for n in names]


def _activation(
    activation: Activation, h: Tensor, probs: Tensor, g: Tensor | None = None
) -> list[Tensor]:
    """Return [a] for forward. For backward, pass g, the gradient of a, and get [dh, a, dp]."""
    if h.is_cuda:
        from moe_plugin.bench.contestants.dense_activation import in_one_pass

        return in_one_pass(activation, h, probs, g)
    if g is None:
        return [activate(activation, h, probs[:, None])]
    h, probs = h.detach().requires_grad_(), probs.detach().requires_grad_()
    dh, dp = torch.autograd.grad(a := activate(activation, h, probs[:, None]), (h, probs), g)
    return [dh, a.detach(), dp]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif left.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.add_(left @ right)
