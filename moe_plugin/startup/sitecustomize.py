"""Python runs this when it starts under `moe-plugin run`. That may be any Python on the machine."""

import importlib
import importlib.util
import os
import sys


class _RefuseMegatron:
    """Python only prints an error raised here, and the job would then train without the plugin."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause

    def find_spec(self, name: str, *_: object) -> None:
        if name == "megatron.core":
            raise RuntimeError(
                f"moe-plugin run cannot load moe_plugin in {sys.executable}. Install it there."
            ) from self.cause


def _run_the_users_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", ours)


try:
    _run_the_users_sitecustomize()  # First, because it may be what puts the package on the path.
finally:
    try:
        importlib.import_module("moe_plugin.startup")
    except Exception as error:
        sys.meta_path.insert(0, _RefuseMegatron(error))
