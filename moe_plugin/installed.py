"""What is installed: the versions, and what Transformer Engine does, found by asking it."""

import functools
import importlib
import inspect
import platform
from importlib import metadata
from typing import Any, NamedTuple

import torch
from packaging.version import InvalidVersion, Version

from moe_plugin import __version__
from moe_plugin.errors import SettingError, quoted

# Triton's distribution is named after the build of torch that brought it.
_TRITONS = ("triton", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm")


class Installed(NamedTuple):
    version: str | None = None
    failure: str | None = None  # why nothing of it can be used
    pytorch: Any = None  # transformer_engine.pytorch

    def is_at_least(self, release: str) -> bool:
        """Development builds and local suffixes count as the release that they lead to."""
        return Version(self.version or "0").release >= Version(release).release

    def has(self, probe: str) -> bool:
        """Whether there is an operation `Name`, or an argument `Name.argument` of one."""
        name, _, argument = probe.partition(".")
        operation = getattr(getattr(self.pytorch, "ops", None), name, None)
        if operation is None:
            return False
        return not argument or argument in inspect.signature(operation.__init__).parameters

    def cublas_version(self) -> int:
        """130400 for 13.4.0."""
        return importlib.import_module("transformer_engine_torch").get_cublasLt_version()

    def keeps_counts_on_device(self, dtype: torch.dtype) -> bool:
        """Which of its two paths the grouped linear takes on the current GPU. It cannot be told."""
        linear = self.pytorch.ops.GroupedLinear
        if ask := getattr(
            inspect.getmodule(linear), "is_op_fuser_grouped_tensor_path_supported", None
        ):
            return ask(None, dtype)
        if ask := getattr(linear, "_is_graph_safe_path_supported", None):  # 2.16 to 2.18
            # Its other arguments all concern quantisation.
            return ask(**dict.fromkeys(inspect.signature(ask).parameters) | {"dtype": dtype})
        return False


@functools.cache
def installed_te() -> Installed:
    try:
        package = importlib.import_module("transformer_engine")
        pytorch = importlib.import_module("transformer_engine.pytorch")
    except Exception as error:  # a missing library raises RuntimeError, OSError or AssertionError
        if isinstance(error, ModuleNotFoundError) and error.name == "transformer_engine":
            return Installed(failure="Transformer Engine is not installed")
        failure = f"importing Transformer Engine failed with {quoted(error)}"
        return Installed(version_on_record("transformer_engine"), failure)
    version = getattr(package, "__version__", None) or version_on_record("transformer_engine")
    try:
        Version(str(version))
    except InvalidVersion:
        return Installed(version, f"Transformer Engine's version, {version!r}, cannot be parsed")
    return Installed(str(version), None, pytorch)


def versions() -> dict[str, str | None]:
    """From the packages' records, which a broken package has too."""
    return {
        "moe_plugin": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "triton": next(filter(None, map(version_on_record, _TRITONS)), None),
        "megatron-core": version_on_record("megatron-core"),
        "transformer-engine": installed_te().version,
        "apex": version_on_record("apex"),
    }


def version_on_record(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def require_transformers_5(version: str) -> None:
    if Version(version).major < 5:
        raise SettingError(
            f"transformers {version} is too old: it has no registry of experts, and reads configs "
            "differently; pip install 'transformers>=5'."
        )


def current_device() -> torch.device:
    return torch.device(torch.cuda.current_device() if torch.cuda.is_available() else "cpu")


def capability_of(device: torch.device) -> tuple[int, int] | None:
    """A GPU's compute capability, or None for any other device."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None
