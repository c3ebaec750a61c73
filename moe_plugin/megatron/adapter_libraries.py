"""Libraries of adapters know a linear layer by its class. These patches tell them about ours."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from torch import nn
from wrapt import register_post_import_hook

from moe_plugin.errors import SettingError
from moe_plugin.megatron import adapters, coverage
from moe_plugin.megatron.compat.registry import Scope, apply_patches, assign, wrap
from moe_plugin.megatron.linear import ColumnExpertLinear, ExpertLinear, RowExpertLinear


def patch_adapter_libraries() -> None:
    """Patch each of them now, or when the program imports it."""
    register_post_import_hook(_list_our_linears, "megatron.bridge.peft.utils")
    register_post_import_hook(_match_as_sequential, "megatron.bridge.peft.module_matcher")
    register_post_import_hook(_guard_dora, "megatron.bridge.peft.dora_layers")
    register_post_import_hook(_guard_ms_swift, "swift.megatron.utils.utils")


def _list_our_linears(utils: ModuleType) -> None:
    if not (hasattr(utils, "TECL") and hasattr(utils, "TERL")):
        return  # Bridge then refuses our linears itself, as of an unknown type.
    columns, rows = (*utils.TECL, ColumnExpertLinear), (*utils.TERL, RowExpertLinear)
    reason = "Bridge reads a linear's sizes only if its class is in one of these lists."
    assign(Scope.BRIDGE, utils, reason, TECL=columns, TERL=rows)
    apply_patches(Scope.BRIDGE)


def _match_as_sequential(matchers: ModuleType) -> None:
    @wrap(Scope.BRIDGE, matchers.ModuleMatcher, "match")
    def match(original: Callable, peft: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """With no targets it picks by class, and would have picked `SequentialMLP`'s linears."""
        if isinstance(module, ExpertLinear) and not module.replaces_grouped:
            module = nn.Linear(1, 1, device="meta")
        return original(peft, module, *args, **kwargs)

    apply_patches(Scope.BRIDGE)


def _guard_dora(layers: ModuleType) -> None:
    @wrap(Scope.BRIDGE, layers.DoRALinear, "__init__")
    def init(original: Callable, wrapper: Any, /, to_wrap: Any, *args: Any, **kwargs: Any) -> None:
        """It would fail on the experts with an error that does not say why."""
        if isinstance(to_wrap, ExpertLinear):
            raise adapters.unknown_class(wrapper)
        original(wrapper, to_wrap, *args, **kwargs)

    apply_patches(Scope.BRIDGE)


def _guard_ms_swift(utils: ModuleType) -> None:
    @wrap(
        Scope.MS_SWIFT,
        utils,
        "find_all_linears",
        needed=hasattr(utils, "find_all_linears"),
        when=coverage.has_fused_experts,
    )
    def refuse(*_: Any, **__: Any) -> NoReturn:
        """It knows linear layers by their class, and would give the experts no adapters."""
        raise SettingError(
            "ms-swift's --target_modules all-linear would leave out the fused experts, which its "
            "adapters cannot wrap. Pass --target_modules linear_qkv linear_proj, or run without "
            "the plugin."
        )

    apply_patches(Scope.MS_SWIFT)
