"""The ceilings: all rows through the first expert's weights, on the vendor's dense GEMM."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin.backends.interface import Activation, Destination, Projection, Unquantised
from moe_plugin.backends.torch.kernels import HostGroups
from moe_plugin.bench.contestants.peers import activate


class BareGemms(Unquantised):
    """The six products alone, with fp32 accumulation of the wgrads. It is not an MLP."""

    def __init__(self, activation: Activation) -> None:
        self.activation = activation

    def group(self, counts: Tensor, num_rows: int) -> HostGroups:
        return HostGroups(counts, [num_rows], num_rows)

    def fc1_forward(
        self, groups: HostGroups, x: Tensor, probs: Tensor, fc1: Projection
    ) -> tuple[Tensor, Tensor]:
        h = F.linear(x, fc1.weight[0])
        return h, self._like_a(h)

    def fc2_forward(self, groups: HostGroups, a: Tensor, probs: Tensor, fc2: Projection) -> Tensor:
        return F.linear(a, fc2.weight[0])

    def fc2_dgrad(
        self, groups: HostGroups, dy: Tensor, h: Tensor, probs: Tensor, fc2: Projection
    ) -> tuple[Tensor, Tensor, Tensor]:
        return h, dy @ fc2.weight[0], probs

    def fc1_dgrad(self, groups: HostGroups, dh: Tensor, fc1: Projection) -> Tensor:
        return dh @ fc1.weight[0]

    def wgrad(
        self,
        groups: HostGroups,
        grad_output: Tensor,
        inputs: Tensor,
        bias_scale: Tensor | None,
        weight: Destination | None,
        bias: Destination | None,
    ) -> None:
        if weight is not None:
            _add_product(weight.tensors[0], grad_output.T, inputs)

    def _like_a(self, h: Tensor) -> Tensor:
        return h.view(self.activation.halves * len(h), -1)[: len(h)]


class DenseMLP(BareGemms):
    """The layer's whole arithmetic. On a GPU, the activation is one kernel each way."""

    def fc1_forward(
        self, groups: HostGroups, x: Tensor, probs: Tensor, fc1: Projection
    ) -> tuple[Tensor, Tensor]:
        h = F.linear(x, fc1.weight[0], None if fc1.bias is None else fc1.bias[0])
        if not h.is_cuda:
            return h, activate(self.activation, h, probs[:, None])
        from moe_plugin.bench.contestants import dense_activation

        return h, dense_activation.forward(self.activation, h, probs)

    def fc2_forward(self, groups: HostGroups, a: Tensor, probs: Tensor, fc2: Projection) -> Tensor:
        y = F.linear(a, fc2.weight[0])
        return y if fc2.bias is None else y.addcmul_(probs.to(y.dtype)[:, None], fc2.bias[0])

    def fc2_dgrad(
        self, groups: HostGroups, dy: Tensor, h: Tensor, probs: Tensor, fc2: Projection
    ) -> tuple[Tensor, Tensor, Tensor]:
        g = dy @ fc2.weight[0]
        if h.is_cuda:
            from moe_plugin.bench.contestants import dense_activation

            dh, a, dp = dense_activation.backward(self.activation, h, probs, g)
        else:
            leaves = h.detach().requires_grad_(), probs.detach().requires_grad_()
            a = activate(self.activation, leaves[0], leaves[1][:, None])
            dh, dp = torch.autograd.grad(a, leaves, g)
        return dh, a.detach(), dp if fc2.bias is None else dp + dy @ fc2.bias[0]

    def wgrad(
        self,
        groups: HostGroups,
        grad_output: Tensor,
        inputs: Tensor,
        bias_scale: Tensor | None,
        weight: Destination | None,
        bias: Destination | None,
    ) -> None:
        super().wgrad(groups, grad_output, inputs, bias_scale, weight, bias)
        if bias is not None and bias_scale is None:
            bias.tensors[0].add_(grad_output.sum(0, dtype=torch.float32))
        elif bias is not None and bias_scale is not None:
            bias.tensors[0].add_(bias_scale.to(grad_output.dtype) @ grad_output)


CEILINGS = {"dense": DenseMLP, "gemms": BareGemms}


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif left.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.add_(left @ right)
