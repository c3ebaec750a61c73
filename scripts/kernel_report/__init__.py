"""Compiles the kernels with no GPU, and reports their registers, spills and instructions."""
