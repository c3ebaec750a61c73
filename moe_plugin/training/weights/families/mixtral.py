"""Mixtral: the plainest family, but for the names of its experts."""

from typing import Literal

from pydantic import NonNegativeFloat

from moe_plugin.training.weights.architecture import Json, Model
from moe_plugin.training.weights.families import values
from moe_plugin.training.weights.families.family import Family
from moe_plugin.training.weights.tensors import FC1, FC2


class Mixtral(Family):
    name, model_class = "mixtral", "MixtralForCausalLM"
    types = Family.types | {
        "num_local_experts": values.Count,
        "sliding_window": values.Length | None,
        "router_aux_loss_coef": NonNegativeFloat,
        "router_jitter_noise": values.Share,
        "attention_bias": Literal[False],
    }
    moe = {
        "mlp.router": "block_sparse_moe.gate",
        FC1: "block_sparse_moe.experts.{}.w1 block_sparse_moe.experts.{}.w3",
        FC2: "block_sparse_moe.experts.{}.w2",
    }

    def training_defaults(self, config: Json) -> Model:
        return {"moe_input_jitter_eps": noise} if (noise := config["router_jitter_noise"]) else {}
