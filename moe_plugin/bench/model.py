"""The MODEL that `compare`, `bench` and `doctor` take, read as one rank's share of an MoE layer."""

import dataclasses
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from moe_plugin.backends import Needs
from moe_plugin.backends.fp8 import Recipe
from moe_plugin.backends.interface import Problem
from moe_plugin.bench.shapes import Shape
from moe_plugin.errors import SettingError
from moe_plugin.layer.options import Options

if TYPE_CHECKING:
    from moe_plugin.training.config import Config

DEFAULT_TOKENS = 4096


@dataclass(frozen=True)
class ModelChoice:
    """MODEL and its options, as they were typed."""

    name: str
    overrides: tuple[str, ...] = ()
    ep: int | None = None
    tokens: int | None = None

    @property
    def is_for_transformers(self) -> bool:
        """If not, it is a training config."""
        from moe_plugin.training.config.recipes import recipes

        path = Path(self.name).expanduser()
        suffix = path.suffix.lower()
        if os.path.isfile(path):  # A training config may be written in JSON too.
            return suffix == ".json" and b'"model_type"' in path.read_bytes()
        if os.path.isdir(path):
            return os.path.exists(path / "config.json") or self.name.lower() not in recipes()
        is_on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.name)
        return bool(is_on_hub) and suffix not in (".yaml", ".yml", ".json")

    def training_config(self) -> "Config":
        """With the architecture that `training.init_from` supplies."""
        from moe_plugin.training.config import load_config

        config = load_config(self.name, self.overrides)
        from moe_plugin.training.weights.origin import completed  # which imports Megatron

        return completed(config)[0]


@dataclass(frozen=True)
class Model:
    layer: Shape  # with all of its experts, and the rows that one rank's tokens make
    top_k: int
    layers: int  # how many the model has
    dtype: torch.dtype
    ep: int = 1
    needs: Needs = Needs()  # noqa: RUF009
    options: Options = Options()  # noqa: RUF009
    interleave: int | None = None
    transformer_impl: str | None = None
    experts: Any = None  # transformers' own module, on the meta device

    @property
    def tokens(self) -> int:
        return self.layer.rows // self.top_k

    def with_tokens(self, tokens: int) -> "Model":
        layer = dataclasses.replace(self.layer, rows=tokens * self.top_k)
        return dataclasses.replace(self, layer=layer)

    def share(self, ranks: int = 1) -> tuple[Shape, int]:
        """The experts and the rows of one rank, and the top-k, where `ranks` of `ep` are running.

        A rank gets as many rows as it sends. With fewer ranks than `ep`, a token finds fewer of its
        experts here, so there are more tokens.
        """
        top_k = -(-self.top_k * ranks // self.ep)
        experts, rows = self.layer.num_experts // self.ep, self.layer.rows // top_k * top_k
        return dataclasses.replace(self.layer, num_experts=experts, rows=rows), top_k

    def problem(self, device: torch.device) -> Problem:
        problem = self.share()[0].problem(self.dtype, device)
        return problem._replace(fp8=Recipe.named(self.options.fp8), interleave=self.interleave)


def read_model(choice: ModelChoice, ranks: int = 1) -> Model:
    """Read no more than the config. `ranks` is how many torchrun has started."""
    model = _from_transformers(choice) if choice.is_for_transformers else _from_yaml(choice)
    ep = choice.ep or (model.ep if model.ep % ranks == 0 else ranks)
    experts = model.layer.num_experts
    if experts % ranks:
        raise SettingError(
            f"{ranks} ranks cannot share the {experts} experts of {choice.name}; start a number "
            f"of ranks that divides {experts}."
        )
    if experts % ep or ep % ranks:
        sizes = [str(size) for size in range(ranks, experts + 1, ranks) if experts % size == 0]
        raise SettingError(
            f"--ep {ep} must divide the {experts} experts of {choice.name}, and be a multiple of "
            f"the number of ranks, {ranks}; use one of {', '.join(sizes)}."
        )
    return dataclasses.replace(model, ep=ep).with_tokens(choice.tokens or model.tokens)


def _from_transformers(choice: ModelChoice) -> Model:
    if choice.overrides:
        raise SettingError(
            f"The override {choice.overrides[0]} is for a training config, but {choice.name} is a "
            f"transformers model; leave it out, or write `finetune training.init_from="
            f"{choice.name}` as the model."
        )
    from moe_plugin.bench import families

    found = families.read(choice.name)
    layer = families.shape_of(found.experts, DEFAULT_TOKENS * found.top_k)
    needs = Needs(layer.bias)
    return Model(layer, found.top_k, found.layers, found.dtype, needs=needs, experts=found.experts)


def _from_yaml(choice: ModelChoice) -> Model:
    config = choice.training_config()
    from moe_plugin.megatron import settings
    from moe_plugin.training.config.layout import has_experts
    from moe_plugin.training.config.saved_runs import megatron_config_of_run

    megatron = megatron_config_of_run(config)
    model, experts = megatron.transformer, config.experts
    split = model.expert_tensor_parallel_size
    tokens = config.training.micro_batch_size * config.data.sequence_length
    layer = Shape(
        model.moe_latent_size or model.hidden_size,
        model.moe_ffn_hidden_size // split,
        model.num_moe_experts,
        tokens * split // model.tensor_model_parallel_size * model.moe_router_topk,
        **settings.activation_options(model),
        bias=model.add_bias_linear,
    )
    delay = experts.delay_wgrad or settings.megatron_runs_wgrad(model)
    backend = "auto" if experts.backend == "megatron" else experts.backend
    return Model(
        layer,
        model.moe_router_topk,
        sum(has_experts(model)),
        model.params_dtype,
        model.expert_model_parallel_size,
        Needs(layer.bias, delay, model.deterministic_mode),
        Options(backend, experts.layout, fp8=megatron.experts_fp8),
        settings.interleave_size(model),
        model.transformer_impl,
    )
