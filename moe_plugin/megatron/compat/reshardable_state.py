"""This name has moved."""

from moe_plugin.megatron.compat import patch_megatron

repair_reshardable_state = patch_megatron
