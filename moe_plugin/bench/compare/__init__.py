"""One MoE layer of a user's model, ours beside the stock ones: `moe-plugin compare`."""
