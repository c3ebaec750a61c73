"""`moe-plugin bench --mode host`, which replaces the CUDA driver and so runs only from a clone."""
