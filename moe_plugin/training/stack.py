"""Which of Transformer Engine and Apex the trainer can use. Needs no Megatron."""

import functools
import importlib
import sys
from typing import NamedTuple

import torch

from moe_plugin import installed
from moe_plugin.errors import quoted

# What Megatron takes from Apex. A Python-only build, or PyPI's unrelated `apex`, lacks the rest.
_APEX = ("apex", "amp_C", "fused_layer_norm_cuda", "fused_weight_gradient_mlp_cuda")


class Stack(NamedTuple):
    """Why each library cannot be used, or None if it can."""

    no_te: str | None
    no_apex: str | None

    def describe(self, transformer_impl: str) -> str:
        adam = "PyTorch's" if self.no_te and self.no_apex else "Apex's" if self.no_te else "TE's"
        obstacles = "; ".join(filter(None, self))
        line = f"Megatron runs its {transformer_impl} layers and {adam} Adam"
        return f"{line} ({obstacles})" if obstacles else line


@functools.cache
def find_stack() -> Stack:
    no_te, no_apex = installed.installed_te().failure, _apex_failure()
    if installed.capability_of(default_device()) is None:
        return Stack(no_te or "Transformer Engine needs a GPU", no_apex or "Apex needs a GPU")
    return Stack(no_te, no_apex)


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def hide_unusable_libraries() -> None:
    """Call before importing Megatron (0.16 to 0.21).

    It uses whatever it can import, GPU or not, and survives only an ImportError.
    """
    no_te, no_apex = find_stack()
    hidden = [*(["transformer_engine"] if no_te else []), *(_APEX if no_apex else ())]
    for name in [name for name in sys.modules if name.partition(".")[0] in hidden]:
        del sys.modules[name]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]


def _apex_failure() -> str | None:
    for name in (*_APEX, "apex.optimizers", "apex.normalization"):
        try:
            importlib.import_module(name)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == "apex":
                return "Apex is not installed"
            return f"importing Apex failed with {quoted(error)}"
    return None
