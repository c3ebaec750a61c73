"""Tells a job how many of its MoE layers are ours, and stops one in which none is."""

import gc
import logging
import weakref

from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import distributed, nn

from moe_plugin.errors import SettingError
from moe_plugin.megatron.experts import FusedExperts
from moe_plugin.notices import NOTICE

logger = logging.getLogger(__name__)

LAYERS: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # Every MoE layer, ours or Megatron's.
_CHECKED: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_has_reported = False
any_fused_layer_was_built = False


def has_fused_experts(module: nn.Module) -> bool:
    return any(isinstance(each, FusedExperts) for each in module.modules())


def check_once(model: LanguageModule, is_named: bool) -> None:
    """`is_named` says that this model's own config asks for the fused experts.

    Otherwise a job that has built a fused layer may keep another model stock, such as a teacher.
    """
    if model in _CHECKED:
        return
    modules = dict(model.named_modules())
    experts = [module for name, module in modules.items() if name.endswith(".experts")]
    if has_fused_experts(model):
        if any(name.endswith("weight_quantizer") for name in modules):
            raise SettingError(
                "This model has ModelOpt's quantisers, which the fused experts would not apply. "
                "Run quantisation-aware training without the plugin."
            )
    elif experts and (is_named or not any_fused_layer_was_built):
        raise SettingError(
            f"The plugin is on, but none of the {len(experts)} MoE layers of this "
            f"{type(model).__name__} has the fused experts; they have {type(experts[0]).__name__}. "
            "Build the model from what with_fused_experts returned, or call moe_plugin.enable() "
            "before it is built. A layer that is not Megatron's MoELayer cannot use the plugin."
        )
    elif is_named and not model.config.num_moe_experts:
        raise SettingError(
            "The config given to with_fused_experts has no MoE layer; set num_moe_experts."
        )
    _CHECKED.add(model)


def report_once(experts: FusedExperts) -> None:
    """From the first rank of each pipeline stage, because no rank sees another stage's layers."""
    global _has_reported
    if _has_reported:
        return
    _has_reported = True
    if not experts.is_first_of_stage:
        return
    gc.collect()  # Some models build their decoder twice, and drop the first.
    logger.log(
        NOTICE,
        "moe_plugin runs %d of the %d MoE layers on rank %d, on the %s backend.",
        sum(map(has_fused_experts, LAYERS)),
        len(LAYERS),
        distributed.get_rank(),
        experts.backend_name,
    )
