"""The peers that need a package which may not be installed."""

from importlib.util import find_spec

import torch

from moe_plugin.errors import SettingError

_GPU_PACKAGES = {
    "te_grouped": "transformer_engine",
    "te_op_fuser": "transformer_engine",
    "liger": "liger_kernel",
    "sonicmoe": "sonicmoe",
    "deepgemm": "deep_gemm",
}
_TRANSFORMERS_5 = ("transformers", "transformers.integrations.moe")


def missing(peer: str) -> str | None:
    """Why the peer cannot run here."""
    package = _GPU_PACKAGES.get(peer)
    if package and not (find_spec(package) and torch.cuda.is_available()):
        return f"needs the package {package} and a GPU"
    # `find_spec` raises if a module's parent is missing.
    if peer.startswith("transformers") and not all(map(find_spec, _TRANSFORMERS_5)):
        return "needs transformers 5"
    return None


def require(peer: str) -> None:
    if reason := missing(peer):
        raise SettingError(f"{peer} {reason}; install it, or leave {peer} out.")
