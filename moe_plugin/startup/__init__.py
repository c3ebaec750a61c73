"""Importing this package calls `enable()`, for programs that can be told to import a module.

`moe-plugin run` puts this folder on PYTHONPATH, so it must hold no module but `sitecustomize`.
"""

from moe_plugin.switch import enable

enable()


def slime(args: object) -> None:
    """For slime's `--custom-megatron-init-path`, which names a function. The import does it all."""
