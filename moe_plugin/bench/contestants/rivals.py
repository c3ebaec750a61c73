"""Other projects' experts, which take tokens, top-k indices and weights as we do."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_plugin.backends.activation import Activation
from moe_plugin.bench.contestants import optional, stock
from moe_plugin.bench.families import meta_experts
from moe_plugin.bench.results import GRAD_SUFFIX
from moe_plugin.bench.shapes import Shape
from moe_plugin.bench.workload import Workload
from moe_plugin.errors import SettingError

_meta_experts = functools.cache(meta_experts)


def _liger(tokens: Tensor, indices: Tensor, probs: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    from liger_kernel.ops import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(tokens, w1, w2, indices.int(), probs)


def _sonicmoe(tokens: Tensor, indices: Tensor, probs: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    from sonicmoe.enums import ActivationType
    from sonicmoe.functional import moe_general_routing_inputs

    slots = torch.arange(indices.numel(), dtype=torch.int32, device=tokens.device)
    routes = probs.flatten(), slots // indices.shape[1], indices.flatten().int()
    weights = w1.permute(1, 2, 0), None, w2.permute(1, 2, 0), None
    stream = torch.cuda.current_stream().cuda_stream
    return moe_general_routing_inputs(
        tokens, *routes, *weights, len(w1), stream, ActivationType.SWIGLU, concat_layout=True
    )[0]


def _transformers(
    tokens: Tensor, indices: Tensor, probs: Tensor, w1: Tensor, w2: Tensor, kind: str = "grouped_mm"
) -> Tensor:
    experts = _meta_experts(Shape(w2.shape[1], w2.shape[2], len(w2), rows=0), kind)
    experts.gate_up_proj, experts.down_proj = w1, w2
    return experts(tokens, indices, probs)


RIVALS: dict[str, Callable[..., Tensor]] = {
    "liger": _liger,
    "sonicmoe": _sonicmoe,
    "transformers": _transformers,
    "transformers_eager": functools.partial(_transformers, kind="eager"),
}


def suit(work: Workload) -> bool:
    return not work.shape.bias and work.problem.activation == Activation.named("swiglu")


def moe_layer(name: str, work: Workload) -> Any:
    """Behind the same router and dispatcher as ours, so that only the kernels differ."""
    optional.require(name)
    if not suit(work):
        raise SettingError(f"{name} is compared only on plain SwiGLU; use another shape.")
    layer = stock.moe_layer("torch" + GRAD_SUFFIX, work, layout="stacked")
    weights = layer.experts.linear_fc1.weight, layer.experts.linear_fc2.weight

    def forward(tokens: Tensor, _: None, probs: Tensor, routing: Any) -> tuple[Tensor, None]:
        probs, indices = probs.topk(routing.top_k, sorted=False)  # They take no map.
        return RIVALS[name](tokens, indices, probs, *weights), None

    layer.experts.forward = forward
    return layer
