"""Which of Megatron's CUDA graphs, if any, has the experts in it."""

import enum

from megatron.core.transformer import TransformerConfig

from moe_plugin.errors import SettingError


class Capture(enum.Enum):
    NONE = enum.auto()  # graphs of attention and the router leave the experts eager
    LAYER = enum.auto()  # autograd and DDP's hooks run around each replay
    ITERATION = enum.auto()  # they run once, in the capture

    @classmethod
    def of(cls, config: TransformerConfig) -> "Capture":
        names = _captured_modules(config)
        if config.cuda_graph_impl == "none":
            return cls.NONE
        if "full_iteration" not in (config.cuda_graph_impl, *names):
            # Megatron's own graphs take a layer whole if it has attention, as all of a GPT's do.
            by_attention = config.cuda_graph_impl == "local" and not config.is_hybrid_model
            whole = not names or "moe" in names or (by_attention and "attn" in names)
            return cls.LAYER if whole else cls.NONE
        if config.cuda_graph_warmup_steps < 1:
            raise SettingError(
                f"cuda_graph_warmup_steps={config.cuda_graph_warmup_steps} would have the experts' "
                "kernels compiled inside the iteration's graph; use 1 or more."
            )
        return cls.ITERATION


def captures_routing(config: TransformerConfig) -> bool:
    """Whether a graph may hold the router, and the dispatcher's first step with it."""
    by_name = bool(_captured_modules(config) & {"moe_router", "moe_preprocess"})
    return config.cuda_graph_impl != "none" and (by_name or Capture.of(config) is not Capture.NONE)


def _captured_modules(config: TransformerConfig) -> set[str]:
    """Older releases call the modules a scope, and the whole iteration one of them."""
    scope = getattr(config, "cuda_graph_modules", None) or config.cuda_graph_scope or ()
    return {getattr(module, "name", module) for module in scope}
