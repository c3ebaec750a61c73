"""Megatron's MoE layer with our experts, our dispatcher and each layer's own precision."""

import abc
import copy
import functools
from collections.abc import Callable
from typing import Any, ClassVar

from megatron.core import __version__ as megatron_version
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import experts as stock_experts
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from moe_plugin.errors import SettingError
from moe_plugin.layer.options import Options
from moe_plugin.megatron import coverage, once_per_rank, precision, settings
from moe_plugin.megatron.compat import check_job
from moe_plugin.megatron.dispatch_overlap import run_wgrad_after_backward_of
from moe_plugin.megatron.dispatchers import UnsortedDispatcher, dispatcher_class
from moe_plugin.megatron.experts import FusedExperts
from moe_plugin.megatron.versions import megatron_at_least

# `GroupedMLP` exists only in 0.16.
_STOCK_EXPERTS = [
    getattr(stock_experts, name, None) for name in ("TEGroupedMLP", "SequentialMLP", "GroupedMLP")
]


class FusedMoELayer(MoELayer):
    """Sits directly above `MoELayer`, so a family's subclass keeps everything that it overrides."""

    family: ClassVar[Any]  # the class that this one was made from
    options: ClassVar[Options]
    experts: FusedExperts
    token_dispatcher: MoETokenDispatcher

    def __init__(
        self, config: TransformerConfig, submodules: MoESubmodules, *args: Any, **kwargs: Any
    ) -> None:
        check_job(config)
        _, parts = class_and_submodules(submodules.experts)
        arguments = {
            "options": self.options,
            "replaces_grouped": _stock_class(submodules.experts) is stock_experts.TEGroupedMLP,
            "activation_builder": getattr(parts, "activation_func", None),
        }
        submodules = copy.copy(submodules)
        submodules.experts = ModuleSpec(FusedExperts, arguments)
        super().__init__(config, submodules, *args, **kwargs)
        self._follow_layer_number()
        self._choose_dispatcher()
        coverage.any_fused_layer_was_built = True

    def set_layer_number(self, layer_number: int) -> None:
        super().set_layer_number(layer_number)
        self._follow_layer_number()

    def dispatch(self, hidden_states: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        coverage.report_once(self.experts)
        if not settings.megatron_runs_wgrad(self.config):
            hidden_states = run_wgrad_after_backward_of(hidden_states, self.experts)
        return super().dispatch(hidden_states, probs)

    def routed_experts_compute(self, hidden_states: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        dispatcher = self.token_dispatcher
        if not isinstance(dispatcher, UnsortedDispatcher):
            return super().routed_experts_compute(hidden_states, probs)
        tokens, routing, probs = dispatcher.unsorted_tokens(hidden_states, probs)
        output, _ = self.experts(tokens, None, probs, routing)
        return dispatcher.combine_preprocess(output), None

    def _follow_layer_number(self) -> None:
        is_mtp_layer = getattr(self, "is_mtp_layer", False)
        if self.experts.verifier and self.layer_number:
            block = "mtp" if is_mtp_layer else "decoder"
            self.experts.verifier.layer_name = f"{block}.layers.{self.layer_number - 1}"
        if precision.stays_unquantised(self.config, self.layer_number, is_mtp_layer):
            self.experts.turn_off_fp8()

    def _choose_dispatcher(self) -> None:
        # A family that calls the experts itself expects its dispatcher to sort the rows.
        calls_experts_itself = (
            type(self).routed_experts_compute is not FusedMoELayer.routed_experts_compute
        )
        if not self.options.fused_routing:
            return
        kind: Callable[..., UnsortedDispatcher] | None = None
        if once_per_rank.replaces(self.token_dispatcher, calls_experts_itself):
            kind = functools.partial(once_per_rank.OncePerRankDispatcher, self.experts)
        elif not calls_experts_itself:
            kind = dispatcher_class(self.token_dispatcher, self.experts.fuses_gather)
        if kind is not None:
            self.token_dispatcher = kind(
                self.num_local_experts, self.local_expert_indices, self.config, self.experts.groups
            )
            if self.use_shared_expert and self.shared_expert_overlap:
                self.token_dispatcher.set_shared_experts(self.shared_experts)


@functools.cache
def fused_layer_class(family: object, options: Options) -> type:
    """Return the subclass of `MoELayer`, or of a family's own subclass, that has our experts.

    It has the family's name. A checkpoint's run_config.yaml names the classes in a spec, and the
    loaders of Megatron and Megatron-Bridge refuse names from other packages.
    """
    if not megatron_at_least("0.16"):
        raise SettingError(f"megatron-core {megatron_version} is too old; use 0.16 or later.")
    if not (isinstance(family, type) and issubclass(family, MoELayer)):
        raise _not_replaceable(f"it is built by {_name(family)}")
    if issubclass(family, FusedMoELayer):
        return fused_layer_class(family.family, options)
    bases = (FusedMoELayer,) if family is MoELayer else (family, FusedMoELayer)
    names = {"__module__": family.__module__, "__qualname__": family.__qualname__}
    return _EqualToItsFamily(family.__name__, bases, names | {"family": family, "options": options})


class _EqualToItsFamily(abc.ABCMeta):
    """Megatron compares classes for equality in two places.

    Before 0.18, a layer gets its process groups only if its class equals `MoELayer`. And a saved
    spec silently loses any class that does not equal the one which its name leads to.
    """

    family: type[MoELayer]
    __hash__ = type.__hash__

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.family


def _stock_class(entry: object) -> type:
    """Return the class of the experts in a spec, if ours compute the same function."""
    kind, submodules = class_and_submodules(entry)
    if not (isinstance(kind, type) and kind in _STOCK_EXPERTS):
        raise _not_replaceable(f"its experts are {_name(kind)}")
    for name in ("linear_fc1", "linear_fc2"):
        linear, _ = class_and_submodules(getattr(submodules, name, None))
        if linear is not None and not _name(linear).startswith("megatron.core."):
            raise _not_replaceable(f"the {name} of its experts is {_name(linear)}")
    return kind


def class_and_submodules(entry: object) -> tuple[object, object]:
    """What an entry of a spec builds. An entry is a class, a `ModuleSpec` or a partial."""
    if isinstance(entry, functools.partial):
        return entry.func, entry.keywords.get("submodules")
    if isinstance(entry, ModuleSpec):
        return entry.module, entry.submodules
    return entry, None


def _name(builder: object) -> str:
    return f"{getattr(builder, '__module__', '')}.{getattr(builder, '__qualname__', builder)}"


def _not_replaceable(reason: str) -> SettingError:
    return SettingError(
        f"The fused experts cannot go into this MoE layer: {reason}, which may compute something "
        "different from Megatron's own class. Run this model without the plugin."
    )
