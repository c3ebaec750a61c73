"""Weights from elsewhere, for `training.init_from`, and back out, for `moe-plugin export`."""
